"""Coarse-to-fine Lucas-Kanade optical flow that is invariant to exposure, and camera motion estimation.

Flow is measured in 1/64 of the frame's side per frame, at every resolution. `u` points right and `v` points down.
"""

import jax
import jax.numpy as jnp
import numpy as np

from tcgl_jax.models.preprocessing.resampling import apply_separable_filter, make_gaussian_matrix, resize_square
from tcgl_jax.ops.cpu.fusion_barrier import prevent_cpu_fusion

Flow = tuple[jax.Array, jax.Array]

UNITS_PER_FRAME_SIDE = 64
_MAX_LEVEL_COUNT = 3
_MIN_LEVEL_SIZE = 8
_WINDOW_SIGMA = 1.5  # In pixels of each level.
_CONTRAST_SIGMA = 3.0  # In pixels of each level.
_CONTRAST_FLOOR = 0.03  # Lower local contrast is treated as noise, and is not amplified further.
_REGULARIZATION = 0.03  # Where the squared gradient is below this, a level keeps the coarser level's flow.
_CAMERA_GRID_SIZE = 8
_CAMERA_ITERATION_COUNT = 4
_CAMERA_EPSILON = 0.01  # Added to squared flow residuals, to bound the weights in Weiszfeld's algorithm.


def normalize_exposure(gray: jax.Array) -> jax.Array:
    """Maps `gray` [..., T, H, W] in [0, 1] to the scaled square root of its ratio to the clip's mean brightness."""
    mean = gray.mean((-3, -2, -1), keepdims=True)
    # The offsets of a few gray levels bound the gain in a nearly black clip.
    return prevent_cpu_fusion(0.7 * jnp.sqrt((gray + 1 / 255) / (mean + 4 / 255)))


