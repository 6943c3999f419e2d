"""The `region_flow` input in PyTorch: a crop to the moving region, and coarse-to-fine Lucas-Kanade optical flow.

It mirrors `motion_region.py` and `pyramid_flow.py` in `tcgl_jax/models/preprocessing/`, which explain the constants.
"""

import torch
from torch import Tensor
from torch.nn import functional

_ENERGY_GRID_SIZE = 16
_NOISE_LEVEL = 0.02
_EXTENT_IN_SIGMAS = 4.4
_MIN_EXTENT = 0.5
_EVALUATION_ZOOM = 0.85

_UNITS_PER_FRAME_SIDE = 64
_MIN_LEVEL_SIZE = 8
_WINDOW_SIGMA = 1.5
_CONTRAST_SIGMA = 3
_CONTRAST_FLOOR = 0.03
_REGULARIZATION = 0.03
_CAMERA_GRID_SIZE = 8
_CAMERA_ITERATION_COUNT = 4


def _resize_square(images: Tensor, size: int) -> Tensor:
    if images.shape[-2:] == (size, size):
        return images
    planes = images.reshape(1, -1, *images.shape[-2:])
    planes = functional.interpolate(planes, size, mode="bilinear", antialias=images.shape[-1] > size)
    return planes.reshape(*images.shape[:-2], size, size)


def _apply_gaussian_filter(images: Tensor, output_size: int, sigma: float) -> Tensor:
    size = images.shape[-1]
    centers = (torch.arange(output_size, device=images.device) + 0.5) * size / output_size - 0.5
    offsets = centers[:, None] - torch.arange(size, device=images.device)
    window = (-0.5 * (offsets / sigma) ** 2).softmax(1)
    window = window * (window > 1e-7)  # Denormal weights would slow the matrix products.
    return window @ (images @ window.T)


def _normalize_exposure(gray: Tensor) -> Tensor:
    return 0.7 * ((gray + 1 / 255) / (gray.mean((-3, -2, -1), keepdim=True) + 4 / 255)).sqrt()


