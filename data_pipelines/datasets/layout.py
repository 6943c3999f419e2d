"""Inference of each video's split and class from the directories that contain it."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# The directory names from the dataset's root down to a video.
Directories = tuple[str, ...]

_SPLIT_DIRECTORY_PATTERN = re.compile(
    r"(?:(?:video|clip)s?[ _-])?(?P<name>[a-z]+?)(?:[ _-]?(?:set|data|split|videos|clips))?"
)


class VideoLocation(NamedTuple):
    """The position of a video in a dataset's layout.

    Attributes:
        split: The canonical name of the split directory that contains it, if any.
        class_directory: The name of the class directory that contains it, if any.
    """

    split: str | None
    class_directory: str | None


def parse_split_directory(name: str, split_names: Mapping[str, str]) -> str | None:
    """Returns the value in `split_names` for a directory `name` such as `train`, `Val` or `test_videos`, or None."""
    match = _SPLIT_DIRECTORY_PATTERN.fullmatch(name.casefold())
    return split_names.get(match["name"]) if match else None


def _has_shared_top_directory(paths: Sequence[Directories]) -> bool:
    """Returns whether there is exactly one top-level directory, and it is not a class next to unlabeled videos."""
    top_directories = {path[0] for path in paths if path}
    has_top_level_videos = not all(paths)
    return len(top_directories) == 1 and (not has_top_level_videos or any(len(path) > 1 for path in paths))


def _find_split_directories(paths: Sequence[Directories], split_names: Mapping[str, str]) -> dict[str, str]:
    """Maps each top-level split directory to its split. The result is empty if the top level holds classes."""
    subdirectories = collections.defaultdict[str, set[str]](set)
    for path in filter(None, paths):
        subdirectories[path[0]].update(path[1:2])
    splits = {}
    for name in subdirectories:
        if split := parse_split_directory(name, split_names):
            splits[name] = split
    other_names = subdirectories.keys() - splits.keys()
    if not other_names:
        return splits
    if len(set(splits.values())) < 2:  # `train` next to `bus` is a class.
        return {}
    # `train` and `test` may both be classes, as in a sign language vocabulary. They are splits if they outnumber the
    # other directories, or if they share subdirectories that no other directory has.
    shared_classes = set.intersection(*(subdirectories[name] for name in splits))
    other_subdirectories = set.union(*(subdirectories[name] for name in other_names))
    has_exclusive_classes = bool(shared_classes) and shared_classes.isdisjoint(other_subdirectories)
    return splits if len(other_names) < len(splits) or has_exclusive_classes else {}


def infer_layout(paths: Sequence[Directories], split_names: Mapping[str, str]) -> list[VideoLocation]:
    """Parses the directories of each video as `[shared/...][split/][class/]...`.

    Args:
        paths: The directories of each video.
        split_names: Maps each accepted spelling of a split to its canonical name.

    Returns:
        The location of each video. If there are split directories, a video outside them has neither split nor class.
    """
    while _has_shared_top_directory(paths):
        paths = [path[1:] for path in paths]
    splits = _find_split_directories(paths, split_names)
    locations = []
    for path in paths:
        if path and not splits:
            locations.append(VideoLocation(None, path[0]))
        elif path and path[0] in splits:
            locations.append(VideoLocation(splits[path[0]], path[1] if len(path) > 1 else None))
        else:
            locations.append(VideoLocation(None, None))
    return locations
