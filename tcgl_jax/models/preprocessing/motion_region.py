"""Locates the region of a clip that contains motion, and crops to it."""

import jax
import jax.numpy as jnp
import numpy as np

from tcgl_jax.models.preprocessing.pyramid_flow import normalize_exposure
from tcgl_jax.models.preprocessing.resampling import apply_batched_separable_filter, make_linear_matrix, resize_square

_ENERGY_GRID_SIZE = 16
_NOISE_LEVEL = 0.02  # Smaller changes in brightness, after `normalize_exposure`, are ignored.
_MIN_ENERGY = 1e-6  # Makes the energy of a static clip uniform.
_EXTENT_IN_SIGMAS = 4.4
_MIN_EXTENT = 0.5  # As a fraction of the frame. A smaller region would only be upsampled.
_EVALUATION_ZOOM = 0.85  # The central fraction of the region that is used without augmentation.


def compute_moments(energy: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Computes the moments of a spatial distribution.

    Args:
        energy: Positive, unnormalized weights [..., S, S].

    Returns:
        The mean and the variance of the row index and of the column index, each [..., 2].
    """
    marginals = jnp.stack([energy.sum(-1), energy.sum(-2)], -2)
    marginals /= marginals.sum(-1, keepdims=True)
    indices = np.arange(energy.shape[-1], dtype=np.float32)
    mean = (marginals * indices).sum(-1)
    variance = (marginals * (indices - mean[..., None]) ** 2).sum(-1)
    return mean, variance


def locate_motion(gray: jax.Array, size: int, grid: jax.Array | None = None) -> jax.Array:
    """Returns the positions at which to sample the moving region of each clip.

    Args:
        gray: Grayscale frames [N, ..., H, W] in [0, 1]. All frames of `gray[i]` share one region.
        size: The number of positions along each axis.
        grid: Augmented positions [N, 2, size], from 0 to 1 across the region. The default is a center crop.

    Returns:
        Row and column positions [N, 2, size], in pixels of `gray`. The region is the whole frame if nothing moves, or
        if the camera moves.
    """
    frames = normalize_exposure(resize_square(gray.reshape(len(gray), -1, *gray.shape[-2:]), _ENERGY_GRID_SIZE))
    change = jnp.abs(frames - frames.mean(1, keepdims=True))
    mean, variance = compute_moments(jnp.maximum(change - _NOISE_LEVEL, 0).mean(1) + _MIN_ENERGY)

    # The region's extent and start are fractions of the frame.
    extent = jnp.clip(_EXTENT_IN_SIGMAS * jnp.sqrt(variance) / _ENERGY_GRID_SIZE, _MIN_EXTENT, 1)
    start = jnp.clip((mean + 0.5) / _ENERGY_GRID_SIZE - extent / 2, 0, 1 - extent)
    if grid is None:
        grid = 0.5 + _EVALUATION_ZOOM * ((jnp.arange(size) + 0.5) / size - 0.5)
    return (start[..., None] + extent[..., None] * grid) * np.array(gray.shape[-2:])[:, None] - 0.5


def crop_to_positions(gray: jax.Array, positions: jax.Array) -> jax.Array:
    """Samples `gray` [N, ..., H, W] at the `positions` [N, 2, size] from `locate_motion`, to [N, ..., size, size]."""
    height, width = gray.shape[-2:]
    row_weights = make_linear_matrix(positions[:, 0], height)
    column_weights = make_linear_matrix(positions[:, 1], width)
    return apply_batched_separable_filter(gray, row_weights, column_weights)
