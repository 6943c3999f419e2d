"""Job functions for `video.worker_pool` that prepare any video for display in a browser."""

import contextlib
import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import av
from PIL import Image

from tcgl_jax.data_pipelines.sampling.direct_loading import decode_time_range
from tcgl_jax.data_pipelines.video.containers import open_video
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.data_pipelines.video.in_memory import VideoSource
from tcgl_jax.data_pipelines.video.writing import write_video
from tcgl_jax.errors import UnreadableVideoError

_EXCERPT_CRF = 26
_THUMBNAIL_QUALITY = 82


class PlayerTimeline(NamedTuple):
    """The range of a file's `currentTime` in Chromium, in seconds.

    Attributes:
        origin: The player's time at the start of the file, which is time 0 in an index.
        max_time: The largest time to which the player can seek.
    """

    origin: float = 0.0
    max_time: float = math.inf


def read_timeline(path: Path, threads: int) -> Iterator[PlayerTimeline]:
    """Yields the timeline of a file, or the default if `path` is not a container, such as a directory of frames."""
    timeline = PlayerTimeline()
    with contextlib.suppress(av.FFmpegError, OSError, UnreadableVideoError), open_video(path) as video:
        if video.origin_seconds > 0:
            # An MP4's duration excludes the origin, but Chromium still clamps each seek to the duration.
            timeline = PlayerTimeline(video.origin_seconds, (video.container.duration or math.inf) / av.time_base)
    yield timeline


def encode_mp4_excerpt(
    source: VideoSource, frame_format: FrameFormat, start: float, duration_seconds: float, threads: int
) -> Iterator[bytes]:
    """Yields a time range as the content of one H.264 MP4 file. See `read_time_range` for the arguments."""
    for frames, frame_rate in decode_time_range(source, frame_format, start, duration_seconds, threads):
        buffer = io.BytesIO()
        write_video(buffer, frames, frame_rate, crf=_EXCERPT_CRF)
        yield buffer.getvalue()


def encode_jpeg_thumbnail(
    source: VideoSource, frame_format: FrameFormat, start: float, duration_seconds: float, threads: int
) -> Iterator[bytes]:
    """Yields the frame at `start` as a JPEG. It has the signature of `encode_mp4_excerpt`, but ignores the duration."""
    for frames, _ in decode_time_range(source, frame_format, start, 0, threads):
        buffer = io.BytesIO()
        Image.fromarray(frames[0]).save(buffer, "JPEG", quality=_THUMBNAIL_QUALITY)
        yield buffer.getvalue()
