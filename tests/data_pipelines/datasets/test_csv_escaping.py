"""Tests for the reversible escaping of exported CSV cells."""

import csv
import io
import os

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tcgl_jax.data_pipelines.datasets.annotations.csv_reader import read_csv_annotations
from tcgl_jax.data_pipelines.datasets.annotations.row_matching import match_rows
from tcgl_jax.data_pipelines.datasets.catalog import CatalogEntry
from tcgl_jax.data_pipelines.datasets.csv_escaping import escape_text, unescape_text
from tcgl_jax.reports.tables import format_csv

# Invalid UTF-8, valid UTF-8, text that resembles an escape, and characters that are special in a CSV cell.
FILE_NAME_FRAGMENTS = [b"\xe9", b"\xff", "é".encode(), b"%E9", b"file:"]
FILE_NAME_FRAGMENTS += [bytes([byte]) for byte in b"=-@' \n\\\",;a"]
FILE_NAME_PREFIXES = st.lists(st.sampled_from(FILE_NAME_FRAGMENTS), max_size=4).map(b"".join)


@pytest.fixture(scope="module")
def csv_path(tmp_path_factory):
    """Has module scope, because Hypothesis does not reset function-scoped fixtures between examples."""
    return tmp_path_factory.mktemp("annotations") / "list.csv"


def is_formula(cell):
    return cell.lstrip().startswith(("=", "+", "-", "@"))


@given(st.text("'=+-@ \ta"))
def test_escape_text_is_reversible_and_prevents_formulas(text):
    assert unescape_text(escape_text(text)) == text
    assert not is_formula(escape_text(text))


@example([b"caf\xe9", b"caf%E9", b"caf\xe8", b" a", b"a"], "-ve")
@example([b"=1+1"], "=1+1")
@example([b"a\\b", b"b", b"\\", b""], "'-ve")
@given(st.lists(FILE_NAME_PREFIXES, min_size=1, unique=True), st.text("'=+-@\",;a", min_size=1))
def test_exported_labels_and_paths_round_trip(csv_path, prefixes, label):
    paths = [os.fsdecode(prefix + b"x.mp4") for prefix in prefixes]
    text = format_csv([{"path": path, "label": label, "group": label, "status": "confirmed"} for path in paths])
    for row in csv.reader(io.StringIO(text)):
        assert not any(map(is_formula, row))

    csv_path.write_bytes(text.encode())
    catalog = match_rows(read_csv_annotations(csv_path), [CatalogEntry(path, None, path) for path in paths])
    actual = [(entry.path, entry.label, entry.group) for entry in catalog.entries]
    assert actual == [(path, label, label) for path in paths]
