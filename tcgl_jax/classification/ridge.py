"""Closed-form zero-shot classification by ridge regression between video features and class embeddings.

Throughout, `features` [N, D] and `class_embeddings` [C, E] are L2-normalized, and `labels` [N] index the classes.
"""

import collections
import dataclasses

import numpy as np
import scipy.linalg

from tcgl_jax.classification.class_means import compute_class_means
from tcgl_jax.evaluation.statistics import fit_logit_scale
from tcgl_jax.utils.arrays import l2_normalize

_PENALTY_GRID = (1.0, 0.1, 0.01, 0.001)
_EMBEDDING_TO_FEATURE_PENALTY = 0.1
_MAX_FOLD_COUNT = 3
_PADDING_SCORE = -9  # Far below any cosine similarity, so a padding class is never predicted.


def solve_ridge(x: np.ndarray, y: np.ndarray, penalty: float) -> np.ndarray:
    """Solves ridge regression in its primal or dual form, whichever has the smaller Gram matrix.

    Args:
        x: The inputs, [N, D].
        y: The targets, [N, E].
        penalty: The regularization strength, relative to the squared Frobenius norm of `x`.

    Returns:
        The matrix W [D, E] that minimizes `|x @ W - y|^2 + penalty * |x|^2 * |W|^2`.
    """
    use_dual_form = len(x) < x.shape[1]
    gram = x @ x.T if use_dual_form else x.T @ x
    gram[np.diag_indices_from(gram)] += penalty * np.trace(gram) + 1e-9
    cholesky_factor = scipy.linalg.cho_factor(gram)
    if use_dual_form:
        return np.asarray(x.T @ scipy.linalg.cho_solve(cholesky_factor, y))
    return np.asarray(scipy.linalg.cho_solve(cholesky_factor, x.T @ y))


@dataclasses.dataclass(frozen=True)
class RidgeClassifier:
    """Scores videos against any class by cosine similarity, in the class embedding space and in the feature space.

    Attributes:
        feature_mean: The mean of the training features, [D].
        embedding_mean: The mean of the training classes' embeddings, [E].
        feature_to_embedding: The regression from centered features to centered class embeddings, [D, E].
        embedding_to_feature: The regression from centered class embeddings to normalized class means, [E, D].
        feature_space_weight: The weight of the feature space similarity, in [0, 1]. The baseline uses 0.
        logit_scale: The factor that converts cosine similarities to logits.
    """

    feature_mean: np.ndarray
    embedding_mean: np.ndarray
    feature_to_embedding: np.ndarray
    embedding_to_feature: np.ndarray
    feature_space_weight: float = 0.0
    logit_scale: float = 1.0

    @classmethod
    def fit(
        cls, features: np.ndarray, labels: np.ndarray, class_embeddings: np.ndarray, penalty: float
    ) -> "RidgeClassifier":
        """Fits both regressions.

        Args:
            features: The training features, [N, D].
            labels: Indices into `class_embeddings`, [N].
            class_embeddings: An array [C, E]. Rows that no label refers to are ignored.
            penalty: The regularization strength of the regression from features to class embeddings.

        Returns:
            A classifier with the default `feature_space_weight` and `logit_scale`.
        """
        train_classes = np.unique(labels)
        feature_mean = features.mean(axis=0)
        embedding_mean = class_embeddings[train_classes].mean(axis=0)
        centered_features = features - feature_mean
        centered_embeddings = class_embeddings - embedding_mean
        prototypes = l2_normalize(compute_class_means(centered_features, labels))
        return cls(
            feature_mean,
            embedding_mean,
            feature_to_embedding=solve_ridge(centered_features, centered_embeddings[labels], penalty),
            embedding_to_feature=solve_ridge(
                centered_embeddings[train_classes], prototypes, _EMBEDDING_TO_FEATURE_PENALTY
            ),
        )

    def __call__(self, features: np.ndarray, class_embeddings: np.ndarray) -> np.ndarray:
        """Returns the logits [N, C] of `features` [N, D] for the classes in `class_embeddings` [C, E]."""
        features = features - self.feature_mean
        class_embeddings = class_embeddings - self.embedding_mean
        embedding_space_scores = l2_normalize(features @ self.feature_to_embedding) @ l2_normalize(class_embeddings).T
        feature_space_scores = l2_normalize(features) @ l2_normalize(class_embeddings @ self.embedding_to_feature).T
        weight = self.feature_space_weight
        return np.asarray(self.logit_scale * ((1 - weight) * embedding_space_scores + weight * feature_space_scores))


def select_hyperparameters(
    features: np.ndarray, labels: np.ndarray, class_embeddings: np.ndarray, feature_space_weights: tuple[float, ...]
) -> list[tuple[float, float]]:
    """Selects the penalty and the logit scale by cross-validation over classes.

    Args:
        features: The training features, [N, D].
        labels: Indices into `class_embeddings`, [N], with at least 4 distinct values.
        class_embeddings: An array [C, E].
        feature_space_weights: The values of `RidgeClassifier.feature_space_weight` to select hyperparameters for.

    Returns:
        For each weight, the penalty with the highest accuracy on held-out classes, and its calibrated logit scale.
    """
    classes = np.unique(labels)
    folds = np.array_split(classes, min(_MAX_FOLD_COUNT, len(classes) // 2))
    max_fold_size = len(folds[0])

    labels_by_fold = []
    scores_by_fold: dict[tuple[float, float], list[np.ndarray]] = collections.defaultdict(list)
    for fold_classes in folds:
        is_held_out = np.isin(labels, fold_classes)
        labels_by_fold.append(np.searchsorted(fold_classes, labels[is_held_out]))
        padding = ((0, 0), (0, max_fold_size - len(fold_classes)))
        for penalty in _PENALTY_GRID:
            classifier = RidgeClassifier.fit(features[~is_held_out], labels[~is_held_out], class_embeddings, penalty)
            for weight in feature_space_weights:
                classifier = dataclasses.replace(classifier, feature_space_weight=weight)
                scores = classifier(features[is_held_out], class_embeddings[fold_classes])
                scores_by_fold[weight, penalty].append(np.pad(scores, padding, constant_values=_PADDING_SCORE))

    held_out_labels = np.concatenate(labels_by_fold)
    hyperparameters = []
    for weight in feature_space_weights:
        scores_by_penalty = [np.concatenate(scores_by_fold[weight, penalty]) for penalty in _PENALTY_GRID]
        accuracies = [np.mean(scores.argmax(axis=-1) == held_out_labels) for scores in scores_by_penalty]
        best_index = int(np.argmax(accuracies))
        logit_scale = fit_logit_scale(scores_by_penalty[best_index], held_out_labels)
        hyperparameters.append((_PENALTY_GRID[best_index], logit_scale))
    return hyperparameters
