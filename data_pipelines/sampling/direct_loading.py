"""Loads clips directly from a video, without the frame cache or TensorFlow, in bounded memory.

The public generators are job functions for `video.worker_pool`.
"""

import array
import bisect
import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from tcgl_jax.data_pipelines.datasets.catalog import TRIM_TOLERANCE_SECONDS, TimeRange
from tcgl_jax.data_pipelines.sampling.clip_assembly import (
    AnyFrame,
    ClipRequest,
    SegmentClips,
    assemble_clips,
    drop_unchanged_clips,
    select_frame_indices,
)
from tcgl_jax.data_pipelines.sampling.specs import ClipSamplingSpec, TiledSamplingSpec, UniformSampler
from tcgl_jax.data_pipelines.video.decoding import Frame, read_frames
from tcgl_jax.data_pipelines.video.formats import FrameFormat, Segment
from tcgl_jax.data_pipelines.video.in_memory import VideoSource
from tcgl_jax.data_pipelines.video.sparse_decoding import SparseDecodingError, open_lazy_frames
from tcgl_jax.data_pipelines.video.timestamps import TIME_EPSILON_SECONDS
from tcgl_jax.data_pipelines.video.worker_pool import run_in_worker
from tcgl_jax.errors import UnreadableVideoError, UserError

# The maximum length of a video's last segment, relative to the requested length.
MAX_LAST_SEGMENT_RATIO = 1.5
# A time range that starts earlier is decoded from frame 0, so that resampling picks the same frames as for the whole
# video.
MIN_TIME_RANGE_SEEK_SECONDS = 20
_MIN_SEGMENT_SECONDS = 0.5
_MAX_SEGMENT_SECONDS = 60
# Beyond this size, frames are converted to RGB as they are buffered, if that makes them smaller.
_MAX_RAW_BUFFER_BYTES = 128 << 20
# Beyond this size, the video is decoded a second time instead of being buffered.
_MAX_BUFFER_BYTES = 320 << 20

# Maps a time in seconds to the video's frames from that time, or from some earlier time.
_FrameReader = Callable[[float], Iterable[AnyFrame]]


class _FrameBuffer:
    """A list of frames that tracks their memory use."""

    def __init__(self, frames: Iterable[AnyFrame] = ()) -> None:
        self.frames: list[AnyFrame] = []
        self.nbytes = 0
        for frame in frames:
            self.append(frame)

    def append(self, frame: AnyFrame) -> None:
        if self.nbytes > _MAX_RAW_BUFFER_BYTES:
            frame.reduce_memory()
        self.frames.append(frame)
        self.nbytes += frame.nbytes


def _read_time_range_clips(
    read_from: _FrameReader, sampling_spec: ClipSamplingSpec, time_ranges: Sequence[TimeRange]
) -> Iterator[SegmentClips]:
    """Yields one segment for each time range that contains frames, in any order."""
    earliest_start = min(0 if time_range.may_be_trimmed else time_range.start for time_range in time_ranges)
    seek_seconds = earliest_start if earliest_start > MIN_TIME_RANGE_SEEK_SECONDS else 0
    stop_seconds = max(time_range.end for time_range in time_ranges) + TRIM_TOLERANCE_SECONDS

    # The first pass collects the frame times, because container headers often state a wrong length.
    start_times, end_times = array.array("d"), array.array("d")
    buffer = _FrameBuffer()
    for frame in read_from(seek_seconds):
        start_times.append(frame.start_seconds)
        end_times.append(frame.end_seconds)
        if buffer.nbytes <= _MAX_BUFFER_BYTES:
            buffer.append(frame)
        if frame.start_seconds > stop_seconds:
            break

    requests = []
    for range_index, time_range in enumerate(time_ranges):
        start, end, _ = time_range.resolve_for_duration(end_times[-1])
        first_index = bisect.bisect_right(end_times, start + TIME_EPSILON_SECONDS)
        end_index = bisect.bisect_left(start_times, end - TIME_EPSILON_SECONDS)
        if end_index > first_index:
            segment = Segment(range_index, start_times[first_index], end_times[end_index - 1], end_index - first_index)
            frame_indices = select_frame_indices(buffer.frames, first_index, segment, sampling_spec)
            requests.append(ClipRequest(segment, frame_indices))

    if len(buffer.frames) < len(start_times):  # The buffer overflowed, so it is freed before a second pass.
        buffer = _FrameBuffer()
    yield from assemble_clips(buffer.frames or read_from(seek_seconds), requests, sampling_spec)


def check_segment_seconds(segment_seconds: float) -> None:
    """Raises `UserError` unless `segment_seconds` is a supported segment length."""
    if not _MIN_SEGMENT_SECONDS <= segment_seconds <= _MAX_SEGMENT_SECONDS:
        raise UserError(
            f"segment_seconds must be from {_MIN_SEGMENT_SECONDS} to {_MAX_SEGMENT_SECONDS}, got {segment_seconds:g}."
        )


