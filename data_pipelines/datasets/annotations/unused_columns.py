"""Detection of unrecognized CSV columns that could hold a missing label, split, time or group.

Silently ignoring such a column would train on the wrong data, so the user must rename it or mark it as ignored.
"""

import itertools
import re
from collections.abc import Mapping, Sequence

from tcgl_jax.data_pipelines.datasets.annotations.columns import (
    IGNORE_PREFIX,
    TIME_ROLES,
    Column,
    parse_header,
    split_header,
)
from tcgl_jax.data_pipelines.datasets.annotations.time_parsing import is_time
from tcgl_jax.data_pipelines.datasets.catalog import SPLIT_NAMES
from tcgl_jax.data_pipelines.datasets.name_normalization import normalize_name

# Each pattern is matched against every word of a header.
_METADATA_WORDS = re.compile(
    r"notes?|comments?|remarks?|description|caption|title|url|link|licen[cs]e|date|created|modified|annotator"
    r"|confidence|score|fps|(frame|bit)?rate|width|height|resolution|(file)?size|bytes|codec|format|md5|sha\d*|hash"
    r"|checksum|cc|error|damage"
)
_LENGTH_WORDS = re.compile(r"duration|length|frames|seconds")
_LABEL_WORDS = re.compile(r"\w*(label|class|categor)\w*|tags?|type|y")
_SPLIT_WORDS = re.compile(r"\w*split\w*|folds?|train(ing)?|test(ing)?")
_BOUNDARY_WORDS = re.compile(r"(start|begin|stop)\w*|end(ed|ing|s|frame|time\w*)?|onset|offset")
_TIME_WORDS = re.compile(r"time\w*|t\d?|sec(ond)?|ms|frame")
_GROUP_WORDS = re.compile(
    r"\w*group\w*|(subject|subj|participant|person|patient|actor|performer|signer|speaker|player|athlete|user"
    r"|individual|animal|session|recording)s?(id|name)?"
)
# These words indicate a group only if several files share a value.
_WEAK_GROUP_WORDS = re.compile(r"(source|video|movie|film|scene|take|trial|episode|match|game|day|site)(id)?|u?id")


def _has_word(column: Column, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.fullmatch, split_header(column.header)))


def _has_only_times(column: Column) -> bool:
    return all(map(is_time, column.values.values()))


def _is_label_like(column: Column) -> bool:
    """Returns whether `column` could hold class names, which may be any text, or class indices, which repeat."""
    if _has_word(column, _LABEL_WORDS):
        return True
    if _has_word(column, _LENGTH_WORDS):
        return False
    values = column.values.values()
    has_repeated_integers = all(map(str.isdigit, values)) and len(set(values)) < len(values)
    return has_repeated_integers or not _has_only_times(column)


def _is_split_like(column: Column) -> bool:
    values = column.values.values()
    return _has_word(column, _SPLIT_WORDS) or all(normalize_name(value) in SPLIT_NAMES for value in values)


def _is_group_like(column: Column, path_column: Column) -> bool:
    if _has_word(column, _GROUP_WORDS):
        return True
    value_path_pairs = {(value, path_column.values.get(row_index)) for row_index, value in column.values.items()}
    has_shared_value = len(value_path_pairs) > len(set(column.values.values()))
    return has_shared_value and _has_word(column, _WEAK_GROUP_WORDS)


def _is_boundary_like(column: Column, has_other_boundary: bool) -> bool:
    """Returns whether `column` could hold start or end times."""
    if _has_word(column, _BOUNDARY_WORDS):
        return True
    if not _has_only_times(column):
        return False
    if has_other_boundary:
        return True
    if _has_word(column, _LENGTH_WORDS):
        return False
    return _has_word(column, _TIME_WORDS) or any(":" in value for value in column.values.values())


def _parse_number(text: str) -> float:
    return float(text.replace(",", "."))


def _is_time_range_like(start_column: Column, end_column: Column) -> bool:
    """Returns whether both columns hold numbers, and the first is less than the second in every row."""
    if any(_has_word(column, _LENGTH_WORDS) or not _has_only_times(column) for column in (start_column, end_column)):
        return False
    row_indices = [index for index in start_column.values if index in end_column.values]
    return bool(row_indices) and all(
        _parse_number(start_column.values[index]) < _parse_number(end_column.values[index]) for index in row_indices
    )


def _find_ambiguous_column(columns: Sequence[Column], roles: Mapping[str, Column]) -> tuple[Column, str] | None:
    """Returns the first column that could fill a missing role, and a description of that role."""
    time_column_count = len(roles.keys() & TIME_ROLES)
    for column in columns:
        if "split" not in roles and _is_split_like(column):
            return column, "split"
        if "path" in roles and "group" not in roles and _is_group_like(column, roles["path"]):
            return column, "group"
        if time_column_count < 2 and _is_boundary_like(column, has_other_boundary=time_column_count > 0):
            return column, "start or end (in seconds)"
    if time_column_count == 0:
        for start_column, end_column in itertools.pairwise(columns):
            if _is_time_range_like(start_column, end_column):
                return start_column, "start (in seconds)"
    if "label" not in roles:
        for column in columns:
            if not parse_header(column.header) and _is_label_like(column):
                return column, "label"
    return None


def check_unused_columns(columns: Sequence[Column], roles: Mapping[str, Column]) -> list[str]:
    """Checks that the columns without a role are safe to ignore.

    Args:
        columns: All columns of the file.
        roles: The result of `assign_roles(columns)`.

    Returns:
        The headers of the unused columns that are neither empty nor marked with `IGNORE_PREFIX`.

    Raises:
        ValueError: If an unused column could fill a role that `roles` lacks.
    """
    used_positions = {column.position for column in roles.values()}
    unused_columns = [
        column._replace(header=column.header or f"unnamed column {column.position + 1}")
        for column in columns
        if column.values and column.position not in used_positions and not column.header.startswith(IGNORE_PREFIX)
    ]
    candidates = [column for column in unused_columns if not _has_word(column, _METADATA_WORDS)]
    if ambiguity := _find_ambiguous_column(candidates, roles):
        column, role = ambiguity
        example_value = next(iter(column.values.values()))
        raise ValueError(
            f"the column {column.header!r}, with values such as {example_value!r}, could be the {role}, which the "
            f"file lacks. If it is, rename it accordingly. Otherwise put {IGNORE_PREFIX} before its header to ignore it"
        )
    return [column.header for column in unused_columns]
