"""The decoder's entry point: reads a video as upright RGB frames at a requested frame rate and size."""

import logging
import math
from collections.abc import Iterator

import av
import numpy as np

from tcgl_jax.data_pipelines.video import watchdog
from tcgl_jax.data_pipelines.video.containers import MAX_DURATION_SECONDS, TOO_LONG_REASON
from tcgl_jax.data_pipelines.video.conversion import FrameConverter
from tcgl_jax.data_pipelines.video.error_recovery import CorruptionReport
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.data_pipelines.video.in_memory import VideoSource
from tcgl_jax.data_pipelines.video.timestamps import MAX_FRAME_SECONDS, MIN_PAUSE_SECONDS, read_timed_frames
from tcgl_jax.errors import UnreadableVideoError

_logger = logging.getLogger(__name__)

# A logging format whose arguments are the path and the corruption report.
CORRUPTION_WARNING = "Using the decodable frames of %r: %s."


class Frame:
    """A decoded frame and its presentation time. Scaling and color conversion are deferred until `to_rgb`.

    Attributes:
        start_seconds: When a player starts to display the frame.
        duration_seconds: How long it is displayed.
        end_seconds: The sum of the two.
    """

    def __init__(
        self, raw_frame: av.VideoFrame, converter: FrameConverter, start_seconds: float, duration_seconds: float
    ) -> None:
        self._content: av.VideoFrame | np.ndarray = raw_frame
        self._converter = converter
        self.start_seconds = start_seconds
        self.duration_seconds = duration_seconds
        self.end_seconds = start_seconds + duration_seconds

    def to_rgb(self) -> np.ndarray:
        """Returns uint8 `[H, W, 3]`, with the same size for every frame of a video. The result is cached."""
        if isinstance(self._content, av.VideoFrame):
            watchdog.reset_timer()
            self._content = self._converter(self._content)
        return self._content

    @property
    def nbytes(self) -> int:
        """The memory that the frame currently occupies."""
        if isinstance(self._content, np.ndarray):
            return self._content.nbytes
        return sum(plane.buffer_size for plane in self._content.planes)

    def reduce_memory(self) -> None:
        """Converts the frame now if the converted frame is smaller than the raw one."""
        if self._converter.bytes_per_frame < self.nbytes:
            self.to_rgb()


def _resample_frames(
    source: VideoSource, frame_format: FrameFormat, threads: int, start: float, corruption: CorruptionReport
) -> Iterator[Frame]:
    """Drops or repeats frames to reach `frame_format.frame_rate`, and raises errors as `UnreadableVideoError`."""
    converter = None
    output_count = 0
    elapsed_seconds = 0.0
    try:
        for timed_frame in read_timed_frames(source, threads, start, corruption):
            watchdog.reset_timer()
            if converter is None:
                first_frame = timed_frame.first_frame or timed_frame.frame
                converter = FrameConverter(source, first_frame, timed_frame.pixel_aspect_ratio, frame_format)

            # A long pause counts as one ordinary frame instead of being repeated, and is never dropped.
            is_long_pause = timed_frame.duration_seconds > MAX_FRAME_SECONDS
            duration = timed_frame.nominal_frame_seconds if is_long_pause else timed_frame.duration_seconds
            if frame_format.frame_rate:
                # Each output time takes the nearest frame, or during a pause the frame on display.
                # Using 0.51 instead of 0.5 breaks ties consistently despite rounding errors.
                coverage_end = elapsed_seconds + max(0.51 * duration, duration - MIN_PAUSE_SECONDS / 2)
                target_count = math.ceil(coverage_end * frame_format.frame_rate)
            else:
                target_count = output_count + 1
            repeat_count = max(target_count - output_count, 1 if is_long_pause else 0)

            frame = Frame(timed_frame.frame, converter, timed_frame.start_seconds, timed_frame.duration_seconds)
            yield from [frame] * repeat_count
            output_count = target_count
            elapsed_seconds += duration
            if elapsed_seconds > MAX_DURATION_SECONDS:
                raise UnreadableVideoError(source, TOO_LONG_REASON)
    except (av.FFmpegError, OSError) as error:
        if corruption.missing_bytes and converter is None:
            raise UnreadableVideoError(source, str(corruption)) from error
        raise UnreadableVideoError(source, error.strerror or str(error)) from error
    if converter is None:
        raise UnreadableVideoError(source, str(corruption) or "it has no frames")


def read_frames(
    source: VideoSource,
    frame_format: FrameFormat,
    threads: int = 1,
    start: float = 0,
    corruption: CorruptionReport | None = None,
) -> Iterator[Frame]:
    """Decodes a video in the calling process.

    Args:
        source: A video file, a directory of frames, or in-memory frames.
        frame_format: The output frame rate and size.
        threads: The number of decoder threads.
        start: A seek hint in seconds. Earlier frames may be skipped, but some may still be yielded.
        corruption: Receives any corruption in the decoded part. If None, corruption is logged as a warning.

    Yields:
        At least one frame, in presentation order.

    Raises:
        UnreadableVideoError: If no frame decodes, a limit is exceeded or an I/O error occurs.
    """
    report = CorruptionReport() if corruption is None else corruption
    has_frames = False
    try:
        for frame in _resample_frames(source, frame_format, threads, start, report):
            has_frames = True
            yield frame
    finally:
        if corruption is None and has_frames and str(report):
            _logger.warning(CORRUPTION_WARNING, str(source), report)
