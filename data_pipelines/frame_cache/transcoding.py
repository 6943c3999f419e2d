"""Transcodes videos to JPEG frames in worker processes. Workers import this module, so it must not use TensorFlow."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tcgl_jax.data_pipelines.frame_cache.reader import PreparedVideo
from tcgl_jax.data_pipelines.video.decoding import read_frames
from tcgl_jax.data_pipelines.video.error_recovery import CorruptionReport
from tcgl_jax.data_pipelines.video.file_identity import compute_partial_digest
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.data_pipelines.video.jpeg import encode_jpeg
from tcgl_jax.data_pipelines.video.time_index import compute_time_anchors
from tcgl_jax.data_pipelines.video.worker_pool import imap_ordered
from tcgl_jax.errors import UnreadableVideoError


def _transcode_video(
    source: Path, relative_path: str, frame_format: FrameFormat, spool_path: Path, threads: int
) -> Iterator[tuple[PreparedVideo, list[int]]]:
    """Yields one video's manifest row and the length of each JPEG. It runs as a worker job.

    The JPEGs are concatenated in the file `spool_path`, so that memory use does not grow with the video's length.
    """
    jpeg_lengths = []
    start_times = []
    total_seconds = 0.0
    corruption = CorruptionReport()
    with spool_path.open("wb") as file:
        for frame in read_frames(source, frame_format, threads, corruption=corruption):
            jpeg = encode_jpeg(frame.to_rgb())
            file.write(jpeg)
            jpeg_lengths.append(len(jpeg))
            start_times.append(frame.start_seconds)
            total_seconds += frame.duration_seconds
    last_frame = frame

    try:
        digest = compute_partial_digest(source)
    except OSError as error:
        raise UnreadableVideoError(source, error.strerror or str(error)) from error
    frame_rate = frame_format.frame_rate or len(jpeg_lengths) / total_seconds
    is_resampled = bool(frame_format.frame_rate)
    height, width, _ = last_frame.to_rgb().shape
    video = PreparedVideo(
        path=relative_path,
        frame_count=len(jpeg_lengths),
        frame_rate=frame_rate,
        height=height,
        width=width,
        digest=digest,
        corruption=str(corruption),
        time_anchors=compute_time_anchors(start_times, frame_rate, is_resampled, last_frame.end_seconds),
    )
    yield video, jpeg_lengths


def transcode_videos(
    root: Path, paths: Sequence[str], frame_format: FrameFormat, scratch_directory: Path
) -> Iterator[tuple[PreparedVideo, Iterator[bytes]]]:
    """Transcodes videos in parallel.

    Args:
        root: The directory that contains the videos.
        paths: The videos, relative to `root`.
        frame_format: The frame rate and size of the JPEGs.
        scratch_directory: The parent directory for temporary files.

    Yields:
        Each video's manifest row and JPEGs, in the order of `paths`. The JPEGs must be consumed before the next video
        is requested. An unreadable video has an `error` and no JPEGs.
    """
    with tempfile.TemporaryDirectory(dir=scratch_directory) as directory:
        jobs = [(root / path, path, frame_format, Path(directory, str(index))) for index, path in enumerate(paths)]
        with contextlib.closing(imap_ordered(_transcode_video, jobs)) as results:
            for result, (_, path, _, spool_path) in zip(results, jobs, strict=True):
                try:
                    ((video, jpeg_lengths),) = result
                except UnreadableVideoError as error:
                    yield PreparedVideo(path, error=error.reason), iter(())
                else:
                    with spool_path.open("rb") as file:
                        yield video, map(file.read, jpeg_lengths)
                spool_path.unlink(missing_ok=True)
