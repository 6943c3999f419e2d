"""Finds the time range that two videos share, from how their temporal signatures change.

A probe is a short range of the first video. `align_videos` proposes time shifts by cross-correlating the probe with the
second video, refines the spatial crop for a shift, and extends the match in both directions.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.fft
import scipy.ndimage

from tcgl_jax.data_pipelines.sampling.temporal_signatures import SIGNATURE_RATE
from tcgl_jax.index.duplicates.change_signals import (
    COARSE_GRID_SIZE,
    COARSE_VIEWS,
    MIN_EVIDENCE,
    NO_CROP,
    AxisCrop,
    ChangeSignal,
    compute_descriptors,
    get_cell_weights,
)
from tcgl_jax.index.duplicates.copy_verification import Box
from tcgl_jax.utils.arrays import find_max_sum_slice, l2_normalize

# A periodic movement has a correlation peak for each period, and the highest is not always the true shift.
_MAX_SHIFT_COUNT = 3
_MIN_PEAK_RATIO = 0.85
_MIN_PROPOSAL_CORRELATION = 0.3

_CROP_SEARCH_GRID_SIZE = 8  # in cells per side
_CROP_SEARCH_FRAME_STRIDE = 3
_SCORING_GRID_SIZE = 12
# The top and bottom of a frame are ignored, because a clock there changes in the same way in any recording.
_SCORED_CELL_ROWS = slice(2, -2)
_MOTION_PIXEL_ROWS = slice(3, -3)
_COMPRESSION_EXPONENT = 0.6  # It keeps the few cells that change most from dominating a descriptor.

_INITIAL_RADIUS_FRAMES = 20 * SIGNATURE_RATE
_NEUTRAL_CORRELATION = 0.5  # A frame above it is evidence for a copy, and a frame below it is evidence against.
# With these, an overlap continues through frames where both videos are static, and ends where only one is.
_FRAME_BONUS = 0.02
_ENERGY_MISMATCH_PENALTY = 0.2
# Two repetitions of an exercise can look alike for a second or two. So the required score starts at 1, and decreases
# with each second of motion until it reaches the minimum.
_MIN_SCORE = 0.68
_SCORE_DECREASE_PER_SECOND = 0.08
_MIN_BACKGROUND_SIMILARITY = 0.7
_SAME_BACKGROUND_SIMILARITY = 0.9
_VERIFIED_FRAME_COUNT = 4 * SIGNATURE_RATE

# Along one axis, the crop of the first video and the crop of the second.
type CropPair = tuple[AxisCrop, AxisCrop]
_PARTIAL_CROPS = [
    AxisCrop(fraction, position) for fraction in (0.92, 0.86, 0.8, 0.74, 0.68, 0.6) for position in (0, 0.5, 1)
]
_CANDIDATE_CROP_PAIRS: list[CropPair] = [
    (NO_CROP, NO_CROP),
    *((crop, NO_CROP) for crop in _PARTIAL_CROPS),
    *((NO_CROP, crop) for crop in _PARTIAL_CROPS),
]
_VERTICAL, _HORIZONTAL = range(2)
# How the two videos may differ. In the last case the first video is also mirrored.
_FIRST_CROPPED, _SECOND_CROPPED, _MIRRORED = range(3)


class Overlap(NamedTuple):
    """Footage that two videos share.

    Attributes:
        score: The correlation of the two videos' changes over the overlap, at most 1.
        start: The start in the first video, in seconds.
        other_start: The start in the second video, in seconds.
        duration_seconds: The length of the overlap.
    """

    score: float
    start: float
    other_start: float
    duration_seconds: float


class VerificationWindow(NamedTuple):
    """The part of an overlap with the most motion. Its values, in this order, are part of a cache key.

    Attributes:
        start: The start in the first video, in seconds.
        other_start: The start in the second video, in seconds.
        duration_seconds: The length of the window.
        is_mirrored: Whether the first video is flipped horizontally before `box` is applied.
        box: The shared region in the first video's frames.
        other_box: The shared region in the second video's frames.
    """

    start: float
    other_start: float
    duration_seconds: float
    is_mirrored: bool
    box: Box
    other_box: Box


class _Proposal(NamedTuple):
    correlation: float
    shift: int  # Frame t of the first video matches frame t + shift of the second.
    is_mirrored: bool
    crops: list[CropPair]  # vertical, then horizontal


class _Alignment(NamedTuple):
    overlap: Overlap
    window: VerificationWindow


def _cross_correlate(signal: ChangeSignal, probe: slice, other: ChangeSignal) -> np.ndarray:
    """Returns the circular cross-correlation `[3, views, lags]` of the probe with `other`, in the three cases."""
    fft_size = scipy.fft.next_fast_len(len(signal.changes[probe]) + other.frame_count, real=True)
    spectra = scipy.fft.rfft(signal.coarse_descriptors[:, probe], fft_size, 1).conj()
    other_spectra = scipy.fft.rfft(other.coarse_descriptors, fft_size, 1)
    full_spectrum = spectra[0]
    mirrored_spectrum = full_spectrum.reshape(-1, COARSE_GRID_SIZE, COARSE_GRID_SIZE)[..., ::-1]
    products = [
        np.einsum("vfi,fi->vf", spectra, other_spectra[0]),
        np.einsum("vfi,fi->vf", other_spectra, full_spectrum),
        np.einsum("vfi,fi->vf", other_spectra, mirrored_spectrum.reshape(full_spectrum.shape)),
    ]
    return scipy.fft.irfft(np.stack(products), fft_size)


def _propose_shifts(signal: ChangeSignal, probe: slice, other: ChangeSignal) -> list[_Proposal]:
    """Returns a proposal for each of the highest peaks of the cross-correlation, best first."""
    correlations = _cross_correlate(signal, probe, other)
    heights = correlations.max((0, 1))
    is_peak = (heights > np.roll(heights, 1)) & (heights >= np.roll(heights, -1))
    peaks = np.flatnonzero(is_peak & (heights >= _MIN_PEAK_RATIO * heights.max()))
    peaks = peaks[np.argsort(-heights[peaks], kind="stable")][:_MAX_SHIFT_COUNT]

    probe_length = len(signal.changes[probe])
    proposals = []
    for peak in peaks.tolist():
        case, view_index = divmod(int(correlations[..., peak].argmax()), len(COARSE_VIEWS))
        lag = peak if peak < other.frame_count else peak - len(heights)  # Negative lags wrap around.
        if case == _FIRST_CROPPED:
            crops = [(crop, NO_CROP) for crop in COARSE_VIEWS[view_index]]
            other_descriptors = other.coarse_descriptors[0]
        else:
            crops = [(NO_CROP, crop) for crop in COARSE_VIEWS[view_index]]
            other_descriptors = other.coarse_descriptors[view_index]
        other_energy = np.square(other_descriptors[max(0, lag) : max(0, lag + probe_length)]).sum()
        correlation = float(heights[peak] / max(other_energy, MIN_EVIDENCE))
        proposals.append(_Proposal(correlation, lag - probe.start, case == _MIRRORED, crops))
    return proposals


def _refine_crops(frame_pair: Sequence[np.ndarray], initial_crops: list[CropPair]) -> list[CropPair]:
    """Returns the crops that best correlate two time-aligned clips, by coordinate ascent over the two axes."""
    crops = list(initial_crops)
    for axis in (_HORIZONTAL, _VERTICAL, _HORIZONTAL):
        descriptors = []
        for video_index, frames in enumerate(frame_pair):
            weights = [get_cell_weights(pair[video_index], _CROP_SEARCH_GRID_SIZE) for pair in crops]
            weights[axis] = np.stack(
                [get_cell_weights(pair[video_index], _CROP_SEARCH_GRID_SIZE) for pair in _CANDIDATE_CROP_PAIRS]
            )
            descriptors.append(compute_descriptors(frames, *weights))
        crops[axis] = _CANDIDATE_CROP_PAIRS[int(np.einsum("gti,gti->g", *descriptors).argmax())]
    return crops


def _compare_frames(frame_pair: Sequence[np.ndarray], crops: list[CropPair]) -> np.ndarray:
    """Returns `[3, T]`: the dot product of two clips' descriptors at each frame, and the squared norm of each."""
    descriptor_pair = []
    for frames, vertical_crop, horizontal_crop in zip(frame_pair, *crops, strict=True):
        row_weights = get_cell_weights(vertical_crop, _SCORING_GRID_SIZE)[_SCORED_CELL_ROWS]
        descriptors = compute_descriptors(frames, row_weights, get_cell_weights(horizontal_crop, _SCORING_GRID_SIZE))
        compressed = np.sign(descriptors) * np.abs(descriptors) ** _COMPRESSION_EXPONENT
        descriptor_pair.append(l2_normalize(compressed) * np.linalg.norm(descriptors, axis=-1, keepdims=True))
    first, second = descriptor_pair
    return np.stack([first * second, first * first, second * second]).sum(-1)


