"""The mutual k-nearest-neighbor graph of a collection, and feature diffusion on that graph."""

import math

import numpy as np
import scipy.sparse

from tcgl_jax.neighbors.search import find_cross_group_neighbors
from tcgl_jax.utils.arrays import l2_normalize

_SIMILARITY_EXPONENT = 3  # An edge's weight is its cosine similarity to this power.
_DIFFUSION_ALPHA = 0.9
_DIFFUSION_ITERATIONS = 16
_DEGREE_OFFSET = 0.02  # Added to each degree, so that a node with only weak edges keeps its own features.

_MAX_ANCHOR_COUNT = 3000
_ANCHORS_PER_VECTOR = 5
_INTERPOLATION_SELF_WEIGHT = 0.2
_INTERPOLATION_BLOCK_SIZE = 4096

_MAX_PARTITION_SIZE = 20_000

# After diffusion, a neighbor below this cosine similarity probably belongs to another cluster.
_OUTLIER_SIMILARITY = 0.5
# As the fraction of such outliers rises through this range, the sampling of positives goes from uniform to sharp.
_OUTLIER_FRACTION_RANGE = (0.04, 0.1)
_MAX_SHARPENING_EXPONENT = 16


def choose_neighbor_count(node_count: int) -> int:
    """Returns k for a graph of `node_count` nodes: 0.7 * sqrt(node_count), clipped to [2, 40].

    The count should be smaller than a typical cluster, whose size is unknown but grows with the collection.
    """
    return int(np.clip(round(0.7 * node_count**0.5), 2, 40))


def build_mutual_knn_graph(
    vectors: np.ndarray, video_ids: np.ndarray, neighbor_count: int, is_consecutive: np.ndarray | None = None
) -> scipy.sparse.csr_array:
    """Builds a graph that connects nodes of different videos if each is among the other's nearest neighbors.

    Args:
        vectors: L2-normalized node features [N, D].
        video_ids: The video of each node, [N], in ascending order.
        neighbor_count: The number of nearest neighbors per node. With 0, the graph has only temporal edges.
        is_consecutive: An optional boolean array [N - 1]. Where element i is true, node i + 1 directly follows node i
            in time, and a temporal edge connects them.

    Returns:
        The symmetric adjacency matrix [N, N]. An edge's weight is max(cosine similarity, 0) ** 3.
    """
    node_count = len(vectors)
    adjacency = scipy.sparse.csr_array((node_count, node_count), dtype=np.float32)
    if neighbor_count:
        neighbors, similarities = find_cross_group_neighbors(vectors, video_ids, neighbor_count)
        row_offsets = np.arange(node_count + 1) * neighbors.shape[1]
        directed_adjacency = scipy.sparse.csr_array(
            (similarities.clip(0).ravel(), neighbors.ravel(), row_offsets), shape=adjacency.shape
        )
        adjacency = directed_adjacency.minimum(directed_adjacency.T)
    if is_consecutive is not None and node_count > 1:
        temporal_weights = np.einsum("nd,nd->n", vectors[1:], vectors[:-1]).clip(0) * is_consecutive
        adjacency = adjacency + scipy.sparse.diags_array([temporal_weights, temporal_weights], offsets=[1, -1])
    return adjacency.tocsr().power(_SIMILARITY_EXPONENT)


def diffuse_features(vectors: np.ndarray, adjacency: scipy.sparse.csr_array) -> np.ndarray:
    """Propagates node features over a graph.

    This computes `(I - alpha * W)^-1 @ vectors` by a truncated power series, where W is the symmetrically normalized
    adjacency matrix.

    Args:
        vectors: Node features [N, D].
        adjacency: The edge weights [N, N], from `build_mutual_knn_graph`.

    Returns:
        The L2-normalized diffused features [N, D].
    """
    inverse_sqrt_degrees = scipy.sparse.diags_array((adjacency.sum(axis=1) + _DEGREE_OFFSET) ** -0.5)
    propagation = (_DIFFUSION_ALPHA * inverse_sqrt_degrees @ adjacency @ inverse_sqrt_degrees).astype(np.float32)
    diffused_features = vectors
    for _ in range(_DIFFUSION_ITERATIONS):
        diffused_features = vectors + propagation @ diffused_features
    return l2_normalize(diffused_features)


