import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tcgl_jax.ops.pooling import max_pool


def test_max_pool_drops_incomplete_windows_and_keeps_short_axes():
    x = np.arange(15.0).reshape(1, 1, 3, 5, 1)
    np.testing.assert_array_equal(max_pool(x, (2, 2, 2)).ravel(), [6, 8])


@settings(max_examples=6)
@given(st.sampled_from([(1, 2, 2), (2, 2, 2)]), st.integers(0, 1000))
def test_max_pool_splits_gradient_between_ties(window, seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(0, 3, (2, 4, 4, 6, 3)).astype(np.float32)
    dy = rng.standard_normal((2, 4 // window[0], 2, 3, 3), np.float32)
    windows = x.reshape(2, -1, window[0], 2, 2, 3, 2, 3)
    window_axes = (2, 4, 6)
    is_maximum = windows == windows.max(window_axes, keepdims=True)
    expected = is_maximum * np.expand_dims(dy / is_maximum.sum(window_axes), window_axes)
    actual = jax.jit(jax.grad(lambda x: (max_pool(x, window) * dy).sum()))(x)
    np.testing.assert_allclose(actual, expected.reshape(x.shape), rtol=1e-6)
