import numpy as np

from tcgl_jax.evaluation.classification import compute_accuracies, compute_confusion_counts, compute_per_class_accuracy


def test_accuracies_count_out_of_range_label_as_error():
    logits = np.tile([6.0, 5, 4, 3, 2, 1], (5, 1))
    accuracies = compute_accuracies(logits, labels=np.array([0, 0, 4, 5, 6]))
    assert accuracies == {"top1": 0.4, "top5": 0.6, "mean_class_accuracy": 0.25}


def test_confusion_counts_give_per_class_accuracy():
    counts = compute_confusion_counts(true_labels=["a", "a", "a", "b"], predicted_labels=["a", "b", "a", "a"])
    assert counts == {"a": {"a": 2, "b": 1}, "b": {"a": 1}}
    assert compute_per_class_accuracy(counts) == {"a": 2 / 3, "b": 0}