def _is_scene_consistent(
    signals: Sequence[ChangeSignal], crops: list[CropPair], overlap_frames: slice, agreement: np.ndarray
) -> bool:
    """Returns whether two clips have the same background, and agree on the other motion in front of it.

    Two passers-by may move alike in front of one fixed camera. The rest of the motion in that scene then disagrees.

    Args:
        signals: The two time-aligned clips of T frames.
        crops: Their vertical and horizontal crops.
        overlap_frames: The frames that match.
        agreement: `[T]`, positive at the frames where the clips' changes agree.
    """
    background_similarity, _, _ = _compare_frames([signal.background for signal in signals], crops)
    if background_similarity[overlap_frames].mean() < _MIN_BACKGROUND_SIMILARITY:
        return False
    motion = np.max([signal.changes[:, _MOTION_PIXEL_ROWS].std((1, 2)) for signal in signals], 0)
    has_strong_motion = motion > np.percentile(motion[overlap_frames], 75) / 2
    has_same_background = background_similarity > _SAME_BACKGROUND_SIMILARITY
    return bool(agreement[has_same_background & has_strong_motion].sum() >= 0)


def _select_window(energies: np.ndarray, start_frame: int, proposal: _Proposal) -> VerificationWindow:
    """Returns the window with the most energy in an overlap that starts at `start_frame` and has `energies [T]`."""
    inner_energies = energies[1:-1]  # The first and last frames may straddle a cut.
    frame_count = min(_VERIFIED_FRAME_COUNT, len(inner_energies))
    start_frame += 1 + int(np.convolve(inner_energies, np.ones(frame_count), "valid").argmax())
    (vertical_crop, other_vertical_crop), (horizontal_crop, other_horizontal_crop) = proposal.crops
    return VerificationWindow(
        start=start_frame / SIGNATURE_RATE,
        other_start=(start_frame + proposal.shift) / SIGNATURE_RATE,
        duration_seconds=frame_count / SIGNATURE_RATE,
        is_mirrored=proposal.is_mirrored,
        box=(vertical_crop.get_bounds(), horizontal_crop.get_bounds()),
        other_box=(other_vertical_crop.get_bounds(), other_horizontal_crop.get_bounds()),
    )


