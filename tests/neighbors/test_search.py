import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tcgl_jax.neighbors.search import find_cross_group_neighbors


@given(seed=st.integers(0, 99), query_count=st.integers(2, 300), k=st.integers(1, 3), rows_per_query=st.integers(1, 3))
def test_find_cross_group_neighbors_matches_brute_force(seed, query_count, k, rows_per_query):
    rng = np.random.default_rng(seed)
    queries = rng.standard_normal((query_count, 3), np.float32)
    gallery = rng.standard_normal((query_count * rows_per_query, 3), np.float32)
    group_ids = np.sort(rng.integers(6, size=query_count))
    is_same_group = group_ids[:, None] == group_ids.repeat(rows_per_query)
    all_similarities = np.where(is_same_group, -np.inf, queries @ gallery.T)

    indices, similarities = find_cross_group_neighbors(queries, group_ids, k, gallery)
    np.testing.assert_allclose(similarities, -np.sort(-all_similarities)[:, :k], atol=1e-5)
    np.testing.assert_allclose(np.take_along_axis(all_similarities, indices, 1), similarities, atol=1e-5)