def _read_consecutive_segments(
    read_from: _FrameReader, sampling_spec: ClipSamplingSpec, segment_seconds: float
) -> Iterator[SegmentClips]:
    """Splits the whole video into segments in one pass. The last is from 0.5 to 1.5 times `segment_seconds` long."""

    def assemble_segment(frames: list[AnyFrame], segment_index: int, end: float) -> Iterator[SegmentClips]:
        segment = Segment(segment_index, frames[0].start_seconds, end, len(frames))
        frame_indices = select_frame_indices(frames, 0, segment, sampling_spec)
        return assemble_clips(frames, [ClipRequest(segment, frame_indices)], sampling_spec)

    buffer = _FrameBuffer()
    segment_index = 0
    for frame in read_from(0):
        buffer.append(frame)
        # Boundaries are aligned to multiples of `segment_seconds`, so that they do not drift with the frame times.
        aligned_start = (buffer.frames[0].start_seconds + TIME_EPSILON_SECONDS) // segment_seconds * segment_seconds
        if frame.start_seconds >= aligned_start + MAX_LAST_SEGMENT_RATIO * segment_seconds:
            boundary_seconds = aligned_start + segment_seconds - TIME_EPSILON_SECONDS
            split_index = bisect.bisect_left(buffer.frames, boundary_seconds, key=operator.attrgetter("start_seconds"))
            end = buffer.frames[split_index].start_seconds
            yield from assemble_segment(buffer.frames[:split_index], segment_index, end)
            buffer = _FrameBuffer(buffer.frames[split_index:])
            segment_index += 1
    yield from assemble_segment(buffer.frames, segment_index, frame.end_seconds)


def _read_sparsely_with_fallback(
    source: VideoSource, sampling_spec: ClipSamplingSpec, segmentations: Sequence[TimeRange | float], threads: int
) -> Iterator[SegmentClips]:
    """Decodes sparsely if few frames are sampled from the whole file. If that fails, a full decode yields the rest."""
    time_ranges = [item for item in segmentations if isinstance(item, TimeRange)]
    frame_format = sampling_spec.frame_format

    def read_segments(read_from: _FrameReader) -> Iterator[SegmentClips]:
        if isinstance(segmentations[0], TimeRange):
            return _read_time_range_clips(read_from, sampling_spec, time_ranges)
        return _read_consecutive_segments(read_from, sampling_spec, segment_seconds=segmentations[0])

    yielded_segments: list[Segment] = []
    reads_to_end = not time_ranges or any(time_range.end == math.inf for time_range in time_ranges)
    if isinstance(sampling_spec.sampler, UniformSampler) and reads_to_end:
        with contextlib.suppress(SparseDecodingError), open_lazy_frames(source, frame_format, threads) as frames:
            for segment, clips in read_segments(lambda _: frames):
                yielded_segments.append(segment)
                yield segment, clips
            return

    yielded_indices = {segment.segment_index for segment in yielded_segments}
    yielded_end = yielded_segments[-1].end if yielded_segments else -math.inf
    for segment, clips in read_segments(functools.partial(read_frames, source, frame_format, threads)):
        if time_ranges:
            is_new = segment.segment_index not in yielded_indices
        else:
            # Corrupt frames can shift the boundaries in the full decode, so the midpoint is compared.
            is_new = (segment.start + segment.end) / 2 > yielded_end
        if is_new:
            yield segment, clips


def read_segment_clips(
    source: VideoSource, sampling_spec: ClipSamplingSpec, segmentations: Sequence[TimeRange | float], threads: int
) -> Iterator[SegmentClips]:
    """Decodes the clips that an encoder needs from one video.

    Args:
        source: The video.
        sampling_spec: The frames and crops to take from each segment.
        segmentations: Either time ranges, or a single segment length in seconds that splits the whole video.
        threads: The number of decoder threads.

    Returns:
        An iterator over segments and their clips. Time ranges come in any order, with `segment_index` pointing into
        `segmentations`, and those without frames are omitted. Consecutive segments come in order, and with a
        `TiledSamplingSpec` those that look unchanged have no clips.

    Raises:
        UnreadableVideoError: During iteration, if the video cannot be decoded.
    """
    segments = _read_sparsely_with_fallback(source, sampling_spec, segmentations, threads)
    if isinstance(sampling_spec, TiledSamplingSpec) and not isinstance(segmentations[0], TimeRange):
        return drop_unchanged_clips(segments)
    return segments


def decode_time_range(
    source: VideoSource, frame_format: FrameFormat, start: float, duration_seconds: float, threads: int
) -> Iterator[tuple[np.ndarray, float]]:
    """Yields the result of `read_time_range` once. It is that function's worker job."""
    frames: list[Frame] = []
    for frame in read_frames(source, frame_format, threads, start):
        if not frames and frame.start_seconds >= start + duration_seconds:  # The video stream starts after the range.
            start = frame.start_seconds
        if frames and frame.end_seconds > start + duration_seconds + TIME_EPSILON_SECONDS:
            break
        if frame.end_seconds > start + TIME_EPSILON_SECONDS:
            frame.reduce_memory()
            frames.append(frame)
    if not frames:
        raise UnreadableVideoError(source, f"it ends at {frame.end_seconds:.1f} s, before the start at {start:g} s")
    frame_rate = frame_format.frame_rate or len(frames) / (frames[-1].end_seconds - frames[0].start_seconds)
    yield np.stack([frame.to_rgb() for frame in frames]), frame_rate


def read_time_range(
    source: VideoSource, frame_format: FrameFormat, start: float, duration_seconds: float
) -> tuple[np.ndarray, float]:
    """Decodes every frame of a time range, in a worker process.

    Args:
        source: The video.
        frame_format: The output frame rate and size.
        start: The start in seconds. If the range ends before the first frame, it is moved to start there.
        duration_seconds: The length of the range. At least one frame is returned.

    Returns:
        uint8 frames `[T, H, W, 3]` and their frame rate.

    Raises:
        UnreadableVideoError: If the video cannot be decoded or ends before `start`.
    """
    (result,) = run_in_worker(decode_time_range, source, frame_format, start, duration_seconds)
    return result
