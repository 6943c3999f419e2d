"""Nearest-neighbor retrieval by cosine similarity, and its metrics."""

from collections.abc import Sequence

import numpy as np

from tcgl_jax.utils.arrays import l2_normalize

RECALL_RANKS = (1, 5, 10, 20, 50)
NO_MATCH = -1
_MAX_SIMILARITIES_PER_BLOCK = 1 << 24


def find_nearest_neighbors(queries: np.ndarray, gallery: np.ndarray, k: int) -> np.ndarray:
    """Finds the `k` gallery embeddings with the highest cosine similarity to each query.

    A zero embedding, which a motion encoder produces for a static video, matches nothing.

    Args:
        queries: Embeddings [Q, D].
        gallery: Embeddings [G, D].
        k: The number of neighbors per query.

    Returns:
        Gallery indices [Q, min(k, G)], most similar first. An entry is `NO_MATCH` if the query or the neighbor is zero.
    """
    k = min(k, len(gallery))
    is_zero_in_gallery = np.asarray(~gallery.any(axis=-1))
    gallery = l2_normalize(gallery)
    block_size = max(1, _MAX_SIMILARITIES_PER_BLOCK // len(gallery))

    neighbor_blocks = []
    for start in range(0, len(queries), block_size):
        distances = -l2_normalize(queries[start : start + block_size]) @ gallery.T
        distances[:, is_zero_in_gallery] = np.inf
        top_indices = np.argpartition(distances, k - 1)[:, :k]
        order = np.take_along_axis(distances, top_indices, axis=1).argsort(kind="stable")
        neighbor_blocks.append(np.take_along_axis(top_indices, order, axis=1))
    neighbors = np.concatenate(neighbor_blocks)

    is_zero_query = ~queries.any(axis=-1, keepdims=True)
    return np.where(is_zero_in_gallery[neighbors] | is_zero_query, NO_MATCH, neighbors)


def compute_recall_at_k(
    neighbors: np.ndarray, query_labels: Sequence[object], gallery_labels: Sequence[object]
) -> dict[str, float]:
    """Computes the fraction of queries that have a video of the same class among their k nearest neighbors.

    Args:
        neighbors: Gallery indices [Q, K], from `find_nearest_neighbors`.
        query_labels: The class of each query.
        gallery_labels: The class of each gallery video.

    Returns:
        `recall_at_{k}` for each k in `RECALL_RANKS`.
    """
    has_same_label = np.array(gallery_labels)[neighbors] == np.array(query_labels)[:, None]
    is_relevant = has_same_label & (neighbors != NO_MATCH)
    return {f"recall_at_{k}": float(is_relevant[:, :k].any(axis=1).mean()) for k in RECALL_RANKS}


def compute_cross_group_metrics(
    features: np.ndarray, labels: Sequence[object], groups: Sequence[object], is_query: np.ndarray | None = None
) -> dict[str, float]:
    """Computes retrieval metrics in which each video is a query, and the videos of all other groups are its gallery.

    Args:
        features: Embeddings [N, D].
        labels: The class of each video.
        groups: The group of each video. A group is the set of clips that were cut from one recording.
        is_query: An optional boolean mask [N]. If given, these videos are the queries and the rest are the gallery.

    Returns:
        `recall_at_1` and `mean_average_precision` over the queries that have a video of their class in their gallery.
        The dictionary is empty if there is no such query.
    """
    _, label_ids = np.unique(np.array(labels), return_inverse=True)
    _, group_ids = np.unique(np.array(groups), return_inverse=True)
    is_in_gallery = group_ids[:, None] != group_ids  # [N, N]
    if is_query is not None:
        is_in_gallery &= is_query[:, None] & ~is_query

    distances = np.where(is_in_gallery, -l2_normalize(features) @ l2_normalize(features).T, np.inf)
    ranking = np.argsort(distances, kind="stable")
    is_relevant = np.take_along_axis(is_in_gallery & (label_ids[:, None] == label_ids), ranking, axis=1)
    is_relevant = is_relevant[is_relevant.any(axis=1)]
    if len(is_relevant) == 0:
        return {}

    precision_at_rank = is_relevant.cumsum(axis=1) / np.arange(1, len(label_ids) + 1)
    average_precisions = (is_relevant * precision_at_rank).sum(axis=1) / is_relevant.sum(axis=1)
    return {"recall_at_1": float(is_relevant[:, 0].mean()), "mean_average_precision": float(average_precisions.mean())}


def compute_feature_spread(embeddings: np.ndarray) -> float:
    """Returns the RMS distance of the L2-normalized `embeddings` [N, D] from their mean: 0 if collapsed, at most 1."""
    return float(np.sqrt(l2_normalize(embeddings).var(axis=0).sum()))
