import numpy as np
import pytest
import scipy.stats

from tcgl_jax.evaluation.statistics import compute_mean_and_confidence_interval, is_significantly_better


def test_confidence_interval_uses_standard_error_of_cluster_means():
    rng = np.random.default_rng(0)
    is_correct = rng.random((200, 5)) < rng.random((200, 1))  # 200 episodes of 5 queries.
    episode_ids = np.arange(200).repeat(5)
    expected = (is_correct.mean(), 1.96 * scipy.stats.sem(is_correct.mean(1)))
    assert compute_mean_and_confidence_interval(is_correct.ravel(), episode_ids) == pytest.approx(expected)


def test_is_significantly_better_requires_gain_across_classes():
    labels = np.arange(4).repeat(100)
    is_baseline_correct = np.zeros(400, bool)
    assert not is_significantly_better(labels == 0, is_baseline_correct, labels)
    assert not is_significantly_better(is_baseline_correct, is_baseline_correct, labels)
    assert is_significantly_better(np.random.default_rng(0).random(400) < 0.3, is_baseline_correct, labels)
