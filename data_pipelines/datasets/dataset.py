"""A dataset after decoding: the readable videos of each split, and the videos that were skipped."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from tcgl_jax.data_pipelines.datasets.catalog import TEST, TRAIN, VALIDATION, Catalog, CatalogEntry
from tcgl_jax.errors import UserError
from tcgl_jax.utils.files import compute_fingerprint

_log = logging.getLogger(__name__)

_MAX_REPORTED_VIDEOS = 5


@dataclasses.dataclass(frozen=True)
class Video:
    """A range of consecutive frames in a readable video file.

    Attributes:
        path: The POSIX path, relative to the dataset's root directory.
        first_frame: The index of the range's first frame in the file.
        frame_count: The number of frames in the range.
        height: The frame height, in pixels.
        width: The frame width, in pixels.
        label: The class name, or None if the video is unlabeled.
        identifiers: The file's content digest and its public ID, if any. Copies of a video share at least one.
        frame_rate: The frames per second.
        group: The recording that the video was cut from.
    """

    path: str
    first_frame: int
    frame_count: int
    height: int
    width: int
    label: str | None
    identifiers: tuple[str, ...]
    frame_rate: float
    group: str = ""


def filter_labeled(videos: Iterable[Video]) -> list[Video]:
    """Returns the `videos` that have a label."""
    return [video for video in videos if video.label]


def _get_fingerprint_fields(video: Video) -> list[object]:
    """Returns the values to hash. Checkpoints store the hash, so changing this list prevents runs from resuming."""
    return [
        video.path,
        video.first_frame,
        video.frame_count,
        video.height,
        video.width,
        video.label,
        video.identifiers,
        video.frame_rate,
    ]


@dataclasses.dataclass(frozen=True)
class Dataset:
    """The readable videos of each split, and the videos that were skipped.

    Attributes:
        root: The directory that the paths are relative to.
        train: The training videos.
        validation: The validation videos.
        test: The test videos.
        unreadable: Maps each unreadable video to the cause.
        missing: The paths that the annotation files list, but that match no file.
    """

    root: Path
    train: list[Video]
    validation: list[Video]
    test: list[Video]
    unreadable: dict[str, str]
    missing: list[str]

    def compute_fingerprint(self) -> str:
        """Returns a hash of the videos' contents, labels and splits. It does not depend on `root`."""
        splits = (self.train, self.validation, self.test)
        return compute_fingerprint([list(map(_get_fingerprint_fields, videos)) for videos in splits])


def get_video_identifiers(digest: str, entry: CatalogEntry) -> tuple[str, ...]:
    """Returns the value of `Video.identifiers` for `entry`, whose file has the content `digest`."""
    return tuple(filter(None, (digest, entry.public_id)))


def _format_reasons(unreadable: dict[str, str]) -> str:
    return "".join(f"\n  {name}: {reason}" for name, reason in list(unreadable.items())[:_MAX_REPORTED_VIDEOS])


def build_dataset(
    root: Path,
    catalog: Catalog,
    read_video: Callable[[CatalogEntry], Video | str],
    previously_unreadable: Mapping[str, str] | None = None,
) -> Dataset:
    """Reads each entry of a catalog, groups the videos by split, and logs a summary.

    Args:
        root: The directory that the catalog's paths are relative to.
        catalog: The videos, each assigned to a split.
        read_video: Returns an entry's `Video`, or the reason why it is unreadable.
        previously_unreadable: An earlier `Dataset.unreadable`. Its videos are skipped again, so that a resumed run
            keeps its data.

    Returns:
        The dataset.

    Raises:
        UserError: If more than half of the videos, or all training videos, are unreadable.
    """
    previously_unreadable = previously_unreadable or {}
    splits: dict[str | None, list[Video]] = {TRAIN: [], VALIDATION: [], TEST: []}
    unreadable = {}
    failure_count = 0
    for entry in catalog.entries:
        name = f"{entry.path} from {entry.time_range.start:g} s" if entry.time_range else entry.path
        video_or_reason = previously_unreadable.get(name) or read_video(entry)
        if isinstance(video_or_reason, Video):
            splits[entry.split].append(video_or_reason)
        else:
            failure_count += 1
            unreadable[name] = video_or_reason
    reasons = _format_reasons(unreadable)
    if 2 * failure_count > len(catalog.entries) or not splits[TRAIN]:
        raise UserError(f"{failure_count} of the {len(catalog.entries)} videos cannot be read:{reasons}")

    _log.info("Videos: %s.", ", ".join(f"{len(videos)} {split}" for split, videos in splits.items()))
    if unreadable:
        _log.warning("Skipped %d unreadable videos; skipped.json lists them all.%s", len(unreadable), reasons)
    if catalog.missing:
        _log.warning("%d listed videos are not in data.path; skipped.json lists them.", len(catalog.missing))
    return Dataset(root, splits[TRAIN], splits[VALIDATION], splits[TEST], unreadable, catalog.missing)
