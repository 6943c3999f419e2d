"""Distinguishes a copy from another repetition of the same movement, by comparing frames at their full rate.

After registration, a copy differs from its original by compression noise, which is weak and spread over the frame.
A repetition differs on the moving figure, at least at some moments, and by about as much as the figure differs from
itself when it returns to a pose. `compute_mismatch` combines those three measurements.
"""

import numpy as np
import scipy.ndimage

from tcgl_jax.data_pipelines.sampling.temporal_signatures import GrayFrames

# A region, in fractions of the frame: ((top, bottom), (left, right)).
type Box = tuple[tuple[float, float], tuple[float, float]]

VERIFICATION_VERSION = 1  # Part of the cache key of a mismatch. Increase it when the values change.
# The exponents are from a logistic regression on altered copies and on repetitions in UCF101.
_KURTOSIS_EXPONENT = 0.36
_RECURRENCE_EXPONENT = 0.36
MAX_MISMATCH = 0.7  # 98% of those copies are below it, and 1 of 317 pairs of repetitions.

# These sizes are in cells per side.
_REGISTRATION_SIZES = 8, 12, 16, 24, 32, 32
_FINE_SIZE = 48
_COARSE_SIZE = 24
_BORDER_SIZE = 2

_MAX_TIME_ERROR_SECONDS = 0.08
_MAX_FRAME_COUNT = 150
_ERROR_SMOOTHING_FRAMES = 5
_PEAK_ERROR_PERCENTILE = 90
_MIN_RECURRENCE_SECONDS = 0.3
_MIN_RECURRENCE_ERROR = 0.005
_FULL_FRAME = np.array([(0.0, 1.0), (0.0, 1.0)])


def _compute_gaussian_weights(length: int, bounds: np.ndarray, size: int, sigma: float) -> np.ndarray:
    """Returns Gaussian weights `[size, length]` that resample `length` pixels between the fractions `bounds [2]`."""
    start, end = bounds
    centers = np.interp(np.arange(size) + 0.5, [0, size], [start, end]) * length - 0.5
    distances = (np.arange(length) - centers[:, None]) / max(0.5, sigma * (end - start) * length / size)
    weights = np.exp(-0.5 * distances**2) + 1e-12
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _resample_box(frames: np.ndarray, box: np.ndarray, size: int, sigma: float = 0.5) -> np.ndarray:
    """Resamples `box [2, 2]` of `frames [T, H, W]` to `[T, size, size]`, with a blur of `sigma` cells."""
    _, height, width = frames.shape
    row_weights = _compute_gaussian_weights(height, box[0], size, sigma)
    column_weights = _compute_gaussian_weights(width, box[1], size, sigma)
    return row_weights @ np.tensordot(frames, column_weights, (2, 1))


def _standardize_frames(frames: np.ndarray) -> np.ndarray:
    """Subtracts the temporal mean, so that static content is ignored, and scales to unit variance."""
    frames = frames - frames.mean(0)
    return frames / (frames.std() + 1e-6)


