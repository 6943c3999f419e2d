"""Parsing of the file name conventions of UCF101, HMDB51 and Kinetics."""

import posixpath
import re
from typing import NamedTuple

# In each pattern, `source` is the recording that the clip was cut from.
_UCF101_PATTERN = re.compile(r"(?P<source>v_[a-z]+_g\d+)_c\d+", re.IGNORECASE)
_HMDB51_PATTERN = re.compile(r"(?P<source>.+)_[fuhl]_(cm|nm)_np\d+_[a-z]{2}_[a-z]{3}_\d+")
_KINETICS_PATTERN = re.compile(r"(?P<source>[\w-]{11})_(?P<start>\d{6})_(?P<end>\d{6})")
_MAX_KINETICS_CLIP_SECONDS = 10


class KineticsClip(NamedTuple):
    """The fields of a Kinetics file name.

    Attributes:
        youtube_id: The ID of the source video.
        start: The clip's start in that video, in seconds.
        end: The clip's end, in seconds.
    """

    youtube_id: str
    start: int
    end: int


def parse_kinetics_name(stem: str) -> KineticsClip | None:
    """Parses a file name without its extension as `ID_START_END`. Returns None if it is not a Kinetics clip."""
    match = _KINETICS_PATTERN.fullmatch(stem)
    if not match:
        return None
    clip = KineticsClip(match["source"], int(match["start"]), int(match["end"]))
    # A camera's CAMERA_DATE_TIME names match the pattern too, so the duration must also be plausible.
    return clip if 0 < clip.end - clip.start <= _MAX_KINETICS_CLIP_SECONDS else None


def _match_file_name(path: str) -> re.Match[str] | None:
    _, _, file_name = path.rpartition("/")
    stem, _ = posixpath.splitext(file_name)
    if parse_kinetics_name(stem):
        return _KINETICS_PATTERN.fullmatch(stem)
    return _UCF101_PATTERN.fullmatch(stem) or _HMDB51_PATTERN.fullmatch(stem)


def infer_group(path: str, label: str | None) -> str | None:
    """Infers the recording that a clip was cut from.

    Args:
        path: The clip's POSIX path.
        label: The clip's class. HMDB51 appends it to the title of a film, whose clips may be in several classes.

    Returns:
        The recording's name, or None if the file name follows no known convention.
    """
    match = _match_file_name(path)
    return match["source"].casefold().removesuffix(f"_{label}".casefold()) if match else None


def get_public_id(path: str) -> str | None:
    """Returns an ID that identifies the video at `path` in any copy of its public dataset, or None if it has none."""
    match = _match_file_name(path)
    return match.group().casefold() if match else None
