"""Tests for few-shot lists in the format of CMN and ARN."""

import pytest

from tcgl_jax.data_pipelines.datasets.annotations.loading import read_annotations
from tcgl_jax.data_pipelines.datasets.annotations.row_matching import match_rows
from tcgl_jax.data_pipelines.datasets.catalog import CatalogEntry, TimeRange
from tcgl_jax.errors import UserError


def test_few_shot_lists_accept_manual_edits(tmp_path):
    (tmp_path / "Train.TXT").write_bytes('\ufeffMy list\r\n\r\n"café au lait\\a";\r\n'.encode())
    (tmp_path / "test.list").write_text("air drumming/-VtLx-mcPds_000012_000022\n")
    files = [CatalogEntry(path, None, path) for path in ("x/Café au lait/a.mp4", "-VtLx-mcPds.mp4")]
    entries = match_rows(read_annotations(tmp_path, 1), files).entries
    assert {entry.label: (entry.split, entry.time_range) for entry in entries} == {
        "café au lait": ("train", None),
        "air drumming": ("test", TimeRange(12, 22, may_be_trimmed=True)),
    }


def test_few_shot_list_rejects_line_without_class(tmp_path):
    (tmp_path / "test.list").write_text("a/b\nc\n")
    with pytest.raises(UserError, match="line 2: expected CLASS/VIDEO"):
        read_annotations(tmp_path, 1)
