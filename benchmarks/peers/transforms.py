"""Augmentation and input transforms in PyTorch, on pixels [..., T, H, W, C] in [0, 1]."""

import torch
from torch import Tensor

from benchmarks.peers.region_flow import compute_flow_channels

IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406])
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225])
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def to_grayscale(pixels: Tensor) -> Tensor:
    """Returns the brightness [...] of RGB or single-channel `pixels` [..., C]."""
    return pixels[..., 0] if pixels.shape[-1] == 1 else pixels @ pixels.new_tensor(_LUMA_WEIGHTS)


def sample_grid(pixels: Tensor, grid: Tensor) -> Tensor:
    """Samples `pixels` [N, n, T, H, W, C] bilinearly at the row and column positions in `grid` [N, 2, size]."""
    planes = pixels.movedim(-1, -3)
    height, width = planes.shape[-2:]
    rows = 2 * grid[:, 0] / (height - 1) - 1
    columns = 2 * grid[:, 1] / (width - 1) - 1
    coordinates = torch.stack(torch.broadcast_tensors(columns[:, None], rows[:, :, None]), -1)
    samples = torch.nn.functional.grid_sample(planes.flatten(1, 3), coordinates, align_corners=True)
    return samples.unflatten(1, planes.shape[1:4]).movedim(-3, -1)


def jitter_color(pixels: Tensor, strength: float, gray_rate: float) -> Tensor:
    """Randomly changes the saturation, contrast and brightness of each of the N examples.

    Args:
        pixels: RGB pixels [N, n, T, H, W, 3].
        strength: The maximum relative change in contrast and brightness. Saturation changes by 1.5 times as much.
        gray_rate: The probability of converting an example to grayscale.

    Returns:
        The augmented pixels, with the same shape.
    """
    uniform = torch.rand(4, len(pixels), 1, 1, 1, 1, 1, device=pixels.device)
    saturation, contrast, brightness = (2 * uniform[:3] - 1) * strength
    keeps_color = uniform[3] >= gray_rate
    gray = to_grayscale(pixels)[..., None]
    pixels = gray.lerp(pixels, (1 + 1.5 * saturation) * keeps_color)
    pixels = gray.mean((1, 2, 3, 4), keepdim=True).lerp(pixels, 1 + contrast)
    return (pixels * (1 + brightness)).clamp(0, 1)


def _subtract_temporal_mean(pixels: Tensor) -> Tensor:
    return pixels - pixels.mean(-4, keepdim=True)


def _compute_region_flow(pixels: Tensor) -> Tensor:
    return compute_flow_channels(to_grayscale(pixels))


# The function from pixels to a backbone's input, for each supported value of `config.clip.input`.
INPUT_TRANSFORMS = {"motion": _subtract_temporal_mean, "region_flow": _compute_region_flow}
