import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tcgl_jax.ops.cpu.mixed_precision import round_to_dtype


@given(st.lists(st.floats(width=32), min_size=8, max_size=8))
def test_round_to_dtype_matches_astype_except_for_ties(values):
    x = np.float32(values)
    is_tie = x.view(np.uint32) & 0xFFFF == 0x8000
    x = np.append(x[~is_tie & ~np.isnan(x)], np.float32("nan"))  # Only the canonical NaN is tested.
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(np.float32(round_to_dtype(x, "bfloat16")), np.float32(x.astype("bfloat16")))
