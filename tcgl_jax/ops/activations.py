"""The ReLU at the end of a residual block. On a GPU, it saves one bit per element for the backward pass."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from tcgl_jax.runtime import devices

_BITS_PER_BYTE = 8
_BIT_OFFSETS = np.arange(_BITS_PER_BYTE, dtype=np.uint8)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _relu(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    return jnp.maximum(x, 0).astype(dtype)


def _relu_forward(x: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    y = jnp.maximum(x, 0).astype(dtype)
    bits = (y > 0).reshape(*y.shape[:-1], -1, _BITS_PER_BYTE).astype(jnp.uint8)
    return y, (bits << _BIT_OFFSETS).sum(-1, dtype=jnp.uint8)


def _relu_backward(_dtype: DTypeLike, bitmask: jax.Array, dy: jax.Array) -> tuple[jax.Array]:
    is_positive = ((bitmask[..., None] >> _BIT_OFFSETS) & 1).reshape(dy.shape) > 0
    return (jnp.where(is_positive, dy.astype(jnp.float32), 0),)


_relu.defvjp(_relu_forward, _relu_backward)


def relu_with_bitmask(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Computes `relu(x).astype(dtype)`.

    Three kernels of the backward pass need the sign of `x`. Without the bitmask, each would recompute it by reading
    both the shortcut and the residual.

    Args:
        x: The float32 sum of a block's shortcut and residual, [..., C].
        dtype: The dtype of the result.

    Returns:
        An array of the same shape.
    """
    # A TPU maps the last axis to its vector lanes, so packing that axis would need a relayout.
    if devices.is_cpu_path_enabled() or devices.get_platform() == "tpu" or x.shape[-1] % _BITS_PER_BYTE:
        return jax.nn.relu(x).astype(dtype)
    return _relu(x, dtype)
