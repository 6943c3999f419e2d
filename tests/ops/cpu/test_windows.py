import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tcgl_jax.ops.cpu.windows import overlap_add, transform_windows


@settings(max_examples=10)
@given(st.integers(1, 4), st.integers(0, 3), st.integers(1, 4))
def test_overlap_add_is_transpose_of_transform_windows(stride, overlap, window_count):
    """Checks the identity <A x, y> = <x, A^T y>."""
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((3, stride + overlap))
    y = rng.standard_normal((3, window_count), np.float32)
    x = rng.standard_normal(window_count * stride + overlap, np.float32)
    forward_product = np.sum(np.stack(transform_windows(x, 0, matrix, stride)) * y)
    transposed_product = float(overlap_add(list(y), 0, matrix, stride) @ x)
    assert forward_product == pytest.approx(transposed_product, abs=1e-4)
