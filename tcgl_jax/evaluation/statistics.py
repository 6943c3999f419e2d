"""Confidence intervals, significance tests and temperature scaling for classification results."""

from collections.abc import Sequence

import numpy as np
from scipy import special

_Z_SCORE_95_PERCENT = 1.96
_ONE_SIDED_CONFIDENCE = 0.975
_LOGIT_SCALE_GRID = np.geomspace(0.5, 200, 40)


def compute_mean_and_confidence_interval(
    is_correct: np.ndarray, cluster_ids: Sequence[object] | np.ndarray
) -> tuple[float, float]:
    """Computes an accuracy and its 95% confidence interval, with cluster-robust standard errors.

    Args:
        is_correct: Whether each prediction is correct, [N]. Differences between two such arrays also work.
        cluster_ids: The cluster of each prediction, such as its episode. Predictions in a cluster may be correlated.

    Returns:
        The mean of `is_correct`, and the half-width of its confidence interval.
    """
    _, cluster_indices = np.unique(np.asarray(cluster_ids), return_inverse=True)
    cluster_count = cluster_indices.max() + 1
    mean = is_correct.mean()
    cluster_residuals = np.bincount(cluster_indices, weights=is_correct - mean)
    variance = np.sum(cluster_residuals**2) * cluster_count / max(1, cluster_count - 1) / len(is_correct) ** 2
    return float(mean), float(_Z_SCORE_95_PERCENT * np.sqrt(variance))


def is_significantly_better(is_correct: np.ndarray, is_baseline_correct: np.ndarray, labels: np.ndarray) -> bool:
    """Tests whether an accuracy gain over a baseline is likely to generalize to new classes.

    Args:
        is_correct: Whether each of the model's predictions is correct, [N].
        is_baseline_correct: Whether each of the baseline's predictions is correct, [N].
        labels: The true class of each example, [N].

    Returns:
        Whether a one-sided paired t-test on the per-class accuracies is significant at the 2.5% level.
    """
    classes = np.unique(labels)
    gains = np.empty(len(classes))
    for index, label in enumerate(classes):
        is_in_class = labels == label
        gains[index] = np.mean(is_correct[is_in_class], dtype=float) - np.mean(is_baseline_correct[is_in_class])
    critical_t = special.stdtrit(len(gains) - 1, _ONE_SIDED_CONFIDENCE)
    return bool(gains.mean() > critical_t * gains.std(ddof=1) / np.sqrt(len(gains)))


def fit_logit_scale(scores: np.ndarray, labels: np.ndarray) -> float:
    """Fits the inverse temperature that converts similarity scores to calibrated logits, by grid search.

    Args:
        scores: Class scores [N, C].
        labels: Integer labels [N].

    Returns:
        The scale in [0.5, 200] that maximizes the likelihood of `labels` under `softmax(scale * scores)`.
    """

    def compute_log_likelihood(scale: float) -> float:
        return special.log_softmax(scale * scores, axis=-1)[np.arange(len(labels)), labels].mean()

    return float(max(_LOGIT_SCALE_GRID, key=compute_log_likelihood))
