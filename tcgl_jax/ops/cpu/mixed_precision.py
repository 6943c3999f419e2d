"""Matrix multiplication with low-precision operands, in the form that XLA's CPU backend runs fast."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from tcgl_jax.runtime import devices


@jax.custom_jvp
def _round_to_bfloat16(x: jax.Array) -> jax.Array:
    """Keeps the upper 16 bits of float32 `x`, after adding half of the lowest bit that is kept.

    On a CPU, XLA's own conversion halves the speed of the loop that it is fused into.
    """
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    return lax.bitcast_convert_type(((bits + 0x8000) >> 16).astype(jnp.uint16), jnp.bfloat16)


_round_to_bfloat16.defjvps(lambda tangent, _output, _x: tangent.astype(jnp.bfloat16))


def round_to_dtype(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Returns `x.astype(dtype)`, except that on a CPU, ties from float32 to bfloat16 are rounded away from zero."""
    if devices.is_cpu_path_enabled() and x.dtype == jnp.float32 and jnp.dtype(dtype) == jnp.bfloat16:
        return _round_to_bfloat16(x)
    return x.astype(dtype)


def mixed_precision_einsum(subscripts: str, left: jax.Array, right: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Computes `jnp.einsum` of two operands that are first rounded to `dtype`.

    On a CPU, XLA uses bfloat16 instructions only for operands of rank 2 or 3 that contract the last axis of `left`.

    Args:
        subscripts: The einsum subscripts.
        left: The first operand.
        right: The second operand.
        dtype: The dtype to multiply in.

    Returns:
        The float32 result.
    """
    # A CPU uses its bfloat16 instructions only if the requested result is float32.
    result_dtype = jnp.float32 if devices.is_cpu_path_enabled() else dtype
    left, right = round_to_dtype(left, dtype), round_to_dtype(right, dtype)
    return jnp.einsum(subscripts, left, right, preferred_element_type=result_dtype).astype(jnp.float32)
