import numpy as np
from scipy.special import softmax

from tcgl_jax.classification.linear_probe import fit_linear_probe, select_penalty
from tcgl_jax.utils.arrays import compute_logits


def test_fit_linear_probe_reaches_zero_gradient():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, 200)
    features = (rng.standard_normal((200, 5)) + np.eye(5)[labels]) * [1, 2, 3, 4, 5] + 7

    head = fit_linear_probe(features, labels, class_count=3, penalty=0.1)

    logit_gradients = softmax(compute_logits(head, features), -1) - np.eye(3)[labels]
    standardized_features = (features - features.mean(0)) / features.std(0)
    standardized_kernel = head["kernel"] * features.std(0)[:, None]
    kernel_gradient = standardized_features.T @ logit_gradients / 200 + 0.1 * standardized_kernel
    assert np.abs(kernel_gradient).max() < 1e-3
    assert np.abs(logit_gradients.mean(0)).max() < 1e-3


def test_select_penalty_chooses_strongest_penalty_for_random_labels():
    rng = np.random.default_rng(0)
    features = rng.standard_normal((300, 40))
    labels = rng.integers(0, 2, 300)
    assert select_penalty(features, labels, class_count=2, train_count=100) == 1.0
