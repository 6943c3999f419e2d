"""Validates the arguments that several commands share."""

import math
import numbers
import sys

import numpy as np

from tcgl_jax.data_pipelines.video.containers import MAX_DURATION_HOURS
from tcgl_jax.errors import UserError

_MAX_DURATION_SECONDS = MAX_DURATION_HOURS * 3600


def validate_count(name: str, value: object) -> int:
    """Validates a positive integer.

    Args:
        name: The parameter's name, for the error message.
        value: The parameter's value.

    Returns:
        `value` as an `int`, limited to the largest possible length of a list.

    Raises:
        UserError: If `value` is not an integer >= 1.
    """
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise UserError(f"{name} must be an integer >= 1, got {value!r}.")
    return min(int(value), sys.maxsize)


def validate_min_score(min_score: object) -> None:
    """Raises `UserError` unless `min_score` is None or a number from -1 to 1."""
    if min_score is not None and not (isinstance(min_score, numbers.Real) and -1 <= float(min_score) <= 1):
        raise UserError(f"min_score (--min-score) must be a fraction from -1 to 1, such as 0.5, got {min_score!r}.")


def validate_time_range(start: object, end: object = math.inf) -> None:
    """Raises `UserError` unless `start` is a time in seconds that a video can have, and is less than `end`."""
    if not (isinstance(start, numbers.Real) and 0 <= float(start) <= _MAX_DURATION_SECONDS):
        raise UserError(f"start must be from 0 to {_MAX_DURATION_SECONDS} seconds, the longest video, got {start!r}.")
    if not (isinstance(end, numbers.Real) and float(end) > float(start)):
        raise UserError(f"end must be greater than start ({start!r}), got {end!r}.")


def validate_nonzero_query(features: np.ndarray) -> None:
    """Raises `UserError` if a query's `features` are all zero, which a motion encoder returns for a static video."""
    if not features.any():
        raise UserError("Nothing moves in the query, and this index's encoder uses only motion.")
