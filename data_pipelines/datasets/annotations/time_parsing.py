"""Parsing of the times in a CSV annotation file."""

import functools
import re

from tcgl_jax.data_pipelines.datasets.annotations.rows import is_ambiguous_number

_NUMBER_PATTERN = re.compile(r"(\d+|\d*[.,]\d+)([eE][+-]?\d\d?)?")
_CLOCK_TIME_PATTERN = re.compile(r"(\d+:){1,2}(\d+|\d*[.,]\d+)")


def is_time(text: str) -> bool:
    """Returns whether `text` has the syntax of a number or of `h:mm:ss`."""
    return bool(_NUMBER_PATTERN.fullmatch(text) or _CLOCK_TIME_PATTERN.fullmatch(text))


@functools.lru_cache(maxsize=4096)
def parse_seconds(text: str, separator: str, units_per_second: float = 1) -> float:
    """Parses a time such as `75.5`, `75,5`, `7.55E+01`, `1:15.5` or `0:01:15.5`.

    Args:
        text: The content of a CSV cell.
        separator: The file's CSV separator.
        units_per_second: The column's unit, such as 1000 for milliseconds.

    Returns:
        The time in seconds.

    Raises:
        ValueError: If `text` is invalid or ambiguous. The message is a clause that states the cause.
    """
    if is_ambiguous_number(text, separator):
        raise ValueError(
            f"{text!r} could have a decimal or thousands separator; write it as h:mm:ss, or with more or fewer digits"
        )
    if not is_time(text):
        raise ValueError(f"{text!r} is not a time in seconds or h:mm:ss")
    fields = [float(field) for field in text.replace(",", ".").split(":")]
    if any(field >= 60 for field in fields[1:]):
        raise ValueError(f"{text!r} is not a time, because the minutes and seconds after a colon must be below 60")
    if len(fields) > 1 and units_per_second != 1:
        raise ValueError(f"{text!r} is not a number in the column's unit")
    return sum(field * 60**index for index, field in enumerate(reversed(fields))) / units_per_second
