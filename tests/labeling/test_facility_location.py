import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tcgl_jax.labeling.facility_location import select_representatives


@given(seed=st.integers(0, 99))
def test_select_representatives_matches_naive_greedy_algorithm(seed):
    rng = np.random.default_rng(seed)
    similarities = rng.random((12, 12))
    coverage = rng.random(12) / 2
    weights = rng.random(12)
    for index in select_representatives(similarities, coverage, weights, max_count=4):
        gains = np.maximum(similarities - coverage, 0) @ weights
        assert index == gains.argmax()
        coverage = np.maximum(coverage, similarities[index])
