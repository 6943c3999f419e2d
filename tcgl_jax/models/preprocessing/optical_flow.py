"""Single-scale Lucas-Kanade optical flow, which tracks displacements of up to about two pixels per frame."""

import jax
import jax.numpy as jnp

from tcgl_jax.models.preprocessing.resampling import apply_separable_filter, make_gaussian_matrix

_WINDOW_SIGMA = 1.0  # In pixels.
_REGULARIZATION = 1e-3  # The flow tends to zero where the squared image gradient is below this value.


def compute_optical_flow(gray: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Computes the flow from each frame to the next.

    Args:
        gray: Grayscale frames [..., T, H, W] in [0, 1].

    Returns:
        The rightward and the downward displacement in pixels, each [..., T - 1, H, W].
    """
    row_window, column_window = (make_gaussian_matrix(size, size, _WINDOW_SIGMA) for size in gray.shape[-2:])
    frames, next_frames = gray[..., :-1, :, :], gray[..., 1:, :, :]
    dy, dx = jnp.gradient((frames + next_frames) / 2, axis=(-2, -1))
    dt = next_frames - frames

    # Cramer's rule solves the 2x2 normal equations of each pixel's window.
    products = dx * dx, dy * dy, dx * dy, dx * dt, dy * dt
    xx, yy, xy, xt, yt = (apply_separable_filter(product, row_window, column_window) for product in products)
    xx, yy = xx + _REGULARIZATION, yy + _REGULARIZATION
    determinant = xx * yy - xy * xy
    return (xy * yt - yy * xt) / determinant, (xy * xt - xx * yt) / determinant
