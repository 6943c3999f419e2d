"""Reads raw frames and their presentation times from a video file, a frame directory, an animation or an array."""

import collections
import contextlib
import heapq
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from PIL import Image, ImageSequence

from tcgl_jax.data_pipelines.video.containers import (
    DEFAULT_FRAME_RATE,
    MAX_DURATION_SECONDS,
    MAX_PIXELS,
    TOO_LARGE_REASON,
    open_video,
)
from tcgl_jax.data_pipelines.video.error_recovery import CorruptionReport, decode_with_recovery
from tcgl_jax.data_pipelines.video.frame_directories import is_animated_webp, list_frame_files
from tcgl_jax.data_pipelines.video.in_memory import Frames, VideoSource
from tcgl_jax.data_pipelines.video.truncation import count_missing_bytes
from tcgl_jax.errors import UnreadableVideoError
from tcgl_jax.utils.paths import NOT_LOCAL_REASON

# In a broadcast stream, a longer gap between timestamps is a discontinuity and not a frame's duration.
MAX_FRAME_SECONDS = 10
# A frame that is displayed for longer is a pause, and not the jitter of a variable frame rate.
MIN_PAUSE_SECONDS = 0.2
# The tolerance for rounding errors when times are compared.
TIME_EPSILON_SECONDS = 1e-6
# An earlier start is reached by decoding from the beginning.
_MIN_SEEK_SECONDS = 2
_REORDER_BUFFER_FRAMES = 4


class TimedFrame(NamedTuple):
    """A raw frame with its presentation time.

    Attributes:
        frame: The decoder's output.
        start_seconds: When a player starts to display the frame.
        duration_seconds: How long it is displayed.
        nominal_frame_seconds: The duration of one frame at the stream's nominal frame rate.
        pixel_aspect_ratio: The displayed width of one pixel divided by its height.
        first_frame: If set, it defines the video's size and orientation in place of the first frame that is yielded.
    """

    frame: av.VideoFrame
    start_seconds: float
    duration_seconds: float
    nominal_frame_seconds: float
    pixel_aspect_ratio: float = 1.0
    first_frame: av.VideoFrame | None = None


def _sort_timestamps(frames: Iterable[Any], nominal_frame_seconds: float) -> Iterator[tuple[Any, float, float]]:
    """Yields each frame, its timestamp, and the seconds to the next timestamp (0 if unknown).

    Frames arrive in presentation order, but an AVI file with B-frames permutes their timestamps locally. The timestamps
    are therefore sorted in a small buffer, independently of the frames.
    """
    frame_buffer: collections.deque[av.VideoFrame] = collections.deque()
    timestamp_heap: list[float] = []
    last_output_timestamp = -math.inf

    def drain_buffer(remaining_count: int) -> Iterator[tuple[av.VideoFrame, float, float]]:
        nonlocal last_output_timestamp
        while len(frame_buffer) > remaining_count:
            frame = frame_buffer.popleft()
            last_output_timestamp = heapq.heappop(timestamp_heap)
            if timestamp_heap:
                gap_seconds = timestamp_heap[0] - last_output_timestamp
            else:
                # The last frame's own duration is used only if it indicates a pause.
                declared_seconds = float(frame.duration * (frame.time_base or 0))
                gap_seconds = declared_seconds if declared_seconds > MIN_PAUSE_SECONDS else 0.0
            yield frame, last_output_timestamp, gap_seconds

    timestamp = -nominal_frame_seconds
    for frame in frames:
        timestamp = timestamp + nominal_frame_seconds if frame.time is None else frame.time
        if timestamp < last_output_timestamp:  # Timestamps restart in concatenated recordings.
            yield from drain_buffer(remaining_count=0)
            last_output_timestamp = -math.inf
        frame_buffer.append(frame)
        heapq.heappush(timestamp_heap, timestamp)
        yield from drain_buffer(remaining_count=_REORDER_BUFFER_FRAMES)
    yield from drain_buffer(remaining_count=0)


def compute_presentation_times(
    frames: Iterable[Any], origin_seconds: float, nominal_frame_seconds: float, has_discontinuities: bool
) -> Iterator[tuple[Any, float, float]]:
    """Converts container timestamps to a player's continuous timeline.

    Args:
        frames: Objects with the `time`, `duration` and `time_base` of an `av.VideoFrame`, in presentation order.
        origin_seconds: The container timestamp that becomes time 0.
        nominal_frame_seconds: The duration to use where the timestamps give none.
        has_discontinuities: Whether to close gaps that exceed `MAX_FRAME_SECONDS`.

    Yields:
        Each frame, its start in seconds and its duration in seconds.
    """
    start_seconds = None
    for frame, timestamp, gap_seconds in _sort_timestamps(frames, nominal_frame_seconds):
        if start_seconds is None:
            start_seconds = max(0.0, round(timestamp - origin_seconds, 6))
        is_discontinuity = has_discontinuities and gap_seconds > MAX_FRAME_SECONDS
        duration_seconds = nominal_frame_seconds if gap_seconds <= 0 or is_discontinuity else gap_seconds
        yield frame, start_seconds, duration_seconds
        start_seconds += duration_seconds


