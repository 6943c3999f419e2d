import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tcgl_jax.evaluation.retrieval import (
    compute_cross_group_metrics,
    compute_feature_spread,
    compute_recall_at_k,
    find_nearest_neighbors,
)


@given(st.integers(1, 9), st.integers(1, 70), st.integers(0, 1000))
def test_recall_at_k_matches_brute_force_search(query_count, gallery_size, seed):
    rng = np.random.default_rng(seed)
    queries = rng.standard_normal((query_count, 4))
    gallery = rng.standard_normal((gallery_size, 4)) * rng.uniform(0.1, 9, (gallery_size, 1))
    query_labels = rng.integers(0, 9, query_count)
    gallery_labels = rng.integers(0, 9, gallery_size)

    recalls = compute_recall_at_k(find_nearest_neighbors(queries, gallery, 50), query_labels, gallery_labels)

    rankings = np.argsort(-queries @ gallery.T / np.linalg.norm(gallery, axis=1))
    for k in (1, 5, 10, 20, 50):
        has_match = [query_labels[i] in gallery_labels[rankings[i, :k]] for i in range(query_count)]
        assert recalls[f"recall_at_{k}"] == np.mean(has_match)


def test_find_nearest_neighbors_never_matches_zero_vectors():
    queries = np.array([[0.0, 0], [1, 0]])
    gallery = np.array([[-1.0, 0], [0, 0]])
    neighbors = find_nearest_neighbors(queries, gallery, k=2)
    np.testing.assert_array_equal(neighbors, [[-1, -1], [0, -1]])
    assert compute_recall_at_k(neighbors, query_labels=["a", "a"], gallery_labels=["b", "a"])["recall_at_5"] == 0


def test_cross_group_metrics_match_worked_example():
    angles = np.radians([0, 1, 10, 25, 90])
    features = np.c_[np.cos(angles), np.sin(angles)]
    metrics = compute_cross_group_metrics(features, labels=list("aabab"), groups=[0, 0, 1, 2, 3])
    average_precisions = [1 / 2, 1 / 2, 1 / 4, (1 / 2 + 2 / 3) / 2, 1 / 2]
    assert metrics == {"recall_at_1": 0, "mean_average_precision": pytest.approx(np.mean(average_precisions))}


def test_feature_spread_is_zero_for_parallel_and_one_for_opposite_vectors():
    assert compute_feature_spread(np.array([[1.0, 1], [3, 3]])) == pytest.approx(0, abs=1e-7)
    assert compute_feature_spread(np.array([[2.0, 0], [-1, 0]])) == pytest.approx(1)
