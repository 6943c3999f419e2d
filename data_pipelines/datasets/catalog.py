"""The catalog of a dataset: its videos, with the labels and splits that the directory layout implies."""

import dataclasses
import math
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tcgl_jax.data_pipelines.datasets.exclusion import Patterns
from tcgl_jax.data_pipelines.datasets.file_name_patterns import get_public_id, infer_group
from tcgl_jax.data_pipelines.datasets.layout import infer_layout
from tcgl_jax.data_pipelines.datasets.name_normalization import unify_spellings
from tcgl_jax.data_pipelines.datasets.scanning import scan_videos
from tcgl_jax.errors import UserError

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"
# Maps each accepted spelling of a split to its canonical name.
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validate", "validation"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}

# A file that is at most this much longer than a time range may be that range, already trimmed.
TRIM_TOLERANCE_SECONDS = 2
EMPTY_TIME_RANGE_REASON = "the video has no frames in this span"


class TimeRange(NamedTuple):
    """A time range within a video file.

    Attributes:
        start: The start, in seconds.
        end: The end, in seconds. Infinity means the end of the file.
        may_be_trimmed: Whether the file may already be trimmed to this range. Kinetics' times refer to the original
            YouTube video, and a copy of the dataset may hold either that video or only the clip.
    """

    start: float
    end: float
    may_be_trimmed: bool = False

    def resolve_for_duration(self, duration_seconds: float) -> "TimeRange":
        """Returns the range to read from a file of `duration_seconds`: `WHOLE_FILE` if it is already trimmed."""
        is_trimmed = self.may_be_trimmed and duration_seconds <= self.end - self.start + TRIM_TOLERANCE_SECONDS
        return WHOLE_FILE if is_trimmed else self


WHOLE_FILE = TimeRange(0, math.inf)


@dataclasses.dataclass(frozen=True)
class CatalogEntry:
    """One video of a dataset, before it is decoded.

    Attributes:
        path: The POSIX path, relative to the dataset's root directory.
        label: The class name, or None if the video is unlabeled.
        group: The recording that the video was cut from. Generated splits never divide a group.
        split: `TRAIN`, `VALIDATION` or `TEST`, or None if no split is assigned yet.
        public_id: The video's ID in a public dataset, if its file name has one.
        time_range: The part of the file to use, or None for the whole file.
    """

    path: str
    label: str | None
    group: str
    split: str | None = None
    public_id: str | None = None
    time_range: TimeRange | None = None


@dataclasses.dataclass(frozen=True)
class Catalog:
    """The videos of a dataset.

    Attributes:
        entries: The videos that exist.
        missing: The paths that the annotation files list, but that match no file.
    """

    entries: list[CatalogEntry]
    missing: list[str] = dataclasses.field(default_factory=list)


def scan_directory(root: Path, exclude: Patterns = ()) -> list[CatalogEntry]:
    """Finds the videos in a directory, and infers their labels and splits from their paths.

    Each path is parsed as `[train|val|test/][class/]...file`, after removing the directories that all videos share.

    Args:
        root: The directory to scan recursively.
        exclude: Glob patterns of paths to skip.

    Returns:
        One entry per video.

    Raises:
        UserError: If `root` is not a readable directory, or has no videos.
    """
    videos = scan_videos(root, exclude).videos
    locations = infer_layout([parts[:-1] for parts in videos], SPLIT_NAMES)
    # The training directory's spelling of a class takes precedence.
    training_first = sorted(locations, key=lambda location: location.split != TRAIN)
    spellings = unify_spellings(location.class_directory for location in training_first if location.class_directory)
    entries = []
    for parts, (split, class_directory) in zip(videos, locations, strict=True):
        label = spellings[class_directory] if class_directory else None
        path = "/".join(parts) or "."  # `root` may itself be a directory of frames.
        entries.append(CatalogEntry(path, label, infer_group(path, label) or path, split, get_public_id(path)))
    return entries


def scan_class_directories(root: Path) -> list[CatalogEntry]:
    """Finds the videos in a directory that has one subdirectory per class. A single class is allowed.

    Args:
        root: The directory to scan recursively.

    Returns:
        One labeled entry per video.

    Raises:
        UserError: If `root` has no videos, or has one outside the class subdirectories.
    """
    entries = scan_directory(root)
    if not any(entry.label for entry in entries):
        # `scan_directory` removes the directory of a single class, because all videos share it.
        entries = [dataclasses.replace(entry, label=PurePosixPath(entry.path).parent.name or None) for entry in entries]
    if unlabeled_paths := [entry.path for entry in entries if not entry.label]:
        raise UserError(f"{root} must have a subdirectory for each class, but {unlabeled_paths[0]} is in none.")
    return entries
