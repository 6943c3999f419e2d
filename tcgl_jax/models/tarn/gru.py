"""A GRU over padded sequences, with PyTorch's equations and initialization, and a hand-written backward pass.

It projects the inputs of all steps in one matrix multiplication. With Flax's `nn.RNN(nn.GRUCell(...))`, which projects
them step by step, TARN takes about twice as long to train on a CPU.

The gates are named as in PyTorch: r is the reset gate, z is the update gate and n is the candidate state.

Shapes: B sequences of T steps with D inputs, and a hidden state of size H.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import lax

_Params = dict[str, jax.Array]
_ArrayPair = tuple[jax.Array, jax.Array]

# An input up to this size is projected inside each step, which avoids storing the projections of all steps. The metric
# GRU has 2 inputs, and few-shot evaluation on a CPU takes 1.8 times as long without this.
_MAX_INLINE_INPUT_SIZE = 4


class _StepActivations(NamedTuple):
    """The values of a step that the backward pass needs. `h` is the previous state, and `h_n` its projection for n."""

    h: jax.Array
    r: jax.Array
    z: jax.Array
    n: jax.Array
    h_n: jax.Array


_Residuals = tuple[_Params, jax.Array, jax.Array, _StepActivations]


def _flatten_rows(x: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[-1])


def _project_inline(params: _Params, x: jax.Array) -> list[jax.Array]:
    """Returns the projections [B, H] of `x` [B, D] for r, z and n, as elementwise operations that XLA can fuse."""
    projections = []
    for kernel, bias in zip(jnp.split(params["input_kernel"], 3, -1), jnp.split(params["input_bias"], 3), strict=True):
        projections.append(sum((x[:, index, None] * row for index, row in enumerate(kernel)), start=bias))
    return projections


def _gru_forward(params: _Params, x: jax.Array, mask: jax.Array, reverse: bool) -> tuple[_ArrayPair, _Residuals]:
    is_input_inline = x.shape[-1] <= _MAX_INLINE_INPUT_SIZE

    def forward_step(h: jax.Array, step_inputs: _ArrayPair) -> tuple[jax.Array, tuple[jax.Array, _StepActivations]]:
        step_input, is_valid = step_inputs
        x_r, x_z, x_n = _project_inline(params, step_input) if is_input_inline else jnp.split(step_input, 3, -1)
        h_r, h_z, h_n = jnp.split(h @ params["kernel"] + params["bias"], 3, -1)
        r = jax.nn.sigmoid(x_r + h_r)
        z = jax.nn.sigmoid(x_z + h_z)
        n = jnp.tanh(x_n + r * h_n)
        next_h = jnp.where(is_valid, n + z * (h - n), h)
        return next_h, (next_h, _StepActivations(h, r, z, n, h_n))

    inputs = x if is_input_inline else x @ params["input_kernel"] + params["input_bias"]
    initial_state = jnp.zeros((len(x), len(params["kernel"])))
    final_state, step_outputs = lax.scan(forward_step, initial_state, (inputs.swapaxes(0, 1), mask), reverse=reverse)
    states, activations = step_outputs
    return (final_state, states), (params, x, mask, activations)


def _gru_backward(reverse: bool, residuals: _Residuals, cotangents: _ArrayPair) -> tuple[_Params, jax.Array, None]:
    """Computes each kernel's gradient by one large matrix multiplication, instead of a small one at every step.

    With automatic differentiation, a training step on a CPU takes up to 1.1 times as long.
    """
    params, x, mask, activations = residuals
    d_final_state, d_states = cotangents
    transposed_kernel = params["kernel"].T

    def backward_step(
        d_next_h: jax.Array, step_inputs: tuple[jax.Array, jax.Array, _StepActivations]
    ) -> tuple[jax.Array, _ArrayPair]:
        d_state, is_valid, (h, r, z, n, h_n) = step_inputs
        d_next_h += d_state
        z = jnp.where(is_valid, z, 1)  # A padded step copies the state, as an update gate of 1 does.
        # These are the gradients of the gates' pre-activations.
        d_n = d_next_h * (1 - z) * (1 - n * n)
        d_r = d_n * h_n * r * (1 - r)
        d_z = d_next_h * (h - n) * z * (1 - z)
        d_hidden_projection = jnp.concatenate([d_r, d_z, d_n * r], -1)
        return d_next_h * z + d_hidden_projection @ transposed_kernel, (d_hidden_projection, d_n)

    _, step_outputs = lax.scan(backward_step, d_final_state, (d_states, mask, activations), reverse=not reverse)
    d_hidden_projection, d_n = step_outputs
    d_r_and_z = d_hidden_projection[..., : -d_n.shape[-1]]
    d_input_projection = jnp.concatenate([d_r_and_z, d_n], -1).swapaxes(0, 1)
    d_params = {
        "input_kernel": _flatten_rows(x).T @ _flatten_rows(d_input_projection),
        "input_bias": d_input_projection.sum((0, 1)),
        "kernel": _flatten_rows(activations.h).T @ _flatten_rows(d_hidden_projection),
        "bias": d_hidden_projection.sum((0, 1)),
    }
    return d_params, d_input_projection @ params["input_kernel"].T, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _run_gru(params: _Params, x: jax.Array, mask: jax.Array, reverse: bool) -> _ArrayPair:
    """Maps `x` [B, T, D] and `mask` [T, B, 1] to the final state [B, H] and all states [T, B, H]."""
    outputs, _ = _gru_forward(params, x, mask, reverse)
    return outputs


_run_gru.defvjp(_gru_forward, _gru_backward)


class GRU(nn.Module):
    """A single-layer, unidirectional GRU with a zero initial state.

    Attributes:
        hidden_size: The size H of the state.
        reverse: Whether to run from the last valid step of each sequence to its first.
    """

    hidden_size: int
    reverse: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, lengths: jax.Array) -> _ArrayPair:
        """Runs the GRU over a batch of sequences.

        Args:
            x: Padded sequences [..., T, D].
            lengths: The number of valid steps, broadcastable to [...]. Later steps leave the state unchanged.

        Returns:
            The final state [..., H], and the state at each step [..., T, H].
        """

        def initialize_uniform(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
            return jax.random.uniform(key, shape, minval=-1, maxval=1) * self.hidden_size**-0.5

        *batch_shape, step_count, input_size = x.shape
        projection_size = 3 * self.hidden_size
        param_shapes = {
            "input_kernel": (input_size, projection_size),
            "input_bias": (projection_size,),
            "kernel": (self.hidden_size, projection_size),
            "bias": (projection_size,),
        }
        params = {name: self.param(name, initialize_uniform, shape) for name, shape in param_shapes.items()}
        mask = jnp.arange(step_count)[:, None, None] < jnp.broadcast_to(lengths, batch_shape).reshape(-1, 1)
        final_state, states = _run_gru(params, x.reshape(-1, step_count, input_size), mask, self.reverse)
        return final_state.reshape(*batch_shape, -1), states.swapaxes(0, 1).reshape(*batch_shape, step_count, -1)