def _normalize_contrast(images: Tensor) -> Tensor:
    size = images.shape[-1]
    centered = images - _resize_square(_apply_gaussian_filter(images, size // 4, _CONTRAST_SIGMA), size)
    variance = _apply_gaussian_filter(centered.square(), size // 4, _CONTRAST_SIGMA)
    return centered * _resize_square((variance + _CONTRAST_FLOOR**2).rsqrt(), size)


def make_evaluation_grid(size: int) -> Tensor:
    """Returns `size` evenly spaced positions across the center of a region, for `crop_to_motion`."""
    return 0.5 + _EVALUATION_ZOOM * ((torch.arange(size) + 0.5) / size - 0.5)


def _locate_motion(gray: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the start and extent, each [N, 2, 1], of the moving region of `gray` [N, T, S, S], as fractions of S."""
    frames = _normalize_exposure(_resize_square(gray, _ENERGY_GRID_SIZE))
    change = (frames - frames.mean(1, keepdim=True)).abs()
    energy = (change - _NOISE_LEVEL).relu().mean(1) + 1e-6
    marginals = functional.normalize(torch.stack([energy.sum(2), energy.sum(1)], 1), p=1, dim=-1)
    cells = torch.arange(_ENERGY_GRID_SIZE, device=gray.device)
    mean = (marginals * cells).sum(-1, keepdim=True)
    variance = (marginals * (cells - mean) ** 2).sum(-1, keepdim=True)
    extent = (_EXTENT_IN_SIGMAS / _ENERGY_GRID_SIZE * variance.sqrt()).clamp(_MIN_EXTENT, 1)
    start = torch.minimum(((mean + 0.5) / _ENERGY_GRID_SIZE - extent / 2).relu(), 1 - extent)
    return start, extent


def crop_to_motion(pixels: Tensor, grid: Tensor) -> Tensor:
    """Resamples each example's moving region with an antialiased linear filter.

    Args:
        pixels: Grayscale pixels [N, ..., S, S, 1] in [0, 1].
        grid: Row and column positions, broadcastable to [N, 2, size], from 0 to 1 across the region.

    Returns:
        The crops [N, ..., size, size, 1].
    """
    gray = pixels.flatten(1, -4)[..., 0]
    start, extent = _locate_motion(gray)
    positions = (start + extent * grid) * gray.shape[-1] - 0.5
    radius = (positions[..., 1] - positions[..., 0]).abs().clamp(min=1)[..., None, None]
    distances = (positions[..., None] - torch.arange(gray.shape[-1], device=pixels.device)).abs()
    weights = functional.normalize((1 - distances / radius).relu(), p=1, dim=-1)
    crops = weights[:, None, 0] @ (gray @ weights[:, None, 1].mT)
    return crops.reshape(*pixels.shape[:-3], *crops.shape[-2:], 1)


def _warp_images(images: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """Samples `images` [N, T, S, S] bilinearly at each pixel plus (`u`, `v`), in pixels."""
    size = images.shape[-1]
    indices = torch.arange(size, device=images.device)
    coordinates = torch.stack([indices + u, indices[:, None] + v], -1).flatten(0, 1) * 2 / (size - 1) - 1
    planes = images.flatten(0, 1)[:, None]
    return functional.grid_sample(planes, coordinates, padding_mode="border", align_corners=True).reshape(images.shape)


def _compute_pyramid_flow(gray: Tensor) -> Tensor:
    """Maps `gray` [N, T, S, S] to flow [N, T - 1, 2, S, S], in pixels."""
    batch_size, frame_count, _, full_size = gray.shape
    level_sizes = [size for size in (full_size // 4, full_size // 2) if size >= _MIN_LEVEL_SIZE] + [full_size]
    coarsest_size = level_sizes[0]
    flow = gray.new_zeros(batch_size, frame_count - 1, 2, coarsest_size, coarsest_size)
    for size in level_sizes:
        frames = _normalize_contrast(_resize_square(gray, size))
        current_frames, next_frames = frames[:, :-1], frames[:, 1:]
        u, v = (_resize_square(flow, size) * size / flow.shape[-1]).unbind(2)
        if size > coarsest_size:
            next_frames = _warp_images(next_frames, u, v)
        dy, dx = torch.gradient((current_frames + next_frames) / 2, dim=(-2, -1))
        dt = next_frames - current_frames - dx * u - dy * v

        # Solves the 2x2 normal equations in each window, regularized toward the coarser level's flow.
        factors = (dx, dx), (dy, dy), (dx, dy), (dx, dt), (dy, dt)
        xx, yy, xy, xt, yt = (_apply_gaussian_filter(left * right, size, _WINDOW_SIGMA) for left, right in factors)
        xx, yy = xx + _REGULARIZATION, yy + _REGULARIZATION
        xt, yt = xt - _REGULARIZATION * u, yt - _REGULARIZATION * v
        determinant = xx * yy - xy * xy
        flow = torch.stack([xy * yt - yy * xt, xy * xt - xx * yt], 2) / determinant[:, :, None]
    return flow


def _estimate_camera_motion(flow: Tensor) -> Tensor:
    """Returns the geometric median [N, T, 2, 1, 1] of `flow` [N, T, 2, S, S], weighted toward the frame's border."""
    flow = _resize_square(flow, _CAMERA_GRID_SIZE)
    squared_offsets = torch.linspace(-1, 1, _CAMERA_GRID_SIZE, device=flow.device).square()
    weights = prior = squared_offsets[:, None] + squared_offsets
    for _ in range(_CAMERA_ITERATION_COUNT):
        camera_motion = (weights * flow).sum((-2, -1), keepdim=True) / weights.sum((-2, -1), keepdim=True)
        weights = prior * ((flow - camera_motion).square().sum(2, keepdim=True) + 0.01).rsqrt()
    return camera_motion


def compute_flow_channels(gray: Tensor) -> Tensor:
    """Maps `gray` [N, T, S, S] to the backbone's input [N, T, S, S, 3]: flow (u, v) and the change in brightness."""
    gray = _normalize_exposure(gray)
    flow = _compute_pyramid_flow(gray) * _UNITS_PER_FRAME_SIDE / gray.shape[-1]
    flow = (flow - _estimate_camera_motion(flow)) / 2
    change = gray - gray.mean(1, keepdim=True)
    # Compresses each magnitude to about its square root.
    flow = flow * (flow.square().sum(2, keepdim=True) + 1e-3).rsqrt().sqrt()
    change = change * (change.square() + 1e-3).rsqrt().sqrt()
    u, v = torch.cat([flow, flow[:, -1:]], 1).unbind(2)  # The last frame repeats the flow before it.
    return torch.stack([u, v, change], -1)
