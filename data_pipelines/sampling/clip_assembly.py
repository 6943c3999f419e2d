"""Selects, crops and stacks a segment's decoded frames into the clips that a `ClipSamplingSpec` describes."""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
from PIL import Image

from tcgl_jax.data_pipelines.sampling.clips import get_center_crop
from tcgl_jax.data_pipelines.sampling.specs import ClipSamplingSpec, JpegSamplingSpec, TiledSamplingSpec
from tcgl_jax.data_pipelines.sampling.tiling import split_into_tiles
from tcgl_jax.data_pipelines.video.decoding import Frame
from tcgl_jax.data_pipelines.video.formats import Segment
from tcgl_jax.data_pipelines.video.jpeg import apply_jpeg_compression
from tcgl_jax.data_pipelines.video.sparse_decoding import LazyFrame

# A segment and its uint8 clips [tiles * clips, T, H, W, 3], ordered by tile.
# An empty array means that the segment looks the same as the previous one.
SegmentClips = tuple[Segment, np.ndarray]
AnyFrame = Frame | LazyFrame

# Two segments look the same if, downscaled to about this size, no pixel value differs by more than this.
_COMPARISON_SIZE = 56
_MAX_UNCHANGED_DIFFERENCE = 3


class ClipRequest(NamedTuple):
    """The frames to load for one segment.

    Attributes:
        segment: The segment.
        frame_indices: `[clips, T]`, as `select_frame_indices` returns them.
    """

    segment: Segment
    frame_indices: np.ndarray


def _crop_frame(frame: AnyFrame, sampling_spec: ClipSamplingSpec) -> np.ndarray:
    pixels = frame.to_rgb()
    if isinstance(sampling_spec, TiledSamplingSpec):  # Tiles depend on all frames, so they are cropped later.
        return pixels
    if isinstance(sampling_spec, JpegSamplingSpec):
        pixels = apply_jpeg_compression(pixels)
    size = sampling_spec.crop_size
    center_crop = get_center_crop(pixels.shape[0], pixels.shape[1], size)
    top, left = sampling_spec.crop_offset or (center_crop.top, center_crop.left)
    return pixels[top : top + size, left : left + size]


def _stack_clips(frames_by_index: dict[int, np.ndarray], frame_indices: np.ndarray) -> np.ndarray:
    frames = np.array([frames_by_index[index] for index in frame_indices.ravel().tolist()])
    return frames.reshape(*frame_indices.shape, *frames.shape[1:])


def _apply_tiling(segment: Segment, clips: np.ndarray, sampling_spec: ClipSamplingSpec) -> SegmentClips:
    if not isinstance(sampling_spec, TiledSamplingSpec):
        return segment, clips
    tiles = split_into_tiles(clips, sampling_spec.crop_size)
    return segment._replace(tile_count=len(tiles)), np.concatenate(tiles)


def assemble_clips(
    frames: Iterable[AnyFrame], requests: list[ClipRequest], sampling_spec: ClipSamplingSpec
) -> Iterator[SegmentClips]:
    """Builds clips in one pass over the frames, keeping only those that a pending request needs.

    Args:
        frames: The frames, in order. Only the requested ones are converted to RGB.
        requests: The segments and their indices into `frames`.
        sampling_spec: Determines the cropping and tiling.

    Yields:
        Each request's segment and clips, as soon as its last frame has been read.
    """
    pending_requests = collections.deque(sorted(requests, key=lambda request: request.frame_indices.max()))
    reference_counts: collections.Counter[int] = collections.Counter()
    for request in requests:
        reference_counts.update(request.frame_indices.ravel().tolist())
    cropped_frames: dict[int, np.ndarray] = {}
    for current_index, frame in enumerate(frames):
        if current_index in reference_counts:
            cropped_frames[current_index] = _crop_frame(frame, sampling_spec)
        while pending_requests and pending_requests[0].frame_indices.max() == current_index:
            segment, frame_indices = pending_requests.popleft()
            yield _apply_tiling(segment, _stack_clips(cropped_frames, frame_indices), sampling_spec)
            for index in frame_indices.ravel().tolist():
                reference_counts[index] -= 1
                if not reference_counts[index]:
                    del cropped_frames[index]
        if not pending_requests:
            return


def select_frame_indices(
    frames: Sequence[AnyFrame], first_index: int, segment: Segment, sampling_spec: ClipSamplingSpec
) -> np.ndarray:
    """Applies a spec's sampler to a segment.

    When a `TiledSamplingSpec` is decoded sparsely, each index moves to the nearest keyframe, if there is one within
    half the sampling interval and within one second. A keyframe is cheaper to decode.

    Args:
        frames: The video's frames.
        first_index: The index in `frames` of the segment's first frame.
        segment: The segment to sample.
        sampling_spec: Provides the sampler.

    Returns:
        Indices `[clips, T]` into `frames`.
    """
    duration_seconds = segment.end - segment.start
    frame_indices = first_index + sampling_spec.sampler(segment.frame_count, duration_seconds)
    if not (isinstance(sampling_spec, TiledSamplingSpec) and isinstance(frames[0], LazyFrame)):
        return frame_indices

    lazy_frames = cast(Sequence[LazyFrame], frames)
    half_interval_frames = math.ceil(segment.frame_count / frame_indices.size / 2)
    frames_per_second = math.ceil(segment.frame_count / duration_seconds)
    radius = min(half_interval_frames, frames_per_second)
    for position, index in np.ndenumerate(frame_indices):
        candidates = range(max(first_index, index - radius + 1), min(first_index + segment.frame_count, index + radius))
        keyframe_indices = (candidate for candidate in candidates if lazy_frames[candidate].is_keyframe)
        frame_indices[position] = min(keyframe_indices, key=lambda candidate: abs(candidate - index), default=index)
    return frame_indices


def drop_unchanged_clips(segments: Iterable[SegmentClips]) -> Iterator[SegmentClips]:
    """Avoids encoding the same image repeatedly, which a fixed camera may record for hours.

    Args:
        segments: Consecutive segments of one video.

    Yields:
        Every segment. Its clips are empty if they look the same as the last clips that were yielded.
    """
    reference_thumbnails: np.ndarray = np.empty(0)
    for segment, clips in segments:
        reduction_factor = max(1, clips.shape[2] // _COMPARISON_SIZE)
        frames = clips.reshape(-1, *clips.shape[2:])
        thumbnails = np.array([Image.fromarray(frame).reduce(reduction_factor) for frame in frames], np.int16)
        if (
            thumbnails.shape == reference_thumbnails.shape
            and np.abs(thumbnails - reference_thumbnails).max() <= _MAX_UNCHANGED_DIFFERENCE
        ):
            yield segment, clips[:0]
        else:
            reference_thumbnails = thumbnails
            yield segment, clips
