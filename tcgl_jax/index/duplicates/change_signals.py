"""Extracts the changes over time from a temporal signature, and describes them on a grid of cells.

Duplicates are aligned on changes alone. Static content, such as the background of a fixed camera, a logo or a black
ending, is no evidence that two videos share footage.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import scipy.ndimage

from tcgl_jax.data_pipelines.sampling.temporal_signatures import SIGNATURE_RATE, SIGNATURE_SIZE
from tcgl_jax.utils.arrays import resample_rows

COARSE_GRID_SIZE = 5  # in cells per side
# The least evidence for a match, as a sum over frames of the products of their descriptors.
MIN_EVIDENCE = 0.4 * SIGNATURE_RATE
# A descriptor has a norm near 1 only if its cells change by well over this many gray levels.
_NOISE_GRAY_LEVELS = 0.08
_BACKGROUND_SIGMA_SECONDS = 0.5
_DENOISING_SIGMA_SECONDS = 0.07
_SUBPIXELS_PER_PIXEL = 25


class AxisCrop(NamedTuple):
    """A crop along one axis of a frame.

    Attributes:
        fraction: The fraction of the axis that is kept.
        position: Where the crop lies, from 0 at the start of the axis to 1 at its end.
    """

    fraction: float = 1.0
    position: float = 0.5

    def get_bounds(self) -> tuple[float, float]:
        """Returns the start and end of the crop, as fractions of the axis."""
        start = self.position * (1 - self.fraction)
        return start, start + self.fraction


NO_CROP = AxisCrop()
_CENTER_CROP = AxisCrop(0.8)
_EDGE_CROPS = AxisCrop(0.8, 0), AxisCrop(0.8, 1)
# Each view is a vertical and a horizontal crop: the full frame, its center and its four corners.
COARSE_VIEWS = [(NO_CROP, NO_CROP), (_CENTER_CROP, _CENTER_CROP), *itertools.product(_EDGE_CROPS, repeat=2)]


@functools.cache
def get_cell_weights(crop: AxisCrop, cell_count: int) -> np.ndarray:
    """Returns the weights `[cell_count, SIGNATURE_SIZE]` that average the pixels within `crop` into equal cells."""
    subpixel_weights = np.eye(SIGNATURE_SIZE, dtype=np.float32).repeat(_SUBPIXELS_PER_PIXEL, 0)
    length = round(crop.fraction * len(subpixel_weights))
    start = round(crop.position * (len(subpixel_weights) - length))
    return resample_rows(subpixel_weights[start : start + length], cell_count)


def compute_descriptors(frames: np.ndarray, row_weights: np.ndarray, column_weights: np.ndarray) -> np.ndarray:
    """Pools frames into cells, and normalizes each frame's cells.

    Args:
        frames: `[T, SIGNATURE_SIZE, SIGNATURE_SIZE]`.
        row_weights: `[..., R, SIGNATURE_SIZE]`, from `get_cell_weights`.
        column_weights: `[..., C, SIGNATURE_SIZE]`, from `get_cell_weights`.

    Returns:
        Zero-mean descriptors `[..., T, R * C]`. Their norm is near 1, or near 0 for a frame that has only noise.
    """
    cells = np.einsum("...ih,thw,...jw->...tij", row_weights, frames, column_weights, optimize=True)
    cell_count = row_weights.shape[-2] * column_weights.shape[-2]
    cells = cells.reshape(*cells.shape[:-2], cell_count)
    cells = cells - cells.mean(-1, keepdims=True)
    return cells / np.sqrt(np.square(cells).sum(-1, keepdims=True) + cell_count * _NOISE_GRAY_LEVELS**2)


class ChangeSignal:
    """A temporal signature, split into a slowly varying background and the changes on top of it.

    Attributes:
        signature: `[T, SIGNATURE_SIZE, SIGNATURE_SIZE]`, gray frames at `SIGNATURE_RATE` frames per second.
        background: The mean of `signature` over about 1.5 seconds around each frame.
        changes: `signature` minus `background`, without changes of overall brightness.
    """

    def __init__(self, signature: np.ndarray) -> None:
        smooth_over_time = functools.partial(scipy.ndimage.gaussian_filter1d, signature, axis=0, mode="nearest")
        self.signature = signature
        self.background = smooth_over_time(_BACKGROUND_SIGMA_SECONDS * SIGNATURE_RATE)
        changes = smooth_over_time(_DENOISING_SIGMA_SECONDS * SIGNATURE_RATE) - self.background
        # A fade or a change of exposure is a multiple of the background, so that component is projected out.
        centered = self.background - self.background.mean((1, 2), keepdims=True)
        gains = (changes * centered).sum((1, 2)) / (np.square(centered).sum((1, 2)) + 1)
        self.changes = changes - gains[:, None, None] * centered

    @property
    def frame_count(self) -> int:
        """The number of frames, T."""
        return len(self.changes)

    @functools.cached_property
    def coarse_descriptors(self) -> np.ndarray:
        """The descriptors `[len(COARSE_VIEWS), T, COARSE_GRID_SIZE ** 2]` of `changes`. View 0 is the full frame."""
        row_weights = np.stack([get_cell_weights(vertical, COARSE_GRID_SIZE) for vertical, _ in COARSE_VIEWS])
        column_weights = np.stack([get_cell_weights(horizontal, COARSE_GRID_SIZE) for _, horizontal in COARSE_VIEWS])
        return compute_descriptors(self.changes, row_weights, column_weights)

    def has_motion(self, frames: slice) -> bool:
        """Returns whether `frames` change enough to be matched."""
        return bool(np.square(self.coarse_descriptors[0, frames]).sum() > MIN_EVIDENCE)
