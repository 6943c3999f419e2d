"""Matching of annotation rows to the scanned files."""

import bisect
import collections
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tcgl_jax.data_pipelines.datasets.annotations.kinetics_copies import rank_copies
from tcgl_jax.data_pipelines.datasets.annotations.path_resolution import (
    PathResolver,
    create_ambiguity_error,
    prefer_exact_spelling,
)
from tcgl_jax.data_pipelines.datasets.annotations.rows import AnnotationRow
from tcgl_jax.data_pipelines.datasets.catalog import TRAIN, WHOLE_FILE, Catalog, CatalogEntry, TimeRange
from tcgl_jax.data_pipelines.datasets.file_name_patterns import get_public_id, infer_group
from tcgl_jax.data_pipelines.datasets.name_normalization import normalize_label
from tcgl_jax.data_pipelines.video.extensions import is_video_name
from tcgl_jax.errors import UserError

# A spreadsheet's total row, or a Markdown code fence. Neither is reported as a missing video.
_FOOTER_PATTERN = re.compile(r"((grand |sub)?totals?|sum):?|`{3}", re.IGNORECASE)


def _has_public_id(row: AnnotationRow) -> bool:
    name = row.name.replace("\\", "/")
    return bool(get_public_id(name if is_video_name(name) else f"{name}.mp4"))


def _match_files(
    rows: list[AnnotationRow], files: list[CatalogEntry], root: Path | None
) -> Iterator[tuple[CatalogEntry | None, TimeRange | None]]:
    """Yields each row's file, or None if it is missing, and the time range to read from that file."""
    resolver = PathResolver(files, root.absolute().name if root else "")
    # A public dataset's file name identifies its video in any directory, so it does not affect the prefix rule.
    files_by_name = resolver.resolve_paths(row.name for row in rows if not (row.untrimmed_name or _has_public_id(row)))
    matches = []
    duplicate_paths: set[str] = set()
    for row in rows:
        name = row.name
        time_range = row.time_range
        if not row.untrimmed_name:
            candidates = files_by_name.get(name, [])
            if not candidates and _has_public_id(row):
                candidates = resolver.find_closest_matches(name)
        elif candidates := resolver.find_copies(name):
            time_range = None  # The file is the trimmed clip.
        else:
            name = row.untrimmed_name
            candidates = resolver.find_copies(name)
        candidates = prefer_exact_spelling(name, candidates)
        if len(candidates) > 1:
            if not (row.untrimmed_name and root):
                raise create_ambiguity_error(name, candidates[0], candidates[1])
            duplicate_paths.update(file.path for file in candidates)
        matches.append((candidates, time_range))
    ranks = rank_copies(root, sorted(duplicate_paths)) if root and duplicate_paths else {}
    for candidates, time_range in matches:
        yield min(candidates, key=lambda file: ranks.get(file.path, ()), default=None), time_range


def _check_overlapping_entries(entries: Iterable[CatalogEntry]) -> None:
    """Raises `UserError` if entries of one file overlap across splits, or give one time range two labels."""
    sorted_entries = sorted(entries, key=lambda entry: entry.time_range or WHOLE_FILE)
    time_ranges = [entry.time_range or WHOLE_FILE for entry in sorted_entries]
    start_times = [time_range.start for time_range in time_ranges]
    for index, entry in enumerate(sorted_entries):
        overlap_end_index = bisect.bisect_left(start_times, time_ranges[index].end)
        for other in sorted_entries[index + 1 : overlap_end_index]:
            if entry.split != other.split:
                raise UserError(f"{entry.path} is listed in both {entry.split} and {other.split}.")
            if entry.time_range == other.time_range and entry.label != other.label:
                raise UserError(f"{entry.path} is listed as both {entry.label!r} and {other.label!r}.")


def match_rows(rows: Iterable[AnnotationRow], files: list[CatalogEntry], root: Path | None = None) -> Catalog:
    """Builds a catalog from the annotation rows that match a scanned file.

    A row's label and group override those inferred from the file's path. Duplicate rows count once.

    Args:
        rows: The annotation rows.
        files: The scanned files.
        root: The scanned directory. If it is given, a Kinetics clip with several copies resolves to a readable one.

    Returns:
        The matched videos, and the names of the rows that match no file.

    Raises:
        UserError: If no row matches, if a match is ambiguous, or if rows conflict in split or label.
    """
    rows = list(rows)
    matches = list(_match_files(rows, files, root))
    # Rows without splits inherit those of the directories, if they cover both training and held-out videos.
    directory_splits = {file.split for file, _ in matches if file and file.split}
    uses_directory_splits = directory_splits > {TRAIN} and not any(row.split for row in rows)
    label_spellings = {normalize_label(file.label): file.label for file in files if file.label}
    # Dictionaries with None values serve as ordered sets.
    entries_by_path: dict[str, dict[CatalogEntry, None]] = collections.defaultdict(dict)
    missing_names: dict[str, None] = {}
    for row, (file, time_range) in zip(rows, matches, strict=True):
        if file is None:
            if not _FOOTER_PATTERN.fullmatch(row.name):
                missing_names[row.name] = None
            continue
        label = label_spellings.setdefault(normalize_label(row.label), row.label) if row.label else file.label
        entry = CatalogEntry(
            path=file.path,
            label=label,
            group=row.group_key or infer_group(file.path, label) or file.path,
            split=file.split if uses_directory_splits else row.split,
            public_id=file.public_id or get_public_id(f"{row.name}.mp4"),
            time_range=time_range,
        )
        entries_by_path[file.path][entry] = None
    if not entries_by_path:
        example_name = next(iter(missing_names), "")
        raise UserError(f"None of the {len(missing_names)} listed videos, such as {example_name}, is in data.path.")
    entries: list[CatalogEntry] = []
    for file_entries in entries_by_path.values():
        if len(file_entries) > 1:
            _check_overlapping_entries(file_entries)
        entries.extend(file_entries)
    return Catalog(entries, list(missing_names))
