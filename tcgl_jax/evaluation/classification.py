"""Classification metrics."""

import numpy as np
from scipy.special import log_softmax


def compute_cross_entropy(logits: np.ndarray, labels: np.ndarray) -> float:
    """Returns the mean softmax cross-entropy, in nats, of `logits` [N, C] for the integer `labels` [N]."""
    log_probabilities = log_softmax(logits, axis=-1)
    return float(-log_probabilities[np.arange(len(labels)), labels].mean())


def compute_accuracies(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Computes top-1, top-5 and class-balanced accuracy.

    Args:
        logits: Class scores [N, C].
        labels: Integer labels [N]. An example whose label is C or greater always counts as misclassified.

    Returns:
        `top1`, `top5` and `mean_class_accuracy` (the mean of the per-class top-1 accuracies), each in [0, 1].
    """
    top5_predictions = np.argsort(-logits, axis=-1, kind="stable")[:, :5]
    is_correct = top5_predictions == labels[:, None]
    class_accuracies = [is_correct[labels == label, 0].mean() for label in np.unique(labels)]
    return {
        "top1": float(is_correct[:, 0].mean()),
        "top5": float(is_correct.any(axis=1).mean()),
        "mean_class_accuracy": float(np.mean(class_accuracies)),
    }


def compute_confusion_counts(true_labels: list[str], predicted_labels: list[str]) -> dict[str, dict[str, int]]:
    """Computes a sparse confusion matrix.

    Args:
        true_labels: The class name of each example.
        predicted_labels: The predicted class name of each example.

    Returns:
        The nonzero example counts as `counts[true_label][predicted_label]`, with keys in sorted order.
    """
    counts: dict[str, dict[str, int]] = {}
    for true_label, predicted_label in sorted(zip(true_labels, predicted_labels, strict=True)):
        row = counts.setdefault(true_label, {})
        row[predicted_label] = row.get(predicted_label, 0) + 1
    return counts


def compute_per_class_accuracy(confusion_counts: dict[str, dict[str, int]]) -> dict[str, float]:
    """Returns the accuracy of each true class, from the result of `compute_confusion_counts`."""
    return {label: row.get(label, 0) / sum(row.values()) for label, row in confusion_counts.items()}
