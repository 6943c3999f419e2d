"""Training-free, transductive few-shot classification.

It combines similarities to the class prototypes, feature diffusion over labeled and unlabeled videos, and a temporal
alignment score like TARN's. `open_set_calibration.py` converts these terms to probabilities.

Shapes: there are N videos of P segments each, with D feature dimensions. S of them are labeled support videos, which
cover C classes.
"""

import dataclasses
import math

import numpy as np
from scipy.special import expit

from tcgl_jax.classification.open_set_calibration import (
    CALIBRATION_WEIGHTS,
    Terms,
    compute_class_probabilities,
    compute_known_class_probability,
    compute_weighted_sum,
)
from tcgl_jax.encoders.calibration import Calibration
from tcgl_jax.neighbors.graph import smooth_features
from tcgl_jax.utils.arrays import l2_normalize, normalize_by_mean_norm

SEGMENT_COUNT = 8

_TIME_OFFSET_PENALTY = 2.0
# Order scores up to this value are treated as noise. Among videos whose order is uninformative, 1% reach 0.022.
_ORDER_SCORE_NOISE_LEVEL = 0.015
# A class with unrelated content also gets a neutral order score, so scores are clipped to keep content decisive.
_MAX_ORDER_SCORE = 0.05
# The mean order score of the support videos for their own classes at which order counts as fully reliable.
_RELIABLE_ORDER_SCORE = 0.04

_MAX_COMPARED_SHOTS = 8
_MAX_SIMILARITIES_PER_BLOCK = 1 << 24
_CLUSTER_COUNT_SAMPLE_SIZE = 256

# A statistic of n items is shrunk toward zero by n / (n + pseudo-count), since small samples are unreliable.
_CENTER_PSEUDO_COUNT = 10
_UNCALIBRATED_CENTER_PSEUDO_COUNT = 0.01
_GRAPH_PSEUDO_COUNT = 20
_CLASS_DENSITY_PSEUDO_COUNT = 6
_CLUSTER_PSEUDO_COUNT = 2


