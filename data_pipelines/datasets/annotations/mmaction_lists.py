"""Reading of MMAction2's lists: `FILE LABEL` or `DIRECTORY FRAME_COUNT LABEL` per line, with zero-based labels."""

import dataclasses
import re
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from tcgl_jax.data_pipelines.datasets.annotations.rows import PADDING_CHARACTERS, AnnotationRow, read_text
from tcgl_jax.data_pipelines.datasets.catalog import SPLIT_NAMES
from tcgl_jax.data_pipelines.video.extensions import is_video_name
from tcgl_jax.errors import UserError

_LINE_PATTERN = re.compile(rf"(?P<name>.+?)(?P<numbers>([{PADDING_CHARACTERS}]+\d+)+)")
_SPLIT_NUMBER_PATTERN = re.compile(r"split_?(?P<number>\d+)", re.IGNORECASE)


class _ParsedLine(NamedTuple):
    """A line of a list.

    Attributes:
        name: The path of the video file or frame directory.
        labels: Its class indices. A multi-label dataset has several.
    """

    name: str
    labels: list[str]


def _infer_split(path: Path) -> str | None:
    """Returns the split in a file name such as `train.txt` or `ucf101_val_split_1_videos.txt`, if it has just one."""
    splits = {SPLIT_NAMES[word] for word in re.split("[^a-z]+", path.stem.lower()) if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None


def _parse_line(line: str) -> _ParsedLine | None:
    """Returns None unless `line` has a video and at least one label."""
    match = _LINE_PATTERN.fullmatch(line.strip(PADDING_CHARACTERS))
    if not match or line.startswith("# "):
        return None
    numbers = [str(int(number)) for number in re.findall(r"\d+", match["numbers"])]
    labels = numbers if is_video_name(match["name"]) else numbers[1:]  # A frame count follows a directory.
    return _ParsedLine(match["name"], labels) if labels else None


def _is_mmaction_list(path: Path) -> bool:
    """Returns whether at least half of the non-empty lines of `path`, and at least one, are in MMAction2's format."""
    lines = [line for line in read_text(path).splitlines() if line.strip(PADDING_CHARACTERS)]
    valid_count = sum(_parse_line(line) is not None for line in lines)
    return 2 * valid_count >= max(1, len(lines))


def find_mmaction_lists(directory: Path) -> dict[int, list[Path]]:
    """Finds MMAction2's lists in a directory.

    If there is one valid list, empty lists and files such as `val.txt` are included too, so that reading them reports
    their errors.

    Args:
        directory: The directory to search, non-recursively.

    Returns:
        The lists by split number, which is 1 if a file name has none.
    """
    candidates = [
        path
        for path in sorted(directory.glob("[!.]*"))
        if path.suffix.lower() in (".txt", ".list") and _infer_split(path)
    ]
    valid_lists = list(filter(_is_mmaction_list, candidates))
    if not valid_lists:
        return {}
    lists_by_number: dict[int, list[Path]] = {}
    for path in candidates:
        if path in valid_lists or path.stem.lower() in SPLIT_NAMES or not path.stat().st_size:
            match = _SPLIT_NUMBER_PATTERN.search(path.stem)
            split_number = int(match["number"]) if match else 1
            lists_by_number.setdefault(split_number, []).append(path)
    return lists_by_number


def _read_list(path: Path) -> list[AnnotationRow]:
    split = _infer_split(path)
    rows: list[AnnotationRow] = []
    for line_number, line in enumerate(read_text(path).splitlines(), start=1):
        parsed_line = _parse_line(line)
        if parsed_line and len(parsed_line.labels) == 1:
            rows.append(AnnotationRow(parsed_line.name, split, parsed_line.labels[0]))
            continue
        text = line.strip(PADDING_CHARACTERS)
        # Blank lines and comments are allowed anywhere, and titles before the first video.
        is_ignorable = not text or line.startswith("# ") or not rows
        if parsed_line or is_video_name(text) or not is_ignorable:
            raise UserError(f"{path}, line {line_number}: expected a video and one class index, got {line!r}.")
    if not rows:
        raise UserError(f"{path} lists no videos.")
    return rows


def read_mmaction_lists(paths: list[Path]) -> list[AnnotationRow]:
    """Reads the lists of one numbered split.

    Args:
        paths: The lists, from `find_mmaction_lists`.

    Returns:
        One row per listed video. The labels are directory names if class indices and directories correspond one to
        one, and otherwise the indices.

    Raises:
        UserError: If a list has no videos, or has a line without exactly one class index.
    """
    rows = [row for path in paths for row in _read_list(path)]
    label_directory_pairs = {(row.label, PureWindowsPath(row.name).parent.name) for row in rows}
    directory_by_label = dict(label_directory_pairs)
    directories = set(filter(None, directory_by_label.values()))
    if len(label_directory_pairs) == len(directory_by_label) == len(directories):
        return [dataclasses.replace(row, label=directory_by_label[row.label]) for row in rows]
    return rows
