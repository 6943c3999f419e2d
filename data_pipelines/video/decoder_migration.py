"""Detects the files that an earlier decoder version decoded incorrectly, so that data cached for all others is kept.

Version 1 mishandled stream selection, timestamps, mirroring, HDR and interlacing. Versions 1 and 2 discarded alpha, and
took the size and orientation from the first decoded frame, which after a seek or in sparse decoding is not frame 0.
"""

import contextlib
import enum
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import av
import numpy as np

from tcgl_jax.data_pipelines.video import watchdog
from tcgl_jax.data_pipelines.video.color_conversion import is_hdr
from tcgl_jax.data_pipelines.video.containers import VideoFile, list_video_streams, open_video
from tcgl_jax.data_pipelines.video.conversion import Orientation
from tcgl_jax.data_pipelines.video.error_recovery import CorruptionReport
from tcgl_jax.data_pipelines.video.frame_directories import is_animated_webp, is_photo_collection, list_frame_files
from tcgl_jax.data_pipelines.video.time_index import MAX_DRIFT_SECONDS
from tcgl_jax.data_pipelines.video.timestamps import MIN_PAUSE_SECONDS, read_timed_frames
from tcgl_jax.data_pipelines.video.transparency import extract_alpha, supports_alpha
from tcgl_jax.data_pipelines.video.worker_pool import imap_ordered
from tcgl_jax.errors import UnreadableVideoError
from tcgl_jax.utils.progress import create_progress_bar

# Stored with all data derived from decoded frames. Increment it when any file decodes to different pixels or times.
DECODER_VERSION = 3
_PROBE_FRAME_COUNT = 3


class DecoderFault(enum.Flag):
    """The conditions under which an earlier decoder version gave wrong frames for a file.

    Attributes:
        NONE: Its frames were always correct.
        ALWAYS: Its frames were always wrong.
        WHEN_RESAMPLED: When resampling to a fixed frame rate, because the video pauses or has a variable rate.
        AFTER_SEEK: When decoding started with a seek.
        WITHOUT_FIRST_FRAME: When frame 0 was skipped, because later frames differ from it in size or orientation.
    """

    NONE = 0
    ALWAYS = enum.auto()
    WHEN_RESAMPLED = enum.auto()
    AFTER_SEEK = enum.auto()
    WITHOUT_FIRST_FRAME = enum.auto()


def _has_version_1_display_fault(video: VideoFile) -> bool:
    """Returns whether version 1 used the wrong stream, start time, orientation, tone mapping or deinterlacing."""
    if video.stream.index != list_video_streams(video.container)[0].index:
        return True
    frames = list(itertools.islice(video.container.decode(video.stream), _PROBE_FRAME_COUNT))
    if not frames or (frames[0].time or 0) - video.origin_seconds > MAX_DRIFT_SECONDS:
        return True
    # Version 1 applied the rotation angle but no mirroring. A 2x2 test pattern shows whether that differs.
    pattern = np.arange(4).reshape(2, 2)
    version_1_pattern = np.rot90(pattern, round(frames[0].rotation / 90) % 4)
    if not np.array_equal(version_1_pattern, Orientation.from_frame(frames[0]).apply(pattern)):
        return True
    return any(is_hdr(frame) or frame.interlaced_frame for frame in frames)


def _find_version_1_timestamp_faults(video: VideoFile) -> DecoderFault:
    """Scans every packet's timestamp, without decoding."""
    timestamps = []
    keyframe_timestamp = -np.inf
    max_packet_duration = 0
    faults = DecoderFault.NONE
    for packet in video.container.demux(video.stream):
        watchdog.reset_timer()
        timestamp = packet.dts if packet.pts is None else packet.pts
        if timestamp is None:
            continue
        timestamps.append(timestamp)
        max_packet_duration = max(max_packet_duration, packet.duration or 0)
        if packet.is_keyframe:
            keyframe_timestamp = timestamp
        if timestamp < keyframe_timestamp:  # An open GOP: this frame depends on the previous keyframe.
            faults |= DecoderFault.AFTER_SEEK

    time_base = float(video.stream.time_base or 0)
    times = np.sort(timestamps or [0]) * time_base
    drift_seconds = np.abs(times - np.linspace(times[0], times[-1], len(times))).max()
    max_frame_seconds = max(max_packet_duration * time_base, np.diff(times).max(initial=0))
    if drift_seconds > MAX_DRIFT_SECONDS or max_frame_seconds > MIN_PAUSE_SECONDS:
        return DecoderFault.WHEN_RESAMPLED | DecoderFault.AFTER_SEEK
    return faults


