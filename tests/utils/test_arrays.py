import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tcgl_jax.utils.arrays import find_max_sum_slice, resample_rows


@given(values=st.lists(st.integers(-9, 9), min_size=1, max_size=12), data=st.data())
def test_find_max_sum_slice_matches_brute_force(values, data):
    anchor_index = data.draw(st.integers(0, len(values) - 1))
    starts = range(anchor_index + 1)
    stops = range(anchor_index + 1, len(values) + 1)
    expected_sum = max(sum(values[start:stop]) for start in starts for stop in stops)
    assert sum(values[find_max_sum_slice(np.array(values), anchor_index)]) == expected_sum


@given(input_count=st.integers(1, 9), output_count=st.integers(1, 9))
def test_resample_rows_averages_equal_intervals(input_count, output_count):
    rows = np.random.default_rng(input_count).standard_normal((input_count, 3))
    expected = rows.repeat(output_count, 0).reshape(output_count, input_count, 3).mean(1)
    np.testing.assert_allclose(resample_rows(rows, output_count), expected, atol=1e-9)