def _register_frames(
    frames: np.ndarray, box: np.ndarray, other_frames: np.ndarray, other_box: np.ndarray, is_near: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Aligns two clips in time and space, with one Lucas-Kanade step at each of several resolutions.

    Args:
        frames: `[T, H, W]`.
        box: `[2, 2]`, the region of `frames` to match.
        other_frames: `[T', H', W']`.
        other_box: `[2, 2]`, an estimate of the same region in `other_frames`.
        is_near: `[T, T']`, true for the pairs of frames that are close enough in time to match.

    Returns:
        The index `[T]` of the best match in `other_frames` for each of `frames`, and the refined `other_box`.
    """
    for size in _REGISTRATION_SIZES:
        reference = _standardize_frames(_resample_box(frames, box, size))
        candidates = _standardize_frames(_resample_box(other_frames, other_box, size))
        distances = np.square(candidates).sum((1, 2)) - 2 * np.tensordot(reference, candidates, ((1, 2), (1, 2)))
        match_indices = np.where(is_near, distances, np.inf).argmin(1)
        matched_frames = candidates[match_indices]

        dy, dx = np.gradient((reference + matched_frames) / 2, 1 / size, axis=(1, 2))
        x = (np.arange(size, dtype=np.float32) + 0.5) / size
        y = x[:, None]
        # The derivatives of `matched_frames` with respect to each edge of the box, and to their gain.
        derivatives = np.stack([dy * (1 - y), dy * y, dx * (1 - x), dx * x, matched_frames], -1)
        jacobian = derivatives[:, 1:-1, 1:-1].reshape(-1, 5)
        residuals = (reference - matched_frames)[:, 1:-1, 1:-1].ravel()
        step, *_ = np.linalg.lstsq(jacobian.T @ jacobian, jacobian.T @ residuals)
        other_box = other_box + step[:4].reshape(2, 2) * np.diff(other_box)
    return match_indices, other_box


def _filter_edges(frames: np.ndarray, size: int) -> np.ndarray:
    """Returns a difference of Gaussians on `size` cells per side, as standardized `[T, cells]` without the border."""
    cells = _resample_box(frames, _FULL_FRAME, size, sigma=0.3) - _resample_box(frames, _FULL_FRAME, size, sigma=1.5)
    interior = slice(_BORDER_SIZE, -_BORDER_SIZE)
    return _standardize_frames(cells[:, interior, interior]).reshape(len(frames), -1)


def _compute_recurrence_error(frames: np.ndarray, times: np.ndarray) -> float:
    """Returns the median squared distance from a frame to the nearest one at another time, over the frames' energy."""
    gram = frames @ frames.T
    energies = np.diag(gram)
    is_other_time = np.abs(times[:, None] - times) >= min(_MIN_RECURRENCE_SECONDS, np.ptp(times) / 3)
    distances = np.where(is_other_time, energies[:, None] + energies - 2 * gram, np.inf).min(1)
    return max(0.0, float(np.median(distances) / (energies.mean() + 1e-9)))


def _score_registered_frames(frames: np.ndarray, other_frames: np.ndarray, times: np.ndarray) -> float:
    """Returns the mismatch of two registered clips, both `[T, H, W]`, whose frames start at `times [T]`."""
    edges = _filter_edges(frames, _COARSE_SIZE)
    other_edges = _filter_edges(other_frames, _COARSE_SIZE)
    frame_errors = scipy.ndimage.uniform_filter1d(np.square(edges - other_edges).mean(1), _ERROR_SMOOTHING_FRAMES)
    peak_error = np.percentile(frame_errors, _PEAK_ERROR_PERCENTILE)
    squared_residuals = np.square(_filter_edges(frames, _FINE_SIZE) - _filter_edges(other_frames, _FINE_SIZE))
    kurtosis = np.square(squared_residuals).mean() / (squared_residuals.mean() ** 2 + 1e-12)
    recurrence_error = _compute_recurrence_error(edges + other_edges, times) + _MIN_RECURRENCE_ERROR
    return float(peak_error * kurtosis**_KURTOSIS_EXPONENT / recurrence_error**_RECURRENCE_EXPONENT)


def compute_mismatch(clip: GrayFrames, box: Box, other_clip: GrayFrames, other_box: Box) -> float:
    """Measures how much two clips differ. They must already be aligned to within a few frames and pixels.

    Args:
        clip: The first clip.
        box: The region of `clip` to compare.
        other_clip: The second clip, which may have another frame rate.
        other_box: The corresponding region of `other_clip`.

    Returns:
        A nonnegative value, which is at most `MAX_MISMATCH` for a copy.
    """
    if len(clip.times) > len(other_clip.times):  # Only the frames at the lower frame rate exist in both clips.
        return compute_mismatch(other_clip, other_box, clip, box)
    stride = len(clip.times) // _MAX_FRAME_COUNT + 1
    frames = clip.pixels[::stride].astype(np.float32)
    other_frames = other_clip.pixels.astype(np.float32)
    starts, ends = clip.times[::stride].T
    other_starts, other_ends = other_clip.times.T
    gaps = np.maximum(starts[:, None] - other_ends, other_starts - ends[:, None])
    is_near = gaps <= np.maximum(gaps.min(1, keepdims=True), _MAX_TIME_ERROR_SECONDS)
    match_indices, registered_box = _register_frames(frames, np.array(box), other_frames, np.array(other_box), is_near)
    return _score_registered_frames(
        _resample_box(frames, np.array(box), _FINE_SIZE),
        _resample_box(other_frames[match_indices], registered_box, _FINE_SIZE),
        starts,
    )