def normalize_contrast(images: jax.Array) -> jax.Array:
    """Subtracts the local mean of square `images` [..., S, S] and divides by the local standard deviation."""
    size = images.shape[-1]
    window = make_gaussian_matrix(size, max(1, size // 4), _CONTRAST_SIGMA)
    deviations = images - resize_square(apply_separable_filter(images, window, window), size)
    variance = apply_separable_filter(deviations * deviations, window, window)
    return prevent_cpu_fusion(deviations * resize_square(jax.lax.rsqrt(variance + _CONTRAST_FLOOR**2), size))


def warp_images(images: jax.Array, u: jax.Array, v: jax.Array) -> jax.Array:
    """Samples square `images` [..., S, S] bilinearly at each pixel plus (`u`, `v`), in pixels, clamped to the image."""
    size = images.shape[-1]
    rows = jnp.clip(jnp.arange(size)[:, None] + v, 0, size - 1)
    columns = jnp.clip(jnp.arange(size) + u, 0, size - 1)
    top_rows = jnp.minimum(rows.astype(jnp.int32), size - 2)
    left_columns = jnp.minimum(columns.astype(jnp.int32), size - 2)
    pixels = images.reshape(*images.shape[:-2], -1)
    top_left_indices = (top_rows * size + left_columns).reshape(pixels.shape)

    def gather_pixels(offset: int) -> jax.Array:
        values = jnp.take_along_axis(pixels, top_left_indices + offset, -1, mode="promise_in_bounds")
        return values.reshape(images.shape)

    def interpolate_row(offset: int) -> jax.Array:
        left, right = gather_pixels(offset), gather_pixels(offset + 1)
        return left + (columns - left_columns) * (right - left)

    top, bottom = interpolate_row(0), interpolate_row(size)
    return prevent_cpu_fusion(top + (rows - top_rows) * (bottom - top))


def _refine_flow(frames: jax.Array, coarse_flow: Flow | None, output_size: int) -> Flow:
    """Solves one pyramid level of `frames` [..., T, S, S], linearized at `coarse_flow`."""
    size = frames.shape[-1]
    pixels_per_unit = size / UNITS_PER_FRAME_SIDE
    current_frames, next_frames = frames[..., :-1, :, :], frames[..., 1:, :, :]
    if coarse_flow is not None:
        u, v = (resize_square(pixels_per_unit * component, size) for component in coarse_flow)
        next_frames = warp_images(next_frames, u, v)
    dy, dx = prevent_cpu_fusion(jnp.gradient((current_frames + next_frames) / 2, axis=(-2, -1)))
    dt = next_frames - current_frames
    if coarse_flow is not None:
        dt -= dx * u + dy * v

    # Cramer's rule solves the 2x2 normal equations of each pixel's window, regularized toward the coarse flow.
    window = make_gaussian_matrix(size, output_size, _WINDOW_SIGMA)
    products = dx * dx, dy * dy, dx * dy, dx * dt, dy * dt
    xx, yy, xy, xt, yt = (apply_separable_filter(product, window, window) for product in products)
    xx, yy = xx + _REGULARIZATION, yy + _REGULARIZATION
    if coarse_flow is not None:
        prior_u, prior_v = (resize_square(pixels_per_unit * component, output_size) for component in coarse_flow)
        xt, yt = xt - _REGULARIZATION * prior_u, yt - _REGULARIZATION * prior_v
    scale = 1 / (pixels_per_unit * (xx * yy - xy * xy))
    return prevent_cpu_fusion(((xy * yt - yy * xt) * scale, (xy * xt - xx * yt) * scale))


def repeat_last_frame(frames: jax.Array) -> jax.Array:
    """Pads `frames` [..., T, H, W] to [..., T + 1, H, W] with a copy of the last frame."""
    return jnp.concatenate([frames, frames[..., -1:, :, :]], -3)


def compute_pyramid_flow(frames: jax.Array, output_size: int) -> Flow:
    """Computes the flow from each frame to the next. With three levels, it tracks about 8 pixels per frame.

    Args:
        frames: Square frames [..., T, S, S] from `normalize_exposure`, with T >= 2.
        output_size: The side of the flow fields, at most S.

    Returns:
        `u` and `v`, each [..., T, output_size, output_size]. The last frame repeats the flow before it.
    """
    flow = None
    for level in reversed(range(_MAX_LEVEL_COUNT)):
        level_size = frames.shape[-1] // 2**level
        if level == 0 or level_size >= _MIN_LEVEL_SIZE:
            level_frames = normalize_contrast(resize_square(frames, level_size))
            flow = _refine_flow(level_frames, flow, min(level_size, output_size))
    assert flow is not None
    u, v = flow
    return repeat_last_frame(u), repeat_last_frame(v)


def estimate_camera_motion(u: jax.Array, v: jax.Array) -> Flow:
    """Estimates the translation of the background, as the geometric median of the flow by Weiszfeld's algorithm.

    Cells are weighted by their squared distance from the center, so that a subject that fills the center is not
    mistaken for the background.

    Args:
        u: The horizontal flow [..., S, S].
        v: The vertical flow [..., S, S].

    Returns:
        The horizontal and the vertical translation in each frame, each [..., 1, 1].
    """
    u, v = resize_square(u, _CAMERA_GRID_SIZE), resize_square(v, _CAMERA_GRID_SIZE)
    squared_offsets = np.linspace(-1, 1, _CAMERA_GRID_SIZE, dtype=np.float32) ** 2
    prior_weights = squared_offsets[:, None] + squared_offsets
    weights = jnp.asarray(prior_weights)
    for _ in range(_CAMERA_ITERATION_COUNT):
        weights /= weights.sum((-2, -1), keepdims=True)
        camera_u = (weights * u).sum((-2, -1), keepdims=True)
        camera_v = (weights * v).sum((-2, -1), keepdims=True)
        weights = prior_weights * jax.lax.rsqrt((u - camera_u) ** 2 + (v - camera_v) ** 2 + _CAMERA_EPSILON)
    return prevent_cpu_fusion((camera_u, camera_v))