def _confirm_proposal(
    signal: ChangeSignal, probe: slice, other: ChangeSignal, proposal: _Proposal, radius: int
) -> _Alignment | None:
    """Extends `proposal` by up to `radius` frames on each side of `probe`. Returns None if it is not a match."""
    shift = proposal.shift
    start = max(0, -shift, probe.start - radius)
    stop = min(signal.frame_count, other.frame_count - shift, probe.stop + radius)
    probe_frames = slice(max(probe.start, start) - start, min(probe.stop, stop) - start)
    if probe_frames.stop <= probe_frames.start:
        return None
    # The clips are filtered again, so that a cut just outside them affects neither.
    column_step = -1 if proposal.is_mirrored else 1
    signals = (
        ChangeSignal(signal.signature[start:stop, :, ::column_step]),
        ChangeSignal(other.signature[start + shift : stop + shift]),
    )
    changes = [clip.changes for clip in signals]
    crops = _refine_crops([frames[probe_frames][::_CROP_SEARCH_FRAME_STRIDE] for frames in changes], proposal.crops)

    products, first_energies, second_energies = _compare_frames(changes, crops)
    energies = np.sqrt(first_energies * second_energies)
    evidence = products - _NEUTRAL_CORRELATION * energies
    smoothed_evidence = scipy.ndimage.uniform_filter1d(evidence, SIGNATURE_RATE)
    peak_frame = probe_frames.start + int(smoothed_evidence[probe_frames].argmax())
    gains = evidence + _FRAME_BONUS - _ENERGY_MISMATCH_PENALTY * np.abs(first_energies - second_energies)
    overlap_frames = find_max_sum_slice(gains, peak_frame)
    if evidence[overlap_frames].sum() < MIN_EVIDENCE:
        return None
    total_energy = energies[overlap_frames].sum()
    score = float(products[overlap_frames].sum() / total_energy)
    if score < max(_MIN_SCORE, 1 - _SCORE_DECREASE_PER_SECOND * total_energy / SIGNATURE_RATE):
        return None
    agreement = products - _NEUTRAL_CORRELATION * np.maximum(first_energies, second_energies)
    if not _is_scene_consistent(signals, crops, overlap_frames, agreement):
        return None

    start_frame = start + overlap_frames.start
    overlap = Overlap(
        score=min(1.0, score),
        start=start_frame / SIGNATURE_RATE,
        other_start=(start_frame + shift) / SIGNATURE_RATE,
        duration_seconds=(overlap_frames.stop - overlap_frames.start) / SIGNATURE_RATE,
    )
    return _Alignment(overlap, _select_window(energies[overlap_frames], start_frame, proposal._replace(crops=crops)))


def align_videos(
    signal: ChangeSignal,
    probe: slice,
    other: ChangeSignal,
    verify: Callable[[VerificationWindow], bool] | None = None,
) -> Overlap | None:
    """Finds footage that two videos share.

    Args:
        signal: The first video.
        probe: The frames of the first video to search for in the second.
        other: The second video.
        verify: Returns whether a window is a true copy, since signatures cannot distinguish two repetitions of a
            movement. If it rejects a window, the next shift is tried.

    Returns:
        An overlap that includes some frames of `probe`, or None.
    """
    for proposal in _propose_shifts(signal, probe, other):
        if proposal.correlation < _MIN_PROPOSAL_CORRELATION:
            break
        alignment = _confirm_proposal(signal, probe, other, proposal, _INITIAL_RADIUS_FRAMES)
        if alignment is None:
            break
        if verify is None or verify(alignment.window):
            if signal.frame_count > _INITIAL_RADIUS_FRAMES:
                alignment = _confirm_proposal(signal, probe, other, proposal, radius=signal.frame_count)
            return alignment.overlap if alignment else None
    return None
