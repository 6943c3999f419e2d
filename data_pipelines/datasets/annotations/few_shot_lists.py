"""Reading of the few-shot lists of CMN and ARN: `train`, `val` and `test` files with one `CLASS/VIDEO` per line."""

import re
from pathlib import Path

from tcgl_jax.data_pipelines.datasets.annotations.rows import PADDING_CHARACTERS, AnnotationRow, read_text
from tcgl_jax.data_pipelines.datasets.catalog import SPLIT_NAMES, TimeRange
from tcgl_jax.data_pipelines.datasets.file_name_patterns import get_public_id, parse_kinetics_name
from tcgl_jax.errors import UserError


def find_few_shot_lists(directory: Path) -> list[Path]:
    """Returns the `.list` and `.txt` files in `directory` that are named after a split."""
    return [
        path
        for path in sorted(directory.iterdir())
        if path.suffix.lower() in (".list", ".txt") and path.stem.lower() in SPLIT_NAMES
    ]


def _create_row(stem: str, split: str, label: str) -> AnnotationRow:
    if clip := parse_kinetics_name(stem):
        time_range = TimeRange(clip.start, clip.end, may_be_trimmed=True)
        return AnnotationRow(stem, split, label, clip.youtube_id, time_range, untrimmed_name=clip.youtube_id)
    # Copies of a public dataset differ in their directory names, but not in their file names.
    name = stem if get_public_id(f"{stem}.mp4") else f"{label}/{stem}"
    return AnnotationRow(name, split, label)


def read_few_shot_list(path: Path) -> list[AnnotationRow]:
    """Reads one few-shot list.

    Args:
        path: A file from `find_few_shot_lists`. Its name gives the split.

    Returns:
        One row per listed video.

    Raises:
        UserError: If the file lists no videos, or has a malformed line.
    """
    split = SPLIT_NAMES[path.stem.lower()]
    rows: list[AnnotationRow] = []
    for line_number, line in enumerate(read_text(path).splitlines(), start=1):
        *directories, stem = re.split(r"[/\\]", line.strip(PADDING_CHARACTERS))
        is_blank = not directories and not stem
        is_title = not directories and not rows
        if line.startswith("# ") or is_blank or is_title:
            continue
        if not (directories and directories[-1] and stem):
            raise UserError(f"{path}, line {line_number}: expected CLASS/VIDEO, got {line!r}.")
        rows.append(_create_row(stem, split, label=directories[-1]))
    if not rows:
        raise UserError(f"{path} lists no videos as CLASS/VIDEO.")
    return rows
