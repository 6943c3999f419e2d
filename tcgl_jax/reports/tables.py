"""Formats rows as a terminal table or as CSV. Both escape text, so that no file name or label is interpreted."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tcgl_jax.data_pipelines.datasets.csv_escaping import escape_path, escape_text

# Values by column name. All rows have the same columns.
Rows = Sequence[Mapping[str, Any]]

_TIME_COLUMN_SUFFIXES = ("start", "end")
_TENTHS_PER_MINUTE = 600


def format_clock_time(seconds: float) -> str:
    """Returns `seconds` as M:SS.S, or as H:MM:SS.S from one hour on."""
    total_minutes, tenths = divmod(round(10 * seconds), _TENTHS_PER_MINUTE)
    hours, minutes = divmod(total_minutes, 60)
    prefix = f"{hours}:{minutes:02d}" if hours > 0 else str(total_minutes)
    return f"{prefix}:{tenths / 10:04.1f}"


def escape_control_characters(text: str) -> str:
    """Replaces control characters with backslash escapes, so that a file name cannot control the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def _format_table_cell(column: str, value: Any) -> str:
    if value is None:
        return "-"
    if column.endswith("bytes"):
        return f"{value / 1e6:,.1f} MB"
    if isinstance(value, float):
        return format_clock_time(value) if column.endswith(_TIME_COLUMN_SUFFIXES) else f"{value:.3f}"
    return escape_control_characters(str(value))


def format_table(rows: Rows) -> str:
    """Returns `rows` as aligned columns under a header. Columns that are all None are omitted, except `label`."""
    if not rows:
        return "Nothing was found."
    columns = [column for column in rows[0] if column == "label" or any(row[column] is not None for row in rows)]
    lines = [columns]
    for row in rows:
        lines.append([_format_table_cell(column, row[column]) for column in columns])
    widths = [max(map(len, column_cells)) for column_cells in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in lines)


def _escape_csv_cell(column: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return escape_path(value) if column.endswith("path") else escape_text(value)


def format_csv(rows: Rows) -> str:
    """Returns `rows` as CSV with a header and no final newline, or "" if there are no rows."""
    buffer = io.StringIO()
    # Text is always quoted, because spreadsheets in some locales also split at semicolons.
    writer = csv.writer(buffer, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    if rows:
        writer.writerow(list(rows[0]))
    for row in rows:
        writer.writerow([_escape_csv_cell(column, value) for column, value in row.items()])
    return buffer.getvalue().removesuffix("\n")
