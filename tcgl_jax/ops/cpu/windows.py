"""Multiplies the sliding windows along one axis by a small constant matrix, and computes the transpose of that.

Both are written as sums of slices, which XLA fuses into one vectorized loop on a CPU. Its gathers, scatters and small
matrix multiplications are at least twice as slow.
"""

import functools
import operator
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _compute_weighted_sum(weights: Iterable[float], terms: Sequence[jax.Array]) -> jax.Array:
    """Returns the sum of `weights` times `terms`, with no operations for weights of 0 or 1."""
    weighted_terms = [
        term if weight == 1 else term * float(weight)
        for weight, term in zip(weights, terms, strict=True)
        if weight != 0
    ]
    return functools.reduce(operator.add, weighted_terms)


def transform_windows(x: jax.Array, axis: int, matrix: np.ndarray, stride: int) -> list[jax.Array]:
    """Computes `outputs[p][i] = sum_j matrix[p, j] * x[i * stride + j]` along `axis`, for every complete window `i`.

    Args:
        x: The input.
        axis: The axis of `x` along which the window slides.
        matrix: The transform [P, window size].
        stride: The distance between consecutive windows.

    Returns:
        P arrays, each with one element per window along `axis`.
    """
    window_size = matrix.shape[1]
    position_count = x.shape[axis] - window_size + 1
    slices = [lax.slice_in_dim(x, offset, offset + position_count, stride, axis) for offset in range(window_size)]
    return [_compute_weighted_sum(row, slices) for row in matrix]


def overlap_add(inputs: Sequence[jax.Array], axis: int, matrix: np.ndarray, stride: int) -> jax.Array:
    """Computes the transpose of `transform_windows`: `x[i * stride + j] += sum_p matrix[p, j] * inputs[p][i]`.

    Args:
        inputs: P arrays, each with one element per window along `axis`.
        axis: The axis along which the windows overlap.
        matrix: The transform [P, window size].
        stride: The distance between consecutive windows.

    Returns:
        The array `x`, which spans all windows along `axis`.
    """
    window_size = matrix.shape[1]
    shape = inputs[0].shape
    max_shift = (window_size - 1) // stride

    def compute_shifted_term(offset: int) -> jax.Array:
        shift = offset // stride
        padding = [(0, 0)] * len(shape)
        padding[axis] = (shift, max_shift - shift)
        return jnp.pad(_compute_weighted_sum(matrix[:, offset], inputs), padding)

    # Phase r holds the outputs at r, r + stride, r + 2 * stride and so on.
    phases = []
    for phase in range(stride):
        terms = map(compute_shifted_term, range(phase, window_size, stride))
        phases.append(functools.reduce(operator.add, terms))
    x = jnp.stack(phases, axis + 1).reshape(*shape[:axis], -1, *shape[axis + 1 :])
    return lax.slice_in_dim(x, 0, (shape[axis] - 1) * stride + window_size, axis=axis)
