"""In-memory videos, and the conversion of user arguments to video sources."""

import dataclasses
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from tcgl_jax.data_pipelines.video.extensions import IMAGE_SUFFIXES
from tcgl_jax.data_pipelines.video.frame_directories import is_animated_webp
from tcgl_jax.errors import UserError
from tcgl_jax.utils.paths import expand_user_path


@dataclasses.dataclass(frozen=True, eq=False)
class Frames:
    """A video in memory, which can be passed wherever a video path is accepted.

    Attributes:
        pixels: uint8 RGB `[T, H, W, 3]`, of any size and length.
        frame_rate: Frames per second.
        name: The name that results and error messages use in place of a path.

    Raises:
        UserError: If `pixels` has the wrong type or shape, or `frame_rate` is not positive and finite.
    """

    pixels: np.ndarray = dataclasses.field(repr=False)
    frame_rate: float = 25.0
    name: str = "<frames>"

    def __post_init__(self) -> None:
        try:
            pixels = np.asarray(self.pixels)
        except ValueError:
            raise UserError("All frames of a video must have the same shape.") from None
        if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[-1] != 3 or not pixels.size:
            raise UserError(
                f"Frames must be a non-empty uint8 [T, H, W, 3] array, got {pixels.dtype} {list(pixels.shape)}."
            )
        if not 0 < self.frame_rate < math.inf:
            raise UserError(f"frame_rate must be positive and finite, got {self.frame_rate}.")
        object.__setattr__(self, "pixels", pixels)

    def __str__(self) -> str:
        return self.name


# What the decoder reads.
VideoSource = Path | Frames
# What public functions accept for one video, and for one or more.
VideoLike = str | Path | Frames | np.ndarray
Videos = VideoLike | Iterable[VideoLike]


def _is_pixel_data(value: Any) -> bool:
    """Returns whether `value` is meant as the pixels of one video: a list of images, or an array."""
    if isinstance(value, list | tuple):
        return bool(value) and np.ndim(value[0]) == 3
    is_array = hasattr(value, "__array__") and not isinstance(value, str)
    # An array of rank 1 contains paths, and one of rank 5 contains several videos.
    return is_array and np.ndim(value) not in (1, 5)


def to_video_source(video: Any, name: str = Frames.name) -> VideoSource:
    """Converts a user's argument for one video.

    Args:
        video: A path, `Frames`, or uint8 RGB pixels `[T, H, W, 3]`.
        name: The name to give bare pixels.

    Returns:
        A path or `Frames`.

    Raises:
        UserError: If `video` is neither a valid path nor valid pixels.
    """
    if isinstance(video, Frames):
        return video
    return Frames(video, name=name) if _is_pixel_data(video) else expand_user_path(video)


def to_video_sources(videos: Any) -> list[VideoSource]:
    """Applies `to_video_source` to one video or to an iterable of videos, and returns a list."""
    if isinstance(videos, str | bytes) or not isinstance(videos, Iterable) or _is_pixel_data(videos):
        return [to_video_source(videos)]
    return [to_video_source(video, f"<frames {index}>") for index, video in enumerate(videos)]


def is_still_image(source: VideoSource) -> bool:
    """Returns whether `source` is a single in-memory frame or an image file that is not animated."""
    if isinstance(source, Frames):
        return len(source.pixels) == 1
    return source.suffix.lower() in IMAGE_SUFFIXES and source.is_file() and not is_animated_webp(source)
