"""Tests for the official split lists of UCF101 and HMDB51."""

import collections
import posixpath

import pytest

from tcgl_jax.data_pipelines.datasets.annotations.loading import find_split_numbers, read_annotations
from tcgl_jax.data_pipelines.datasets.annotations.row_matching import match_rows
from tcgl_jax.data_pipelines.datasets.catalog import CatalogEntry
from tcgl_jax.data_pipelines.datasets.splitting import assign_splits
from tests.data_pipelines.datasets.helpers import scan_empty_files


def match_flat_directory(rows):
    """Returns the entries for `rows`, as if all of their videos were in one directory."""
    file_names = {posixpath.basename(row.name) for row in rows}
    return match_rows(rows, [CatalogEntry(name, None, name) for name in file_names]).entries


def test_ucf101_lists_accept_manual_edits(tmp_path):
    (tmp_path / "TrainList01.txt").write_bytes(
        b"\xef\xbb\xbfMy list\r\n\r\nHandStand\\my clip 2.avi\t1\r\nHandstand/missing.avi 1\r\n"
    )
    (tmp_path / "testlist01.txt").write_text("Run/b.avi\n")
    files = scan_empty_files(tmp_path / "videos", "Handstand/my clip 2.mp4", "Run/b.avi")
    catalog = match_rows(read_annotations(tmp_path, 1), files)
    assert [(entry.label, entry.split) for entry in catalog.entries] == [("Handstand", "train"), ("Run", "test")]
    assert catalog.missing == ["Handstand/missing.avi"]


def test_official_ucf101_lists_have_published_counts(real_data_directory):
    list_directory = real_data_directory / "protocols/ucfTrainTestlist"
    assert find_split_numbers(list_directory) == [1, 2, 3]
    entries = match_flat_directory(read_annotations(list_directory, 1))
    assert collections.Counter(entry.split for entry in entries) == {"train": 9537, "test": 3783}
    assert all(entry.label.lower() == entry.path.split("_")[1].lower() for entry in entries)
    official_classes = (list_directory / "classInd.txt").read_text().split()[1::2]
    assert sorted({entry.label for entry in entries}, key=str.casefold) == official_classes

    entries = assign_splits(entries, seed=0, test_fraction=0.2, validation_fraction=0.1, max_validation_videos=800)
    assert sum(entry.split == "validation" for entry in entries) == pytest.approx(800, abs=4)
    # Each of the 101 classes has 25 groups, and no group is in two splits.
    assert len({(entry.group, entry.split) for entry in entries}) == 101 * 25


@pytest.mark.parametrize("split_number", [1, 2, 3])
def test_official_hmdb51_lists_have_published_counts(real_data_directory, split_number):
    rows = read_annotations(real_data_directory / "protocols/testTrainMulti_7030_splits", split_number)
    entries = match_flat_directory(rows)
    assert collections.Counter(entry.split for entry in entries) == {"train": 3570, "test": 1530}
    assert set(collections.Counter(entry.label for entry in entries).values()) == {100}
    assert all(f"_{entry.label}_" in entry.path and entry.group != entry.path for entry in entries)
