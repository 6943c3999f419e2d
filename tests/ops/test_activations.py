import jax
import numpy as np
import pytest

from tcgl_jax.ops.activations import relu_with_bitmask


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_relu_with_bitmask_matches_relu_and_saves_one_bit_per_element(dtype, monkeypatch):
    monkeypatch.setenv("TCGL_ACCELERATOR_PATH", "1")
    x, dy = np.random.default_rng(0).standard_normal((2, 3, 5, 24), np.float32)
    dy = dy.astype(dtype)
    y, vjp_fn = jax.vjp(lambda x: relu_with_bitmask(x, dtype), x)
    (dx,) = vjp_fn(dy)
    np.testing.assert_array_equal(y, np.maximum(x, 0).astype(dtype))
    np.testing.assert_array_equal(dx, np.float32(dy) * (x > 0))
    assert sum(residual.nbytes for residual in jax.tree.leaves(vjp_fn)) == x.size // 8
