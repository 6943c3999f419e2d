"""Reading of CSV annotation files: generic ones with a `path` column, and Kinetics' with a `youtube_id` column."""

import csv
import io
import itertools
import logging
import math
from collections.abc import Mapping
from pathlib import Path

from tcgl_jax.data_pipelines.datasets.annotations.columns import (
    TIME_ROLES,
    VIDEO_ROLES,
    Column,
    assign_roles,
    get_units_per_second,
    parse_header,
)
from tcgl_jax.data_pipelines.datasets.annotations.rows import SEPARATORS, AnnotationRow, read_text
from tcgl_jax.data_pipelines.datasets.annotations.time_parsing import parse_seconds
from tcgl_jax.data_pipelines.datasets.annotations.unused_columns import check_unused_columns
from tcgl_jax.data_pipelines.datasets.catalog import SPLIT_NAMES, TimeRange
from tcgl_jax.data_pipelines.datasets.csv_escaping import unescape_path, unescape_text
from tcgl_jax.data_pipelines.datasets.name_normalization import normalize_name
from tcgl_jax.errors import UserError

_log = logging.getLogger(__name__)

# The header is searched for in this many lines, because titles may precede it.
_HEADER_SEARCH_LINES = 20


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """Returns the line index, separator and cells of the header row.

    A title such as `Video` is also a valid header, so the line with the most recognized columns is selected.
    """
    best_score = (0, 0)
    best_header = None
    for (line_index, line), separator in itertools.product(enumerate(lines[:_HEADER_SEARCH_LINES]), SEPARATORS):
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        headers = [cell.strip() for cell in cells]
        roles = [parsed_header.role for parsed_header in map(parse_header, headers) if parsed_header]
        score = (len(roles), len(headers))
        if any(role in VIDEO_ROLES for role in roles) and score > best_score:
            best_score = score
            best_header = (line_index, separator, headers)
    if best_header is None:
        raise UserError(
            f"{path} needs a header row with a path column, and optionally label, split, group, start, end."
        )
    return best_header


def _is_repeated_header(cells: list[str], normalized_headers: list[str]) -> bool:
    # Testing the first cell avoids normalizing every cell of every data row.
    return normalize_name(cells[0]) == normalized_headers[0] and list(map(normalize_name, cells)) == normalized_headers


def _read_columns(path: Path) -> tuple[list[Column], list[int], str]:
    """Returns the columns, the line number of each data row, and the separator."""
    lines = list(io.StringIO(read_text(path)))
    header_index, separator, headers = _find_header(path, lines)
    columns = [Column(position, header, {}) for position, header in enumerate(headers)]
    is_recognized = [bool(parse_header(header)) for header in headers]
    normalized_headers = list(map(normalize_name, headers))
    line_numbers: list[int] = []
    reader = csv.reader(lines[header_index + 1 :], delimiter=separator, skipinitialspace=True)
    for row in reader:
        line_number = header_index + 1 + reader.line_num
        cells = [cell.strip() for cell in row]
        if not any(cells) or _is_repeated_header(cells, normalized_headers):
            continue
        has_extra_cells = any(cells[len(headers) :])
        has_unclosed_quote = any("\n" in cell for cell in itertools.compress(cells, is_recognized))
        if has_extra_cells or has_unclosed_quote:
            raise UserError(
                f"{path}, line {line_number} does not match the header. Check its quotes and {separator!r} separators."
            )
        row_index = len(line_numbers)
        for column, cell in zip(columns, cells, strict=False):
            if cell:
                column.values[row_index] = cell
        line_numbers.append(line_number)
    return columns, line_numbers, separator


class _RowParser:
    """Converts the cells of a CSV row to an `AnnotationRow`.

    Args:
        roles: The column to read for each role.
        separator: The file's CSV separator.
    """

    def __init__(self, roles: Mapping[str, Column], separator: str) -> None:
        self._roles = roles
        self._separator = separator
        self._units_per_second = {role: get_units_per_second(column) or 1 for role, column in roles.items()}

    def _parse_time(self, cells: Mapping[str, str], role: str, default: float) -> float:
        if role not in cells:
            return default
        try:
            return parse_seconds(cells[role], self._separator, self._units_per_second[role])
        except ValueError as error:
            raise ValueError(f"in the column {self._roles[role].header!r}, {error}") from None

    def _parse_time_range(self, cells: Mapping[str, str]) -> TimeRange | None:
        if cells.keys().isdisjoint(TIME_ROLES):
            return None
        start = self._parse_time(cells, "start", default=0)
        duration = self._parse_time(cells, "duration", default=math.inf)
        end = self._parse_time(cells, "end", default=start + duration)
        if end <= start:
            raise ValueError(f"the end, {end:g} s, is not after the start, {start:g} s")
        return TimeRange(start, end, may_be_trimmed="youtube_id" in self._roles)

    def parse_row(self, row_index: int, location: str) -> AnnotationRow:
        """Parses the row at `row_index`. Raises `ValueError` with the cause if it is invalid."""
        cells = {role: column.values[row_index] for role, column in self._roles.items() if row_index in column.values}
        split = SPLIT_NAMES.get(normalize_name(cells.get("split", "")))
        if "split" in cells and not split:
            raise ValueError(
                f"split must be train, val, test or empty, but the column {self._roles['split'].header!r} has "
                f"{cells['split']!r}"
            )
        label = unescape_text(cells.get("label", "")) or None
        time_range = self._parse_time_range(cells)
        if "path" in self._roles:
            if "path" not in cells:
                raise ValueError("the path is empty")
            group = unescape_text(cells.get("group", "")) or None
            return AnnotationRow(unescape_path(cells["path"]), split, label, group, time_range, location=location)

        youtube_id = unescape_text(cells.get("youtube_id", ""))
        if not youtube_id or not time_range or time_range.end == math.inf:
            raise ValueError("youtube_id and time_end must not be empty")
        return AnnotationRow(
            name=f"{youtube_id}_{time_range.start:06.0f}_{time_range.end:06.0f}",
            split=split,
            label=label,
            group=youtube_id,
            time_range=time_range,
            untrimmed_name=youtube_id,
            location=location,
        )


def read_csv_annotations(path: Path) -> list[AnnotationRow]:
    """Reads a CSV annotation file, and warns about the columns that it ignores.

    Args:
        path: The file. Its separator and header row are detected.

    Returns:
        One row per listed video.

    Raises:
        UserError: If the file lists no videos, or has an ambiguous column or an invalid row.
    """
    try:
        columns, line_numbers, separator = _read_columns(path)
        roles = assign_roles(columns)
        ignored_headers = check_unused_columns(columns, roles)
    except csv.Error as error:
        raise UserError(f"{path} is not a valid CSV file: {error}.") from None
    except ValueError as error:
        raise UserError(f"{path}: {error}.") from None
    if not line_numbers:
        raise UserError(f"{path} lists no videos.")
    parser = _RowParser(roles, separator)
    rows = []
    for row_index, line_number in enumerate(line_numbers):
        location = f"{path}, line {line_number}"
        try:
            rows.append(parser.parse_row(row_index, location))
        except ValueError as error:
            raise UserError(f"{location}: {error}.") from None
    if ignored_headers:
        _log.warning("Ignoring these columns of %r: %s.", str(path), ", ".join(map(repr, ignored_headers)))
    return rows
