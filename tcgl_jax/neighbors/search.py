"""Exact top-k inner product search that excludes matches within a query's own group."""

import numpy as np

from tcgl_jax.utils.progress import create_progress_bar

_MAX_SIMILARITIES_PER_BLOCK = 1 << 24
_COLUMNS_PER_BUCKET = 32
_MAX_SVD_SAMPLES = 20_000


def _find_top_k_columns(values: np.ndarray, k: int) -> np.ndarray:
    """Returns the column indices [N, k] of the `k` largest entries in each row of `values` [N, M], unsorted.

    Wide rows are first divided into buckets of columns. The `k` largest entries lie in the `k` buckets with the
    largest maxima, so only those buckets and the remainder columns need to be partitioned.
    """
    row_count, column_count = values.shape
    bucket_count, remainder_count = divmod(column_count, _COLUMNS_PER_BUCKET)
    if bucket_count <= 2 * k:
        return np.argpartition(values, -k)[:, -k:]

    # Bucket b holds the columns b, b + bucket_count, b + 2 * bucket_count, and so on.
    bucketed_column_count = bucket_count * _COLUMNS_PER_BUCKET
    bucket_maxima = values[:, :bucketed_column_count].reshape(row_count, _COLUMNS_PER_BUCKET, bucket_count).max(axis=1)
    top_buckets = np.argpartition(bucket_maxima, -k)[:, -k:]
    bucket_columns = (top_buckets[..., None] + bucket_count * np.arange(_COLUMNS_PER_BUCKET)).reshape(row_count, -1)
    remainder_columns = np.broadcast_to(np.arange(bucketed_column_count, column_count), (row_count, remainder_count))

    candidate_columns = np.hstack([bucket_columns, remainder_columns])
    top_candidates = np.argpartition(np.take_along_axis(values, candidate_columns, axis=1), -k)[:, -k:]
    return np.take_along_axis(candidate_columns, top_candidates, axis=1)


def compute_principal_directions(vectors: np.ndarray, direction_count: int) -> np.ndarray:
    """Computes the linear projection that best preserves inner products (uncentered PCA).

    Args:
        vectors: An array [N, D]. At most 20,000 evenly spaced rows are used.
        direction_count: The dimension of the projection.

    Returns:
        The top right singular vectors of `vectors` as columns, [D, direction_count].
    """
    sample = vectors[:: len(vectors) // _MAX_SVD_SAMPLES + 1].astype(np.float32)
    _, eigenvectors = np.linalg.eigh(sample.T @ sample)  # Sorted by ascending eigenvalue.
    return eigenvectors[:, ::-1][:, :direction_count]


def find_cross_group_neighbors(
    vectors: np.ndarray, group_ids: np.ndarray, k: int, gallery: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Finds, for each vector, the `k` gallery rows of other groups with the largest inner products.

    Args:
        vectors: The queries, [N, D].
        group_ids: The group of each query, [N], in ascending order. For example, the video that a segment comes from.
        k: The number of neighbors. It is limited to the gallery size.
        gallery: An array [N * R, D], in which R consecutive rows belong to each query and to its group.
            It defaults to `vectors`.

    Returns:
        The int32 gallery indices [N, k], most similar first, and their float32 inner products [N, k].
        If other groups have fewer than `k` rows, the remaining inner products are -inf.
    """
    if gallery is None:
        gallery = vectors
    k = min(k, len(gallery))
    block_size = max(1, _MAX_SIMILARITIES_PER_BLOCK // len(gallery))
    gallery_rows_per_query = len(gallery) // len(vectors)
    group_starts = gallery_rows_per_query * group_ids.searchsorted(group_ids, side="left")
    group_ends = gallery_rows_per_query * group_ids.searchsorted(group_ids, side="right")

    neighbor_indices = np.empty((len(vectors), k), np.int32)
    neighbor_similarities = np.empty((len(vectors), k), np.float32)
    for start in create_progress_bar("Comparing", "block", range(0, len(vectors), block_size)):
        block = slice(start, start + block_size)
        similarities = vectors[block] @ gallery.T
        for query_index, row in enumerate(similarities, start):
            row[group_starts[query_index] : group_ends[query_index]] = -np.inf
        top_indices = _find_top_k_columns(similarities, k)
        order = np.argsort(-np.take_along_axis(similarities, top_indices, axis=1), kind="stable")
        top_indices = np.take_along_axis(top_indices, order, axis=1)
        neighbor_indices[block] = top_indices
        neighbor_similarities[block] = np.take_along_axis(similarities, top_indices, axis=1)
    return neighbor_indices, neighbor_similarities