def compute_order_scores(query_segments: np.ndarray, support_segments: np.ndarray) -> np.ndarray:
    """Measures how well the temporal order of each query agrees with that of each support video.

    Each query segment is matched with its most similar support segment twice: with and without a quadratic penalty on
    their offset in time. The score is the mean change in similarity that the penalty causes.

    Args:
        query_segments: L2-normalized features [N, P, D].
        support_segments: L2-normalized features [S, P, D].

    Returns:
        Scores [N, S]. They are at most 0, which means that the best matches are already aligned in time.
    """
    segment_count = query_segments.shape[1]
    times = np.linspace(0, 1, segment_count, dtype=np.float32)
    offset_penalty = _TIME_OFFSET_PENALTY * (times[:, None, None] - times) ** 2  # [P, 1, P]
    block_size = max(1, _MAX_SIMILARITIES_PER_BLOCK // len(support_segments) // segment_count**2)
    score_blocks = []
    for block in np.split(query_segments, range(block_size, len(query_segments), block_size)):
        similarities = np.tensordot(block, support_segments, axes=(2, 2))  # [block_size, P, S, P]
        aligned_similarities = (similarities - offset_penalty).max(axis=-1)
        score_blocks.append((aligned_similarities - similarities.max(axis=-1)).mean(axis=1))
    return np.concatenate(score_blocks)


def _group_by_class(support_indices: np.ndarray, support_labels: np.ndarray) -> list[np.ndarray]:
    """Returns the indices of the first `_MAX_COMPARED_SHOTS` support videos of each class."""
    class_count = support_labels.max() + 1
    return [support_indices[support_labels == label][:_MAX_COMPARED_SHOTS] for label in range(class_count)]


def _has_other_shots(support_labels: np.ndarray) -> np.ndarray:
    """Returns whether each support video's class has another support video, as booleans [S]."""
    return np.bincount(support_labels)[support_labels] > 1


def _estimate_cluster_count(embeddings: np.ndarray, calibration: Calibration) -> float:
    """Estimates the number of clusters: each video in a sample contributes 1 / (soft count of similar videos)."""
    stride = max(1, math.ceil(len(embeddings) / _CLUSTER_COUNT_SAMPLE_SIZE))
    sample = embeddings[::stride]
    same_cluster_probabilities = expit((sample @ sample.T - calibration.midpoint) / calibration.width - 1)
    return float((1 / same_cluster_probabilities.sum(axis=1)).sum())


def _compute_prototype_similarities(
    embeddings: np.ndarray, support_indices: np.ndarray, support_labels: np.ndarray
) -> np.ndarray:
    """Returns the cosine similarities [N, C] of `embeddings` [N, D] to the class means.

    A support video is left out of the mean of its own class, unless it is that class's only support video.
    """
    one_hot_labels = np.eye(support_labels.max() + 1, dtype=np.float32)[support_labels]
    class_sums = one_hot_labels.T @ embeddings[support_indices]
    similarities = embeddings @ l2_normalize(class_sums).T

    can_leave_out = _has_other_shots(support_labels)
    held_out_indices = support_indices[can_leave_out]
    held_out_labels = support_labels[can_leave_out]
    held_out_embeddings = embeddings[held_out_indices]
    leave_one_out_prototypes = l2_normalize(class_sums[held_out_labels] - held_out_embeddings)
    similarities[held_out_indices, held_out_labels] = (held_out_embeddings * leave_one_out_prototypes).sum(axis=-1)
    return similarities


def _compute_nearest_similarities(
    embeddings: np.ndarray, support_indices: np.ndarray, support_labels: np.ndarray
) -> np.ndarray:
    """Returns the cosine similarities [N, C] to the nearest support video of each class. Self-similarity is 0."""
    indices_by_class = _group_by_class(support_indices, support_labels)
    compared_indices = np.concatenate(indices_by_class)
    similarities = embeddings[compared_indices] @ embeddings.T
    similarities[np.arange(len(compared_indices)), compared_indices] = 0
    class_ends = np.cumsum([len(indices) for indices in indices_by_class])
    return np.stack([class_rows.max(axis=0) for class_rows in np.split(similarities, class_ends[:-1])], axis=1)


def _compute_class_order_scores(
    segments: np.ndarray, support_indices: np.ndarray, support_labels: np.ndarray
) -> tuple[np.ndarray, float]:
    """Returns order scores [N, C] relative to each video's mean over classes, and their reliability in [0, 1].

    The reliability measures how clearly the scores separate the classes of the support videos.
    """
    scores_by_class = []
    for class_indices in _group_by_class(support_indices, support_labels):
        class_scores = compute_order_scores(segments, segments[class_indices]).mean(axis=1)
        # A video scores 0 against itself, so rescaling the mean leaves each support video out of its own class.
        class_scores[class_indices] *= len(class_indices) / max(1, len(class_indices) - 1)
        scores_by_class.append(class_scores)
    scores = np.stack(scores_by_class, axis=1)
    scores -= scores.mean(axis=1, keepdims=True)

    true_class_scores = scores[support_indices, support_labels] * _has_other_shots(support_labels)
    reliability = float(np.clip(true_class_scores.mean() / _RELIABLE_ORDER_SCORE, 0, 1))
    return scores.clip(-_MAX_ORDER_SCORE, _MAX_ORDER_SCORE), reliability


@dataclasses.dataclass(frozen=True)
class TransductiveClassifier:
    """A few-shot classifier for a fixed set of videos, any of which may be labeled.

    Construction is the expensive part and does not depend on labels, so one instance serves many support sets.

    Attributes:
        center: The mean embedding, shrunk toward zero, [D].
        centered_embeddings: The embeddings minus `center`, L2-normalized, [N, D].
        smoothed_embeddings: `centered_embeddings` after diffusion over their nearest-neighbor graph, [N, D].
        calibration: The encoder's similarity calibration, if it has one.
        cluster_count: The estimated number of clusters among the videos, or 0 without a calibration.
    """

    center: np.ndarray
    centered_embeddings: np.ndarray
    smoothed_embeddings: np.ndarray
    calibration: Calibration | None
    cluster_count: float

    @classmethod
    def from_embeddings(cls, embeddings: np.ndarray, calibration: Calibration | None) -> "TransductiveClassifier":
        """Centers and smooths the embeddings of all videos, labeled or not.

        Args:
            embeddings: L2-normalized video embeddings [N, D].
            calibration: The encoder's calibration for similarities to examples, or None. An uncalibrated encoder may
                map all videos close together, so nearly the full mean is subtracted from its embeddings.

        Returns:
            The classifier.
        """
        pseudo_count = _CENTER_PSEUDO_COUNT if calibration else _UNCALIBRATED_CENTER_PSEUDO_COUNT
        center = embeddings.sum(axis=0) / np.float32(len(embeddings) + pseudo_count)
        centered_embeddings = embeddings - center
        centered_embeddings /= np.linalg.norm(centered_embeddings, axis=-1, keepdims=True).clip(1e-9)
        cluster_count = _estimate_cluster_count(embeddings, calibration) if calibration else 0
        smoothed_embeddings = smooth_features(centered_embeddings) if len(embeddings) else embeddings
        return cls(center, centered_embeddings, smoothed_embeddings, calibration, cluster_count)

    def compute_class_terms(
        self, support_indices: np.ndarray, support_labels: np.ndarray, segments: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """Computes the terms that discriminate between the known classes.

        Args:
            support_indices: The indices of the labeled videos, [S].
            support_labels: Their labels, [S]. Every value in `range(C)` must occur.
            segments: The segment features [N, P, D], or None to ignore temporal order.

        Returns:
            The terms that `CALIBRATION_WEIGHTS.class_weights` names. Each broadcasts to [N, C].
        """
        support = (support_indices, support_labels)
        if segments is None:
            order_scores = np.zeros((1, 1), np.float32)
            order_reliability = 0.0
        else:
            centered_segments = l2_normalize(normalize_by_mean_norm(segments) - self.center)
            order_scores, order_reliability = _compute_class_order_scores(centered_segments, *support)
        video_count = len(self.smoothed_embeddings)
        graph_reliability = video_count / (video_count + _GRAPH_PSEUDO_COUNT)
        smoothed_similarities = _compute_prototype_similarities(self.smoothed_embeddings, *support)
        return {
            "prototype_similarity": _compute_prototype_similarities(self.centered_embeddings, *support),
            "smoothed_similarity": smoothed_similarities * graph_reliability,
            "nearest_similarity": _compute_nearest_similarities(self.centered_embeddings, *support),
            "excess_order_score": (order_scores - _ORDER_SCORE_NOISE_LEVEL).clip(0),
            "validated_order_score": order_scores * order_reliability,
        }

    def compute_known_class_terms(
        self,
        class_terms: dict[str, np.ndarray],
        class_probabilities: np.ndarray,
        support_indices: np.ndarray,
        support_labels: np.ndarray,
    ) -> Terms:
        """Computes the terms that discriminate a known class's videos from videos of unknown classes.

        Args:
            class_terms: The result of `compute_class_terms`.
            class_probabilities: The closed-set probabilities [N, C].
            support_indices: The indices of the labeled videos, [S].
            support_labels: Their labels, [S].

        Returns:
            `class_terms` and the other terms that `CALIBRATION_WEIGHTS.known_class_weights` names. Each broadcasts
            to [N, C].
        """
        smoothed_similarities = class_terms["smoothed_similarity"]
        memberships = class_probabilities * smoothed_similarities.clip(0) ** 2
        unlabeled_member_counts = np.delete(memberships, support_indices, axis=0).sum(axis=0)
        class_density = unlabeled_member_counts / (unlabeled_member_counts + _CLASS_DENSITY_PSEUDO_COUNT)

        shot_counts = np.bincount(support_labels).astype(np.float32)
        true_class_similarities = class_terms["prototype_similarity"][support_indices, support_labels]
        similarity_sums = np.bincount(support_labels, weights=true_class_similarities).astype(np.float32)
        return {
            **class_terms,
            # Many similar unlabeled videos confirm a class's location. Isolated support videos may be outliers.
            "class_density": class_density,
            "density_weighted_similarity": class_density * smoothed_similarities,
            # The more similar a class's support videos are to each other, the higher its acceptance threshold.
            "support_consistency": similarity_sums / shot_counts * (shot_counts > 1),
            "support_size": 1 - 1 / shot_counts,
            # A small collection is only partially centered, which raises all its cosine similarities.
            "small_collection": _CENTER_PSEUDO_COUNT / (len(class_probabilities) + _CENTER_PSEUDO_COUNT),
            # The more clusters there are, the likelier it is that an unknown class resembles a known one.
            "few_clusters": _CLUSTER_PSEUDO_COUNT / (self.cluster_count + _CLUSTER_PSEUDO_COUNT),
            "bias": 1.0,
        }

    def predict_probabilities(
        self, support_indices: np.ndarray, support_labels: np.ndarray, segments: np.ndarray | None = None
    ) -> np.ndarray:
        """Classifies every video, given the labels of some of them.

        Args:
            support_indices: The indices of the labeled videos, [S].
            support_labels: Their labels, [S]. Every value in `range(C)` must occur.
            segments: The segment features [N, P, D], or None to ignore temporal order.

        Returns:
            Probabilities [N, C]. One minus a row's sum is the probability that the video belongs to an unknown class.
            That is 0 for support videos, and for all videos if there is no `calibration`.
        """
        class_terms = self.compute_class_terms(support_indices, support_labels, segments)
        is_calibrated = self.calibration is not None
        probabilities = compute_class_probabilities(class_terms, support_indices, support_labels, is_calibrated)
        if is_calibrated:
            terms = self.compute_known_class_terms(class_terms, probabilities, support_indices, support_labels)
            log_odds_by_class = compute_weighted_sum(terms, CALIBRATION_WEIGHTS.known_class_weights)
            log_odds = (probabilities * log_odds_by_class).sum(axis=-1)
            unlabeled_indices = np.delete(np.arange(len(probabilities)), support_indices)
            probabilities[unlabeled_indices] *= compute_known_class_probability(log_odds[unlabeled_indices])[:, None]
        return probabilities
