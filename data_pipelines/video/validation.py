"""Decodes videos to the end, to report which are usable."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from tcgl_jax.data_pipelines.video.decoding import read_frames
from tcgl_jax.data_pipelines.video.error_recovery import CorruptionReport
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.data_pipelines.video.in_memory import VideoSource
from tcgl_jax.data_pipelines.video.worker_pool import imap_ordered
from tcgl_jax.errors import UnreadableVideoError
from tcgl_jax.utils.progress import create_progress_bar


@dataclasses.dataclass(frozen=True)
class Checked:
    """The result of fully decoding one video.

    Attributes:
        path: The video's path, or the name of in-memory frames.
        frames: The number of frames that decode, which may differ from the header's count.
        height: The stored height in pixels, after rotation.
        width: The stored width in pixels, after rotation.
        seconds: The end time of the last frame.
        error: Why the video is unreadable, or None if it is usable. If set, the size and `seconds` are None.
        damage: The corruption in a video that is still usable, or None if there is none.
    """

    path: str
    frames: int = 0
    height: int | None = None
    width: int | None = None
    seconds: float | None = None
    error: str | None = None
    damage: str | None = None


def _check_video(source: VideoSource, name: str, threads: int) -> Iterator[Checked]:
    """Yields the result for one video. It runs as a worker job."""
    corruption = CorruptionReport()
    frames = read_frames(source, FrameFormat(), threads, corruption=corruption)
    first_frame = next(frames)
    height, width, _ = first_frame.to_rgb().shape
    frame_count = 1
    end_seconds = first_frame.end_seconds
    for frame in frames:
        frame_count += 1
        end_seconds = frame.end_seconds
    yield Checked(name, frame_count, height, width, round(end_seconds, 3), damage=str(corruption) or None)


def check_videos(sources: Sequence[VideoSource]) -> list[Checked]:
    """Decodes all `sources` in worker processes, and returns one result for each, in order."""
    rows: list[Checked] = []
    jobs = [(source, str(source)) for source in sources]
    with contextlib.closing(imap_ordered(_check_video, jobs)) as results:
        for result, source in zip(results, create_progress_bar("Checking", "video", sources), strict=True):
            try:
                rows.extend(result)
            except UnreadableVideoError as error:
                rows.append(Checked(str(source), error=error.reason))
    return rows
