"""Recognizes videos that are stored as images: directories of numbered frames, and animated WebP files."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from tcgl_jax.data_pipelines.video.extensions import is_video_name

_FRAME_NAME_PATTERN = re.compile(r"(?P<prefix>(?!\.).*?)(?P<number>\d+)\.(jpe?g|png|bmp|webp)", re.IGNORECASE)
# Case-sensitive: cameras write IMG_0001, while frame extraction tools write img_00001.
_CAMERA_NAME_PATTERN = re.compile(
    r"(IMG|MVIMG|PXL|_MG|_?DSC[A-Z]?|DJI|GOPR|PICT|CIMG|IMGP|SAM)[_-]?\d|P\d{7}\.|Screenshot"
)
# Numbering is regular if at least this fraction of its steps are within the relative tolerance of the median step.
_MIN_REGULAR_STEP_FRACTION = 0.6
_STEP_TOLERANCE = 0.25
_IMAGE_ERRORS = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)
_WEBP_HEADER_BYTES = 21
_WEBP_ANIMATION_FLAG = 2


def select_frame_names(names: Iterable[str]) -> list[str]:
    """Selects the frame images among the file names of one directory.

    Args:
        names: The directory's entries. If there are several numbered series, such as frames and their optical flow,
            the longest is selected. Ties go to the last prefix in sorted order.

    Returns:
        The names in numeric order (`2.jpg` before `10.jpg`). It is empty if there are fewer than two frames, or if the
        directory contains a video file, in which case the images are taken to be thumbnails.
    """
    series_by_prefix: dict[str, dict[int, str]] = {}
    for name in sorted(names):
        if is_video_name(name) and not name.startswith("."):
            return []
        if match := _FRAME_NAME_PATTERN.fullmatch(name):
            series = series_by_prefix.setdefault(match["prefix"].casefold(), {})
            series[int(match["number"])] = name
    longest_series = max(reversed(series_by_prefix.values()), key=len, default={})
    if len(longest_series) < 2:
        return []
    return [longest_series[number] for number in sorted(longest_series)]


def list_frame_files(directory: Path) -> list[Path]:
    """Returns the paths of the frames in `directory`, as `select_frame_names` selects and orders them."""
    return [directory / name for name in select_frame_names(os.listdir(directory))]


def _has_irregular_steps(numbers: list[int]) -> bool:
    steps = np.diff(np.array(numbers, float))
    is_regular_step = np.abs(steps / np.median(steps) - 1) < _STEP_TOLERANCE
    return bool(np.mean(is_regular_step) < _MIN_REGULAR_STEP_FRACTION)


def is_photo_collection(frame_files: list[Path]) -> bool:
    """Returns whether numbered images are photos and not the frames of a video.

    The signs of photos are a camera's file names, irregular numbering, camera EXIF tags and differing sizes.

    Args:
        frame_files: A non-empty result of `list_frame_files`.
    """
    numbers = [int(match["number"]) for path in frame_files if (match := _FRAME_NAME_PATTERN.fullmatch(path.name))]
    if _CAMERA_NAME_PATTERN.match(frame_files[0].name) or (numbers[0] > 1 and _has_irregular_steps(numbers)):
        return True
    sizes = set()
    for path in (frame_files[0], frame_files[len(frame_files) // 2], frame_files[-1]):
        # A corrupt frame is reported later, when it is decoded.
        with contextlib.suppress(*_IMAGE_ERRORS), Image.open(path, formats=["JPEG", "PNG", "BMP", "WEBP"]) as image:
            sizes.add(image.size)
            if "exif" in image.info and image.getexif().keys() & {ExifTags.Base.Make, ExifTags.Base.Model}:
                return True
    return len(sizes) > 1


def is_animated_webp(path: Path) -> bool:
    """Returns whether the file at `path` has an extended WebP header with the animation flag set."""
    with path.open("rb") as file:
        header = file.read(_WEBP_HEADER_BYTES)
    is_extended_webp = len(header) == _WEBP_HEADER_BYTES and header[8:16] == b"WEBPVP8X"
    return is_extended_webp and bool(header[-1] & _WEBP_ANIMATION_FLAG)
