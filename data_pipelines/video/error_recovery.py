"""Decodes every recoverable frame of a corrupt file, and reports the corruption."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import av

from tcgl_jax.data_pipelines.video import watchdog
from tcgl_jax.data_pipelines.video.containers import VideoFile, open_video

# These errors may be transient. Skipping past one would report an intact file as corrupt.
_SYSTEM_ERRORS = (OSError, MemoryError)


@dataclasses.dataclass
class CorruptionReport:
    """The corruption found while decoding a video. `str()` describes it, and is empty if there is none.

    Attributes:
        missing_bytes: A lower bound on the bytes that are missing from the end of the file.
        corrupt_frame_count: The number of frames that failed to decode or were flagged as corrupt.
        ended_early: Whether the demuxer failed before the end of the file.
    """

    missing_bytes: int = 0
    corrupt_frame_count: int = 0
    ended_early: bool = False

    def __str__(self) -> str:
        problems = []
        if self.missing_bytes:
            problems.append(f"the file is truncated: its last {self.missing_bytes:,} bytes or more are missing")
        if self.corrupt_frame_count:
            subject = "frame is" if self.corrupt_frame_count == 1 else "frames are"
            problems.append(f"{self.corrupt_frame_count:,} {subject} damaged")
        if self.ended_early and not self.missing_bytes:
            problems.append("the rest of the file is damaged")
        return ", and ".join(problems)


class _SuspectedCorruptionError(Exception):
    """Aborts multithreaded decoding, which reports errors late and drops the frames in flight."""


def _demux_packets(video: VideoFile, corruption: CorruptionReport) -> Iterator[av.Packet | None]:
    try:
        yield from video.container.demux(video.stream)
    except av.FFmpegError as error:
        if isinstance(error, _SYSTEM_ERRORS):
            raise
        corruption.ended_early = True
        yield None  # Flushes the frames that the decoder has buffered.


def _decode_skipping_errors(video: VideoFile, corruption: CorruptionReport) -> Iterator[av.VideoFrame]:
    """Decodes past corrupt packets. `video` must have one decoder thread."""
    for packet in _demux_packets(video, corruption):
        try:
            frames = video.decode_packet(packet)
        except av.FFmpegError as error:
            if isinstance(error, _SYSTEM_ERRORS):
                raise
            corruption.corrupt_frame_count += 1
            continue
        for frame in frames:
            watchdog.reset_timer()
            corruption.corrupt_frame_count += frame.is_corrupt
            yield frame


def _decode_until_error(video: VideoFile) -> Iterator[av.VideoFrame]:
    """Decodes with any number of threads, and raises `_SuspectedCorruptionError` at the first sign of corruption."""
    pending_count = 0
    max_packet_pts = max_frame_pts = -math.inf
    try:
        for packet in video.container.demux(video.stream):
            if packet.size and not packet.is_discard:
                pending_count += 1
                max_packet_pts = math.inf if packet.pts is None else max(max_packet_pts, packet.pts)
            for frame in video.decode_packet(packet):
                if frame.is_corrupt:
                    raise _SuspectedCorruptionError
                pending_count -= 1
                if frame.pts is not None:
                    max_frame_pts = max(max_frame_pts, frame.pts)
                yield frame
    except av.FFmpegError as error:
        raise _SuspectedCorruptionError from error
    # PyAV swallows an error in the last frames. The count alone cannot detect that, because a valid packet may contain
    # half a frame or none, so the output must also end about one frame before the input.
    missing_seconds = (max_packet_pts - max_frame_pts) * float(video.stream.time_base or 1)
    if pending_count > 0 and missing_seconds > 0.75 * video.nominal_frame_seconds:
        raise _SuspectedCorruptionError


def decode_with_recovery(
    path: Path, threads: int, seek_seconds: float | None, corruption: CorruptionReport
) -> Iterator[av.VideoFrame]:
    """Decodes a file, and falls back to one thread at the first sign of corruption.

    Args:
        path: The video file.
        threads: The number of decoder threads. It does not affect the frames.
        seek_seconds: If set, decoding starts at a keyframe near this container timestamp.
        corruption: Receives the corruption that is found.

    Yields:
        Every frame that decodes, in the decoder's output order.
    """
    yielded_count = 0
    for thread_count in (threads, 1):
        with open_video(path, thread_count) as video:
            if seek_seconds is not None:
                video.container.seek(int(seek_seconds / (video.stream.time_base or 1)), stream=video.stream)
            frames = _decode_until_error(video) if thread_count > 1 else _decode_skipping_errors(video, corruption)
            try:
                for frame in itertools.islice(frames, yielded_count, None):
                    yielded_count += 1
                    yield frame
            except _SuspectedCorruptionError:
                continue
            return
