"""Separable image filters as matrix multiplications, which are faster than gathers or small convolutions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Matrix = np.ndarray | jax.Array

_MIN_GAUSSIAN_WEIGHT = 1e-6  # Smaller weights are zeroed, because denormal products are slow on a CPU.


def _get_pixel_centers(input_size: int, output_size: int) -> np.ndarray:
    """Returns the center of each output pixel in input pixel coordinates, [output_size]."""
    return (np.arange(output_size) + 0.5) * input_size / output_size - 0.5


def _make_triangle_matrix(positions: Matrix, input_size: int, radius: Matrix | float) -> Matrix:
    """Returns [..., N, input_size] weights of a triangle filter of `radius` pixels at `positions` [..., N].

    NumPy arguments give a NumPy result, so the weights for a fixed size are a compile-time constant.
    """
    offsets: Any = positions[..., None] - np.arange(input_size)
    weights: Matrix = (1 - abs(offsets) / radius).clip(0)
    return weights / weights.sum(-1, keepdims=True)


def make_gaussian_matrix(input_size: int, output_size: int, sigma: float) -> np.ndarray:
    """Returns [output_size, input_size] weights that blur by `sigma` input pixels and then subsample."""
    distances = _get_pixel_centers(input_size, output_size)[:, None] - np.arange(input_size)
    weights = np.exp(-0.5 * (distances / sigma) ** 2)
    weights[weights < _MIN_GAUSSIAN_WEIGHT] = 0
    return (weights / weights.sum(-1, keepdims=True)).astype(np.float32)


def make_linear_matrix(positions: Matrix, input_size: int) -> jax.Array:
    """Returns [..., N, input_size] antialiased linear weights for evenly spaced `positions` [..., N], in pixels."""
    spacing = jnp.abs(positions[..., -1:] - positions[..., :1]) / max(1, positions.shape[-1] - 1)
    return jnp.asarray(_make_triangle_matrix(positions, input_size, radius=jnp.maximum(spacing, 1)[..., None]))


def apply_separable_filter(images: jax.Array, row_weights: Matrix, column_weights: Matrix) -> jax.Array:
    """Maps `images` [..., H, W] to [..., I, J] with `row_weights` [I, H] and `column_weights` [J, W]."""
    # Optical flow takes differences of nearly equal results, so accelerators must not round the operands.
    return jnp.einsum("ih,...hw,jw->...ij", row_weights, images, column_weights, precision="highest")


def apply_batched_separable_filter(images: jax.Array, row_weights: jax.Array, column_weights: jax.Array) -> jax.Array:
    """Maps `images` [N, ..., H, W] to [N, ..., I, J] with `row_weights` [N, I, H] and `column_weights` [N, J, W]."""
    images = jnp.einsum("n...hw,njw->n...hj", images, column_weights, precision="highest")
    return jnp.einsum("n...hj,nih->n...ij", images, row_weights, precision="highest")


def resize_square(images: jax.Array, size: int) -> jax.Array:
    """Resizes `images` [..., H, W] to [..., size, size] by antialiased linear interpolation."""
    height, width = images.shape[-2:]
    if height == width == size:
        return images

    def make_weights(input_size: int) -> Matrix:
        radius = max(1, input_size / size)
        return _make_triangle_matrix(_get_pixel_centers(input_size, size), input_size, radius).astype(np.float32)

    return apply_separable_filter(images, make_weights(height), make_weights(width))