def _find_version_1_faults(path: Path, check_timestamps: bool) -> DecoderFault:
    if path.is_dir():
        frame_files = list_frame_files(path)
        return DecoderFault.ALWAYS if not frame_files or is_photo_collection(frame_files) else DecoderFault.NONE
    with open_video(path) as video:
        if _has_version_1_display_fault(video):
            return DecoderFault.ALWAYS
    if not check_timestamps:
        return DecoderFault.NONE
    with open_video(path) as video:
        return _find_version_1_timestamp_faults(video)


def _has_transparency(path: Path) -> bool:
    """Stops at the first frame whose pixel format has no alpha, so an opaque format is not decoded to the end."""
    for timed_frame in read_timed_frames(path, threads=1, start=0, corruption=CorruptionReport()):
        watchdog.reset_timer()
        if not supports_alpha(timed_frame.frame.format):
            return False
        if extract_alpha(timed_frame.frame) is not None:
            return True
    return False


def _decode_probe_frames(video: VideoFile) -> list[av.VideoFrame]:
    """Returns the first frames and the last keyframe, omitting any that fail to decode."""
    frames: list[av.VideoFrame] = []
    with contextlib.suppress(av.InvalidDataError):
        frames += itertools.islice(video.container.decode(video.stream), _PROBE_FRAME_COUNT)
    if video.container.duration:
        with contextlib.suppress(av.FFmpegError):  # Not every container can seek.
            video.container.seek((video.container.start_time or 0) + video.container.duration)
            frames += itertools.islice(video.container.decode(video.stream), 1)
    return frames


def _find_version_2_faults(path: Path) -> DecoderFault:
    may_have_alpha = True
    faults = DecoderFault.NONE
    if not (path.is_dir() or is_animated_webp(path)):
        with open_video(path) as video:
            frames = _decode_probe_frames(video)
            may_have_alpha = bool(video.alpha_decoder) or any(supports_alpha(frame.format) for frame in frames)
            geometries = {(frame.width, frame.height, Orientation.from_frame(frame)) for frame in frames}
            if len(geometries) > 1:
                faults = DecoderFault.WITHOUT_FIRST_FRAME
    return DecoderFault.ALWAYS if may_have_alpha and _has_transparency(path) else faults


def _probe_file(path: Path, check_timestamps: bool, decoder_version: int, threads: int) -> Iterator[DecoderFault]:
    """Yields the faults of one file. It runs as a worker job."""
    try:
        faults = _find_version_1_faults(path, check_timestamps) if decoder_version == 1 else DecoderFault.NONE
        if DecoderFault.ALWAYS not in faults:
            faults |= _find_version_2_faults(path)
        yield faults
    except (av.FFmpegError, OSError) as error:
        raise UnreadableVideoError(path, str(error)) from error


def find_decoder_faults(
    paths: Sequence[Path], check_timestamps: bool = True, decoder_versions: Sequence[int] | None = None
) -> Iterator[DecoderFault]:
    """Probes files, in worker processes, for the faults of earlier decoder versions.

    Args:
        paths: The files to probe.
        check_timestamps: Whether to scan all of a file's timestamps for the faults of version 1.
        decoder_versions: For each file, the version that produced the stored data. The default is 1.

    Yields:
        Each file's faults, in order. A file that cannot be probed gives `DecoderFault.ALWAYS`, so it is decoded again.
    """
    if not paths:
        return
    decoder_versions = decoder_versions or [1] * len(paths)
    jobs = [(path, check_timestamps, version) for path, version in zip(paths, decoder_versions, strict=True)]
    for result in create_progress_bar("Upgrading", "video", imap_ordered(_probe_file, jobs), len(paths)):
        try:
            yield from list(result)
        except UnreadableVideoError:
            yield DecoderFault.ALWAYS
