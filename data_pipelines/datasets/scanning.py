"""Recursive search for the videos in a directory, with warnings about the files that it ignores."""

import collections
import contextlib
import dataclasses
import logging
import os
from pathlib import Path

from tcgl_jax.data_pipelines.datasets.exclusion import Patterns, is_system_name, matches_pattern, parse_patterns
from tcgl_jax.data_pipelines.video.extensions import is_video_name
from tcgl_jax.data_pipelines.video.frame_directories import is_animated_webp, is_photo_collection, select_frame_names
from tcgl_jax.errors import UserError

_log = logging.getLogger(__name__)

# Metadata and subtitle files, which are ignored without a warning.
_SIDECAR_SUFFIXES = tuple(".csv .db .ini .json .list .md .nfo .srt .tsv .txt .vtt .xml .xmp".split())
_MAX_REPORTED_SUFFIXES = 8

# The components of a path, relative to the scanned directory.
PathParts = tuple[str, ...]


@dataclasses.dataclass
class ScanResult:
    """The result of scanning a directory.

    Attributes:
        videos: The video files and frame directories.
        unreadable: Maps each path that could not be accessed to the cause.
        ignored_files: The files that are neither videos nor known metadata files.
        matched_patterns: The exclude patterns that matched at least one path.
    """

    videos: list[PathParts] = dataclasses.field(default_factory=list)
    unreadable: dict[PathParts, str] = dataclasses.field(default_factory=dict)
    ignored_files: list[PathParts] = dataclasses.field(default_factory=list)
    matched_patterns: set[str] = dataclasses.field(default_factory=set)


def _is_video(entry: os.DirEntry[str]) -> bool:
    with contextlib.suppress(OSError):
        if entry.name.lower().endswith(".webp") and entry.is_file():
            return is_animated_webp(Path(entry))
    return is_video_name(entry.name)


def _scan_recursively(
    directory: Path, parts: PathParts, ancestors: frozenset[Path], patterns: list[str], result: ScanResult
) -> None:
    """Adds the contents of `directory`, whose relative path is `parts`, to `result`."""
    resolved_directory = directory.resolve()
    if resolved_directory in ancestors:  # A symlink cycle.
        return
    initial_video_count = len(result.videos)
    other_names = []
    has_excluded_video = False
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if is_system_name(entry.name):
            continue
        entry_parts = (*parts, entry.name)
        if matched_patterns := [pattern for pattern in patterns if matches_pattern(entry_parts, pattern)]:
            result.matched_patterns.update(matched_patterns)
            has_excluded_video |= is_video_name(entry.name)
            continue
        try:
            if entry.is_dir():
                _scan_recursively(Path(entry), entry_parts, ancestors | {resolved_directory}, patterns, result)
            elif _is_video(entry):
                result.videos.append(entry_parts)
            elif entry.is_symlink() and not entry.is_file():
                result.unreadable[entry_parts] = "it is a broken symbolic link"
            elif not entry.name.lower().endswith(_SIDECAR_SUFFIXES):
                other_names.append(entry.name)
        except OSError as error:
            result.unreadable[entry_parts] = error.strerror or str(error)

    # A directory that contains no video may itself be a video, stored as one image per frame.
    contains_video = has_excluded_video or len(result.videos) > initial_video_count
    frame_names = [] if contains_video else select_frame_names(other_names)
    if frame_names and not is_photo_collection([directory / name for name in frame_names]):
        result.videos.append(parts)
        # Other image sequences of the same format belong to this video, such as its optical flow.
        frame_suffix = Path(frame_names[0]).suffix
        other_names = [name for name in set(other_names) - set(frame_names) if not name.endswith(frame_suffix)]
    result.ignored_files += [(*parts, name) for name in sorted(other_names)]


def _describe_ignored_files(ignored_files: list[PathParts]) -> str:
    paths_by_suffix = collections.defaultdict(list)
    for parts in ignored_files:
        paths_by_suffix[Path(parts[-1]).suffix.lower()].append("/".join(parts))
    descriptions = []
    # The rarest extensions come first, so that many photos do not hide one misnamed video.
    for first_path, *other_paths in sorted(paths_by_suffix.values(), key=len)[:_MAX_REPORTED_SUFFIXES]:
        descriptions.append(f"{first_path!r} and {len(other_paths):,} similar" if other_paths else repr(first_path))
    if len(paths_by_suffix) > _MAX_REPORTED_SUFFIXES:
        descriptions.append(f"and {len(paths_by_suffix) - _MAX_REPORTED_SUFFIXES} more extensions")
    return (
        f"Ignored files without a video extension: {'; '.join(descriptions)}. "
        "If one is a video, pass its path explicitly or rename it."
    )


def scan_videos(root: Path, exclude: Patterns = ()) -> ScanResult:
    """Finds the videos under a directory, following symlinks.

    Unreadable subdirectories, files that are not videos and unused patterns each cause a warning, not an error.

    Args:
        root: The directory to scan.
        exclude: Glob patterns of paths to skip.

    Returns:
        The videos and the skipped paths, relative to `root`.

    Raises:
        UserError: If `root` is not a readable directory, or has no videos.
    """
    patterns = parse_patterns(exclude)
    if not root.is_dir():
        raise UserError(f"{root} is not a directory of videos{'' if root.exists() else ': it does not exist'}.")
    result = ScanResult()
    try:
        _scan_recursively(root, (), frozenset(), patterns, result)
    except OSError as error:
        raise UserError(f"Cannot read the directory {root}: {error.strerror}.") from error
    for parts, reason in result.unreadable.items():
        _log.warning("Cannot scan %r: %s.", str(root.joinpath(*parts)), reason)
    for pattern in patterns:
        if pattern not in result.matched_patterns:
            _log.warning("The exclude pattern %r matches nothing in %r.", pattern, str(root))
    ignored_message = _describe_ignored_files(result.ignored_files) if result.ignored_files else ""
    if not result.videos:
        exclusions = f" after excluding {sorted(result.matched_patterns)}" if result.matched_patterns else ""
        message = f"There are no video files in {root} or its subdirectories{exclusions}. {ignored_message}"
        raise UserError(message.strip())
    if ignored_message:
        _log.warning("%s", ignored_message)
    return result
