"""Reading of the official UCF101 and HMDB51 split lists: a file name per line, optionally followed by an integer."""

import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from tcgl_jax.data_pipelines.datasets.annotations.rows import PADDING_CHARACTERS, AnnotationRow, read_text
from tcgl_jax.data_pipelines.datasets.catalog import TEST, TRAIN
from tcgl_jax.data_pipelines.video.extensions import is_video_name
from tcgl_jax.errors import UserError

_UCF101_LIST_PATTERN = re.compile(r"(?P<split>train|test)list(?P<number>\d+)\.txt", re.IGNORECASE)
_HMDB51_LIST_PATTERN = re.compile(r"(?P<label>[^.].*)_test_split(?P<number>\d+)\.txt", re.IGNORECASE)
_HMDB51_SPLITS = {0: None, 1: TRAIN, 2: TEST}
_LINE_PATTERN = re.compile(rf"(?P<name>.*?)([{PADDING_CHARACTERS}]+(?P<number>\d+)([.,]0+)?)?")


def _parse_lines(path: Path) -> Iterator[tuple[str, int | None]]:
    """Yields the file name and the optional integer of each video in the list `path`."""
    has_videos = False
    for line_number, line in enumerate(read_text(path).splitlines(), start=1):
        match = _LINE_PATTERN.fullmatch(line.strip(PADDING_CHARACTERS))
        if not match or not match["name"] or line.startswith("# "):
            continue
        if is_video_name(match["name"]):
            has_videos = True
            yield match["name"], int(match["number"]) if match["number"] else None
        # Before the first video, a line that mentions no video file is a title.
        elif has_videos or re.search(r"\.(avi|mp4)\b", line, re.IGNORECASE):
            raise UserError(f"{path}, line {line_number}: expected a video file and an optional number, got {line!r}.")
    if not has_videos:
        raise UserError(f"{path} lists no video files.")


def _read_ucf101_list(path: Path, split: str) -> Iterator[AnnotationRow]:
    """Takes each label from the video's directory, because the test lists have no class indices."""
    for name, _ in _parse_lines(path):
        yield AnnotationRow(name, split, PureWindowsPath(name).parent.name or None)


def _read_hmdb51_list(path: Path, label: str) -> Iterator[AnnotationRow]:
    """Reads the list of one class, in which each line's integer gives the split."""
    for name, split_id in _parse_lines(path):
        if split_id not in _HMDB51_SPLITS:
            raise UserError(f"{path}: {name} must be followed by 1 (train), 2 (test) or 0 (unused), got {split_id}.")
        if split := _HMDB51_SPLITS[split_id]:
            yield AnnotationRow(f"{label}/{name}", split, label)


def _find_lists(directory: Path) -> Iterator[tuple[Path, re.Match[str]]]:
    """Yields each official list in `directory`, with the match of its file name."""
    for path in sorted(directory.iterdir()):
        if match := _UCF101_LIST_PATTERN.fullmatch(path.name) or _HMDB51_LIST_PATTERN.fullmatch(path.name):
            yield path, match


def find_official_split_numbers(directory: Path) -> list[int]:
    """Returns the sorted split numbers of the UCF101 or HMDB51 lists in `directory`. It is empty if there are none."""
    return sorted({int(match["number"]) for _, match in _find_lists(directory)})


def read_official_lists(directory: Path, split_number: int) -> list[AnnotationRow]:
    """Reads one numbered split of UCF101 or HMDB51.

    Args:
        directory: The directory of the lists.
        split_number: One of `find_official_split_numbers(directory)`.

    Returns:
        One row per training or test video.

    Raises:
        UserError: If a list is malformed, or if the split lacks training or test videos.
    """
    rows: list[AnnotationRow] = []
    for path, match in _find_lists(directory):
        if int(match["number"]) != split_number:
            continue
        if match.re is _UCF101_LIST_PATTERN:
            rows.extend(_read_ucf101_list(path, match["split"].lower()))
        else:
            rows.extend(_read_hmdb51_list(path, match["label"]))
    if missing_splits := {TRAIN, TEST} - {row.split for row in rows}:
        raise UserError(f"{directory} has no {missing_splits.pop()} list for split {split_number}.")
    return rows