def _find_seek_target(path: Path, origin_seconds: float, start: float) -> float | None:
    """Returns a container timestamp from which decoding reaches the frame at `start`, or None to decode from frame 0.

    FFmpeg seeks by decoding timestamp, so it may land after a paused frame, or after a frame that depends on an earlier
    keyframe. The target is moved back exponentially until decoding begins with a keyframe at or before `start`.
    """
    max_keyframe_seconds = origin_seconds + start + TIME_EPSILON_SECONDS
    backoff_seconds = 0
    while backoff_seconds < start:
        seek_seconds = origin_seconds + start - backoff_seconds
        frames = decode_with_recovery(path, 1, seek_seconds, CorruptionReport())
        with contextlib.closing(frames), contextlib.suppress(av.FFmpegError):  # type: ignore[type-var]
            frame = next(frames, None)
            if frame and frame.key_frame and frame.time is not None and frame.time <= max_keyframe_seconds:
                return seek_seconds
        backoff_seconds = max(1, 4 * backoff_seconds)
    return None


def _read_container_frames(
    path: Path, threads: int, start: float, corruption: CorruptionReport
) -> Iterator[TimedFrame]:
    start = min(start, MAX_DURATION_SECONDS)  # A seek target must fit in 64 bits.
    corruption.missing_bytes = count_missing_bytes(path)
    with open_video(path) as video:
        origin_seconds = video.origin_seconds
        nominal_frame_seconds = video.nominal_frame_seconds
        has_discontinuities = video.has_discontinuities
        pixel_aspect_ratio = video.pixel_aspect_ratio
        should_seek = start > _MIN_SEEK_SECONDS and not has_discontinuities and bool(video.container.duration)
        is_avi = video.container.format.name == "avi"
        first_frame = None
        # An SEI message rotates only the frame that carries it, and the alpha decoder outputs no display matrix.
        if is_avi or should_seek or video.alpha_decoder:
            with contextlib.suppress(av.InvalidDataError, StopIteration):
                first_frame = next(video.container.decode(video.stream))
        # AVI stores no timestamps, and those that FFmpeg generates are late by the B-frame delay.
        if is_avi and first_frame:
            delay_seconds = (first_frame.time or 0) - origin_seconds
            if delay_seconds < _REORDER_BUFFER_FRAMES * nominal_frame_seconds:
                origin_seconds += delay_seconds

    seek_seconds = _find_seek_target(path, origin_seconds, start) if should_seek else None
    frames = decode_with_recovery(path, threads, seek_seconds, corruption)
    times = compute_presentation_times(frames, origin_seconds, nominal_frame_seconds, has_discontinuities)
    for frame, start_seconds, duration_seconds in times:
        yield TimedFrame(frame, start_seconds, duration_seconds, nominal_frame_seconds, pixel_aspect_ratio, first_frame)


def _read_directory_frames(directory: Path, start: float) -> Iterator[TimedFrame]:
    frame_seconds = 1 / DEFAULT_FRAME_RATE
    for index, path in list(enumerate(list_frame_files(directory)))[int(start / frame_seconds) :]:
        # FFmpeg gets a file object, because it would interpret a % in the path as a sequence pattern.
        with path.open("rb") as file:
            try:
                with av.open(file, "r", container_options={"protocol_whitelist": "none"}) as container:
                    stream = container.streams.video[0]
                    stream.cctx.options = {"max_pixels": str(MAX_PIXELS)}
                    stream.cctx.thread_count = 1
                    frame = next(container.decode(stream))
            except (av.FFmpegError, OSError, LookupError, StopIteration) as error:
                raise UnreadableVideoError(directory, f"its frame {path.name} is damaged or too large") from error
        yield TimedFrame(frame, index * frame_seconds, frame_seconds, frame_seconds)


def _read_webp_frames(path: Path) -> Iterator[TimedFrame]:
    """Decodes an animated WebP file with Pillow, because FFmpeg decodes only still WebP images."""
    start_seconds = 0.0
    try:
        with Image.open(path, formats=["WEBP"]) as animation:
            if math.prod(animation.size) > MAX_PIXELS:
                raise UnreadableVideoError(path, TOO_LARGE_REASON)
            for image in ImageSequence.Iterator(animation):
                frame = av.VideoFrame.from_ndarray(np.asarray(image.convert("RGBA")), "rgba")
                duration_seconds = image.info["duration"] / 1000 or 1 / DEFAULT_FRAME_RATE
                yield TimedFrame(frame, start_seconds, duration_seconds, min(duration_seconds, MIN_PAUSE_SECONDS))
                start_seconds += duration_seconds
    except (OSError, EOFError, Image.DecompressionBombError) as error:
        raise UnreadableVideoError(path, f"it is an animated WebP that does not decode: {error}") from error


def _read_array_frames(video: Frames) -> Iterator[TimedFrame]:
    frame_seconds = 1 / video.frame_rate
    for index, pixels in enumerate(video.pixels):
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
        yield TimedFrame(frame, index * frame_seconds, frame_seconds, frame_seconds)


def read_timed_frames(
    source: VideoSource, threads: int, start: float, corruption: CorruptionReport
) -> Iterator[TimedFrame]:
    """Reads the raw frames of any kind of video source.

    Args:
        source: A video file, an animated WebP file, a directory of frames, or in-memory frames.
        threads: The number of decoder threads.
        start: A seek hint in seconds. Frames that end before it may be skipped.
        corruption: Receives the corruption that is found.

    Returns:
        An iterator over the frames in presentation order.

    Raises:
        UnreadableVideoError: If `source` is a URL or a special file.
    """
    if isinstance(source, Frames):
        return _read_array_frames(source)
    if source.is_dir():
        return _read_directory_frames(source, start)
    has_url_scheme = any(component.endswith(":") for component in source.parts)
    if has_url_scheme and not source.exists():
        raise UnreadableVideoError(source, NOT_LOCAL_REASON)
    if source.exists() and not source.is_file():
        raise UnreadableVideoError(source, "it is not a regular file")
    if is_animated_webp(source):
        return _read_webp_frames(source)
    return _read_container_frames(source, threads, start, corruption)
