"""Recognition of the columns of a CSV annotation file from their headers, in all common spellings."""

import collections
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from tcgl_jax.data_pipelines.datasets.name_normalization import normalize_name

# A column whose header starts with this prefix is ignored.
IGNORE_PREFIX = "#"
# Every file needs a column with one of these roles.
VIDEO_ROLES = ("path", "youtube_id")
TIME_ROLES = ("start", "end", "duration")

_UNITS_PER_SECOND = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds", "mmss", "hmmss", "hhmmss", "hms"), 1.0),
    **dict.fromkeys(("ms", "msec", "msecs", "millis", "millisecond", "milliseconds"), 1000.0),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 1 / 60),
}
_TIME_TEMPLATE = (
    "(t|time|timestamp|clip|segment|event|action)?({})(time|timestamp|ts|point|offset)?"
    f"((in)?(?P<unit>{'|'.join(_UNITS_PER_SECOND)}))?"
)
_LABEL_PATTERN = "(video|true|gt)?(labels?|class(es)?|category|action|activity|gesture|behaviou?r|target)(label|class)?"
# The patterns of each role, in order of precedence. They match a header's lowercase letters and digits.
_HEADER_PATTERNS = {
    "youtube_id": ["youtubeid"],
    "path": ["path", "(video|clip|rel|relative|full)?(file)?path", "(video|clip)?file(name)?", "(video|clip)(name)?"],
    "label": ["label", f"{_LABEL_PATTERN}(name|text)?", f"{_LABEL_PATTERN}(id|idx|index|number)"],
    "split": ["split", "(data|dataset)?(splits?|subset|partition)(name)?|set"],
    "group": ["group", "(groups?|recording)(name|id|idx|index|number|key)?"],
    "start": ["start", _TIME_TEMPLATE.format("start|begin|onset|from|in")],
    "end": ["end", _TIME_TEMPLATE.format("end|stop|finish|until|to|out")],
    "duration": [_TIME_TEMPLATE.format("duration|dur|length")],
}


class Column(NamedTuple):
    """A CSV column.

    Attributes:
        position: The zero-based column index.
        header: The header, as written in the file.
        values: The non-empty cells, by row index.
    """

    position: int
    header: str
    values: dict[int, str]


class ParsedHeader(NamedTuple):
    """The meaning of a recognized header.

    Attributes:
        role: The field that the column provides, such as "path", "label" or "start".
        precedence: Of several columns with the same role, the one with the lowest value is used.
        units_per_second: The time unit, such as 1000 for `start_ms`, or None if the header names none.
    """

    role: str
    precedence: int
    units_per_second: float | None


def split_header(header: str) -> list[str]:
    """Returns the lowercase words of a `header` such as `StartTime`, `start_sec` or `Start (s)`."""
    spaced_header = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFC", header))
    return re.findall(r"[^\W_]+", normalize_name(spaced_header))


def parse_header(header: str) -> ParsedHeader | None:
    """Returns the meaning of `header`, or None if it is not recognized or starts with `IGNORE_PREFIX`."""
    if header.startswith(IGNORE_PREFIX):
        return None
    key = "".join(split_header(header))
    for role, patterns in _HEADER_PATTERNS.items():
        for precedence, pattern in enumerate(patterns):
            if match := re.fullmatch(pattern, key):
                unit = match.groupdict().get("unit") or ""
                return ParsedHeader(role, precedence, _UNITS_PER_SECOND.get(unit))
    return None


def get_units_per_second(column: Column) -> float | None:
    """Returns the time unit in the header of `column`, such as 1000 for milliseconds, or None if it names none."""
    parsed_header = parse_header(column.header)
    return parsed_header.units_per_second if parsed_header else None


def _check_time_units(roles: dict[str, Column]) -> None:
    """Raises `ValueError` if one time column has a unit other than seconds, and another has no unit."""
    time_columns = [roles[role] for role in TIME_ROLES if role in roles]
    units = {get_units_per_second(column) for column in time_columns}
    if None in units and units - {None, 1}:
        headers = " and ".join(repr(column.header) for column in time_columns)
        raise ValueError(f"only one of the columns {headers} names its unit. Add the unit to the other header")


def assign_roles(columns: Sequence[Column]) -> dict[str, Column]:
    """Selects the column to read for each role.

    Args:
        columns: All columns of the file.

    Returns:
        The selected column by role. Roles without a column are omitted.

    Raises:
        ValueError: If two columns tie for a role, or if the time units are ambiguous.
    """
    # Maps each role to its columns, grouped by precedence.
    candidates: dict[str, dict[int, list[Column]]] = {}
    for column in columns:
        parsed_header = parse_header(column.header)
        if parsed_header and (column.values or parsed_header.role in VIDEO_ROLES):
            columns_by_precedence = candidates.setdefault(parsed_header.role, collections.defaultdict(list))
            columns_by_precedence[parsed_header.precedence].append(column)
    # Only the exact header `path`, which has precedence 0, overrides a YouTube ID.
    if "youtube_id" in candidates and 0 not in candidates.get("path", ()):
        candidates.pop("path", None)
    # A duration is redundant next to an end. Without a start, it is the length of the whole file.
    if "end" in candidates or "start" not in candidates:
        candidates.pop("duration", None)

    roles = {}
    for role, columns_by_precedence in candidates.items():
        column, *tied_columns = columns_by_precedence[min(columns_by_precedence)]
        if tied_columns:
            raise ValueError(
                f"it has two columns for the {role}, {column.header!r} and {tied_columns[0].header!r}. Remove one, or "
                f"put {IGNORE_PREFIX} before its header to ignore it"
            )
        roles[role] = column
    _check_time_units(roles)
    return roles
