"""Writes frames as a widely playable H.264 video."""

import filecmp
import io
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from tcgl_jax.data_pipelines.video.in_memory import Frames
from tcgl_jax.errors import UserError
from tcgl_jax.utils.files import (
    contains_tag,
    create_overwrite_error,
    is_replaceable,
    require_writable_file,
    write_atomically,
)
from tcgl_jax.utils.paths import parse_local_path

# Distinct from `files.CREATOR_TAG`: the frames are the user's, so only another `write_video` call may replace the file.
WRITE_VIDEO_TAG = "Written by tcgl_jax.write_video"


def _encode_video(output: str | io.BytesIO, video: Frames, crf: int, comment: str) -> None:
    height, width = (length // 2 * 2 for length in video.pixels.shape[1:3])
    with av.open(output, "w", "mp4" if isinstance(output, io.BytesIO) else None) as container:
        container.metadata.update({"comment": comment} if comment else {})
        options = {"crf": str(crf), "preset": "veryfast", "threads": "1"}
        stream = container.add_stream("libx264", Fraction(video.frame_rate).limit_denominator(1001), options)
        assert isinstance(stream, av.VideoStream)
        stream.cctx.height, stream.cctx.width = height, width
        for pixels in video.pixels[:, :height, :width]:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")))
        container.mux(stream.encode())


def write_video(
    path: str | Path | io.BytesIO, frames: np.ndarray, frame_rate: float, crf: int = 18, comment: str = WRITE_VIDEO_TAG
) -> None:
    """Writes `frames` as H.264, atomically.

    Args:
        path: The output file, whose suffix selects the container, or a buffer for an MP4.
        frames: uint8 RGB `[T, H, W, 3]`. An odd last row or column is dropped, as 4:2:0 requires.
        frame_rate: Frames per second.
        crf: x264's constant rate factor. Lower values give higher quality.
        comment: The container's comment. The default marks the file as one that a later call may replace.

    Raises:
        UserError: If an argument is invalid, or if `path` is a file with other content that tcgl_jax did not write.
    """
    if isinstance(path, io.BytesIO):
        return _encode_video(path, Frames(frames, frame_rate), crf, comment)
    path = parse_local_path(path)
    require_writable_file(path)
    video = Frames(frames, frame_rate)
    with write_atomically(path) as temporary_path:
        try:
            _encode_video(f"file:{temporary_path}", video, crf, comment)
        except (ValueError, OverflowError, av.FFmpegError) as error:
            shape = list(video.pixels.shape)
            raise UserError(f"Cannot write frames {shape} at frame_rate={frame_rate} to {path}: {error}") from error
        is_protected = path.exists() and not (is_replaceable(path) or contains_tag(path, WRITE_VIDEO_TAG))
        if is_protected and not filecmp.cmp(temporary_path, path, shallow=False):
            raise create_overwrite_error(path)