def compute_positive_distribution(diffused_features: np.ndarray, neighbor_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Computes the distribution from which each node's positive example for contrastive learning is sampled.

    If clusters are large, the distribution is uniform over the neighbors, which links nodes that diffusion left apart.
    If many clusters are smaller than `neighbor_count`, the more distant neighbors belong to other clusters, so the
    distribution concentrates on the node itself and its most similar neighbors.

    Args:
        diffused_features: L2-normalized features [N, D], from `diffuse_features`.
        neighbor_count: The number of nearest neighbors per node.

    Returns:
        The candidate indices [N, 1 + neighbor_count], in which column 0 is the node itself, and their probabilities,
        of the same shape.
    """
    node_indices = np.arange(len(diffused_features))
    neighbors, similarities = find_cross_group_neighbors(diffused_features, node_indices, neighbor_count)
    outlier_fraction = (similarities < _OUTLIER_SIMILARITY).mean()
    sharpness = np.interp(outlier_fraction, _OUTLIER_FRACTION_RANGE, (0, 1))

    self_weights = np.full(len(node_indices), sharpness)
    neighbor_weights = similarities.clip(0) ** (sharpness * _MAX_SHARPENING_EXPONENT)
    weights = np.c_[self_weights, neighbor_weights]
    return np.c_[node_indices, neighbors], weights / weights.sum(axis=1, keepdims=True)


def smooth_features(vectors: np.ndarray) -> np.ndarray:
    """Diffuses features over their own mutual k-nearest-neighbor graph.

    With more than 3,000 vectors, the graph is built on an evenly spaced subset (the anchors), and each vector is
    interpolated from the diffused features of its nearest anchors.

    Args:
        vectors: L2-normalized features [N, D], with N >= 1.

    Returns:
        The L2-normalized smoothed features [N, D].
    """
    anchors = vectors[:: math.ceil(len(vectors) / _MAX_ANCHOR_COUNT)]
    adjacency = build_mutual_knn_graph(anchors, np.arange(len(anchors)), choose_neighbor_count(len(anchors)))
    diffused_anchors = diffuse_features(anchors, adjacency)
    if len(anchors) == len(vectors):
        return diffused_anchors

    smoothed_features = np.empty_like(vectors)
    for start in range(0, len(vectors), _INTERPOLATION_BLOCK_SIZE):
        block = slice(start, start + _INTERPOLATION_BLOCK_SIZE)
        similarities = vectors[block] @ anchors.T
        nearest_anchors = np.argpartition(similarities, -_ANCHORS_PER_VECTOR)[:, -_ANCHORS_PER_VECTOR:]
        weights = np.take_along_axis(similarities, nearest_anchors, axis=1).clip(0) ** _SIMILARITY_EXPONENT
        anchor_sum = np.einsum("nk,nkd->nd", weights, diffused_anchors[nearest_anchors])
        smoothed_features[block] = l2_normalize(_INTERPOLATION_SELF_WEIGHT * vectors[block] + anchor_sum)
    return smoothed_features


def find_mirror_aware_neighbors(features: np.ndarray) -> np.ndarray:
    """Finds each video's nearest neighbors after diffusion, among the other videos and their mirror images.

    Large collections are searched in interleaved partitions, so the running time is linear in N.

    Args:
        features: An array [2, N, D] with N >= 2: the features of the videos, then of their left-right mirror images.

    Returns:
        int32 indices [N, k]. Index N + i denotes video i mirrored, so a leftward action can be matched with a mirrored
        rightward one.
    """
    video_count = features.shape[1]
    partition_count = math.ceil(video_count / _MAX_PARTITION_SIZE)
    k = min(choose_neighbor_count(video_count), video_count - 1)
    neighbors = np.empty((video_count, k), np.int32)
    for partition_index in range(partition_count):
        video_ids = np.arange(partition_index, video_count, partition_count)
        # Node 2 * j is the j-th video of the partition, and node 2 * j + 1 is its mirror image.
        node_features = l2_normalize(features[:, video_ids].swapaxes(0, 1).reshape(2 * len(video_ids), -1))
        node_video_ids = video_ids.repeat(2)
        diffused_features = diffuse_features(node_features, build_mutual_knn_graph(node_features, node_video_ids, k))
        neighbor_nodes, _ = find_cross_group_neighbors(diffused_features, node_video_ids, k)
        neighbor_nodes = neighbor_nodes[::2]  # Only the unmirrored videos need neighbors.
        is_mirrored = neighbor_nodes % 2
        neighbors[video_ids] = node_video_ids[neighbor_nodes] + video_count * is_mirrored
    return neighbors
