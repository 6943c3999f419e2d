import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tcgl_jax.neighbors import graph
from tcgl_jax.utils.arrays import l2_normalize
from tests.neighbors.clusters import make_clustered_embeddings


def test_diffuse_features_converges_to_closed_form_solution(monkeypatch):
    monkeypatch.setattr(graph, "_DIFFUSION_ITERATIONS", 200)
    node_indices = np.arange(30)
    vectors = make_clustered_embeddings(node_indices % 3, np.random.default_rng(0))
    video_ids = node_indices // 2

    is_same_video = video_ids[:, None] == video_ids
    similarities = np.where(is_same_video, -1, vectors @ vectors.T)
    is_top4 = similarities >= np.sort(similarities)[:, -4:-3]
    is_temporal_edge = is_same_video & (np.abs(node_indices[:, None] - node_indices) == 1)
    weights = ((is_top4 & is_top4.T) | is_temporal_edge) * (vectors @ vectors.T).clip(0) ** 3
    inverse_sqrt_degrees = (weights.sum(1) + 0.02) ** -0.5
    normalized_weights = inverse_sqrt_degrees[:, None] * weights * inverse_sqrt_degrees
    expected = l2_normalize(np.linalg.solve(np.eye(30) - 0.9 * normalized_weights, vectors))

    adjacency = graph.build_mutual_knn_graph(vectors, video_ids, 4, is_consecutive=video_ids[1:] == video_ids[:-1])
    np.testing.assert_allclose(graph.diffuse_features(vectors, adjacency), expected, atol=1e-4)


@given(st.integers(0, 99), st.sampled_from([(15, 2), (26, 3), (3, 10), (10, 40)]))
def test_positive_distribution_stays_within_cluster_for_any_cluster_size(seed, cluster_count_and_size):
    cluster_count, cluster_size = cluster_count_and_size
    cluster_ids = np.arange(cluster_count).repeat(cluster_size)
    vectors = make_clustered_embeddings(cluster_ids, np.random.default_rng(seed))
    vectors = l2_normalize(vectors - vectors.mean(0))
    neighbor_count = graph.choose_neighbor_count(len(vectors))
    adjacency = graph.build_mutual_knn_graph(vectors, np.arange(len(vectors)), neighbor_count)
    diffused_features = graph.diffuse_features(vectors, adjacency)

    candidates, probabilities = graph.compute_positive_distribution(diffused_features, neighbor_count)

    np.testing.assert_allclose(probabilities.sum(1), 1)
    is_same_cluster = cluster_ids[candidates] == cluster_ids[:, None]
    assert (probabilities * is_same_cluster).sum(1).mean() > 0.9
    if cluster_size > neighbor_count:
        np.testing.assert_allclose(probabilities[:, 1:], 1 / neighbor_count)


@pytest.mark.parametrize("partition_size", [1000, 70])
def test_mirror_aware_neighbors_match_action_and_direction(partition_size, monkeypatch):
    monkeypatch.setattr(graph, "_MAX_PARTITION_SIZE", partition_size)
    rng = np.random.default_rng(0)
    actions = rng.integers(3, size=120)
    directions = rng.choice([-1, 1], 120)
    features = np.c_[np.eye(3)[actions], directions] + rng.normal(0, 0.1, (120, 4))
    mirrored_features = features * [1, 1, 1, -1]

    neighbors = graph.find_mirror_aware_neighbors(np.float32([features, mirrored_features]))

    video_ids = neighbors % 120
    is_mirrored = neighbors >= 120
    assert (video_ids != np.arange(120)[:, None]).all()
    assert (actions[video_ids] == actions[:, None]).all()
    assert (directions[video_ids] * np.where(is_mirrored, -1, 1) == directions[:, None]).all()
    assert 0.3 < is_mirrored.mean() < 0.7
