"""Reading of class embeddings from a CSV file with one row per class."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from tcgl_jax.data_pipelines.datasets.annotations.rows import SEPARATORS, is_ambiguous_number, read_text
from tcgl_jax.data_pipelines.datasets.class_names import get_class_key
from tcgl_jax.errors import UserError

_BOOLEAN_VALUES = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


def _find_class_rows(text: str, separator: str, class_keys: set[str]) -> dict[int, list[str]]:
    """Maps line numbers to the rows that start with a class, without their leading and trailing empty cells."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = {}
    for row in reader:
        cells = [cell.strip() for cell in row]
        filled_indices = [index for index, cell in enumerate(cells) if cell]
        if len(filled_indices) > 1 and get_class_key(cells[filled_indices[0]]) in class_keys:
            rows[reader.line_num] = cells[filled_indices[0] : filled_indices[-1] + 1]
    return rows


def _find_decimal_marks(rows: Iterable[list[str]], separator: str) -> set[str]:
    """Returns those of `,` and `.` that some value uses unambiguously as its decimal mark."""
    characters: set[str] = set()
    for _, *cells in rows:
        characters.update(*(cell for cell in cells if not is_ambiguous_number(cell, separator)))
    return characters & {",", "."}


def _parse_value(cell: str) -> float:
    if cell.lower() in _BOOLEAN_VALUES:
        return _BOOLEAN_VALUES[cell.lower()]
    return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))


def read_csv_embeddings(path: Path, classes: Sequence[str]) -> dict[str, np.ndarray]:
    """Reads rows that consist of a class name and its values. Other rows, such as titles and headers, are ignored.

    Args:
        path: The CSV file. Its separator and decimal mark are detected.
        classes: The names of the classes to read.

    Returns:
        The embedding [E] of each class in the file, by `get_class_key`.

    Raises:
        UserError: If no row has a class, if a value is invalid or ambiguous, or if a class has conflicting rows.
    """
    text = read_text(path)
    class_keys = set(map(get_class_key, classes))
    try:
        rows_by_separator = {separator: _find_class_rows(text, separator, class_keys) for separator in SEPARATORS}
    except csv.Error as error:
        raise UserError(f"{path} is not a valid CSV file: {error}.") from None
    separator = max(SEPARATORS, key=lambda candidate: len(rows_by_separator[candidate]))
    rows = rows_by_separator[separator]
    if not rows:
        raise UserError(f"No row of {path} starts with a class, such as {classes[0]!r}, followed by its values.")
    decimal_marks = _find_decimal_marks(rows.values(), separator)

    embeddings: dict[str, np.ndarray] = {}
    for line_number, (class_name, *cells) in rows.items():
        location = f"{path}, line {line_number}"
        for cell in cells:
            if is_ambiguous_number(cell, separator) and decimal_marks.isdisjoint(cell):
                raise UserError(
                    f"{location}: {cell!r} could have a decimal or thousands separator. Add a digit, or remove the "
                    "separator."
                )
        try:
            embedding = np.array([_parse_value(cell) for cell in cells])
        except ValueError as error:
            raise UserError(f"{location}: expected a class followed only by numbers, but {error}.") from None
        first_embedding = embeddings.setdefault(get_class_key(class_name), embedding)
        if not np.array_equal(first_embedding, embedding, equal_nan=True):
            raise UserError(f"{location}: {class_name!r} is listed twice, with different values.")
    return embeddings
