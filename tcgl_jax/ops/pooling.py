"""Max pooling as the elementwise maximum of slices, which XLA fuses with the adjacent layers.

With `nn.max_pool`, a C3D training step on a CPU takes 1.2 times as long and 1.7 times as much scratch memory.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from tcgl_jax.ops.cpu.fusion_barrier import prevent_cpu_fusion

# The axes within a window, in an array of windows [N, t, window T, h, window H, w, window W, C].
_WINDOW_AXES = (2, 4, 6)


def _split_window_elements(windows: jax.Array) -> list[jax.Array]:
    """Returns one array [N, t, h, w, C] for each position within a window."""
    window_shape = [windows.shape[axis] for axis in _WINDOW_AXES]
    return [windows[:, :, i, :, j, :, k] for i, j, k in np.ndindex(*window_shape)]


def _compute_maxima(windows: jax.Array) -> jax.Array:
    return functools.reduce(jnp.maximum, _split_window_elements(windows))


def _pool_forward(windows: jax.Array) -> tuple[jax.Array, jax.Array]:
    return _compute_maxima(windows), windows


def _pool_backward(windows: jax.Array, dy: jax.Array) -> tuple[jax.Array]:
    """Divides the gradient of each window equally among its maximal elements."""
    maxima = prevent_cpu_fusion(_compute_maxima(windows))
    tie_counts = sum((element == maxima).astype(element.dtype) for element in _split_window_elements(windows))
    gradient_per_maximum = prevent_cpu_fusion(dy / tie_counts)
    is_maximum = windows == jnp.expand_dims(maxima, _WINDOW_AXES)
    return (jnp.where(is_maximum, jnp.expand_dims(gradient_per_maximum, _WINDOW_AXES), 0),)


_pool_windows = jax.custom_vjp(_compute_maxima)
_pool_windows.defvjp(_pool_forward, _pool_backward)


def max_pool(x: jax.Array, window: tuple[int, int, int]) -> jax.Array:
    """Computes the maxima of non-overlapping windows. Incomplete windows at the end of an axis are dropped.

    Args:
        x: The input [N, T, H, W, C].
        window: The window size (T, H, W). An axis that is shorter than its window is pooled to length 1.

    Returns:
        The maxima [N, t, h, w, C].
    """
    input_size = x.shape[1:4]
    window_t, window_h, window_w = map(min, window, input_size)
    t, h, w = input_size[0] // window_t, input_size[1] // window_h, input_size[2] // window_w
    x = x[:, : t * window_t, : h * window_h, : w * window_w]
    return _pool_windows(x.reshape(len(x), t, window_t, h, window_h, w, window_w, -1))
