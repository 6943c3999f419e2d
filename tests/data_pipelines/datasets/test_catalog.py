"""Tests for inferring labels and splits from a directory layout."""

import pytest

from tcgl_jax.data_pipelines.datasets.catalog import scan_directory
from tests.data_pipelines.datasets.helpers import create_empty_files, scan_empty_files


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["a.mp4", "b.MOV", "._a.mp4", "notes.txt", ".trash/c.mp4"], [(None, None), (None, None)]),
        (["cat/1.mp4", "dog/old/1.avi", "loose.mp4"], [("cat", None), ("dog", None), (None, None)]),
        (["UCF-101/cat/1.mp4", "UCF-101/dog/1.mp4"], [("cat", None), ("dog", None)]),
        (["Train/cat/1.mp4", "val/cat/1.mp4"], [("cat", "train"), ("cat", "validation")]),
        (["bus/1.mp4", "train/1.mp4"], [("bus", None), ("train", None)]),
        (["demo.mp4", "test/a/1.mp4", "train/b/1.mp4"], [(None, None), ("a", "test"), ("b", "train")]),
        (["demo.mp4", "x/test/a/1.mp4", "x/train/a/1.mp4"], [(None, None), ("a", "test"), ("a", "train")]),
        (["demo.mp4", "x/cat/1.mp4", "x/dog/1.mp4"], [(None, None), ("cat", None), ("dog", None)]),
        (["cat/1.mp4", "demo.mp4"], [("cat", None), (None, None)]),
        (["extra/1.mp4", "test/a/1.mp4", "train/a/1.mp4"], [(None, None), ("a", "test"), ("a", "train")]),
        (["a/1.mp4", "b/1.mp4", "test/c/1.mp4", "train/c/1.mp4"], [*[(None, None)] * 2, ("c", "test"), ("c", "train")]),
        (["replacement/1.mp4", "train/1.mp4", "val/1.mp4"], [(None, None), (None, "train"), (None, "validation")]),
        (["a/1.mp4", "b/1.mp4", "test/1.mp4", "train/1.mp4"], [(name, None) for name in ("a", "b", "test", "train")]),
        (["Test Set/a/1.mp4", "training_videos/a/1.mp4"], [("a", "test"), ("a", "train")]),
        (["test/jump/1.mp4", "train/Jump/1.mp4"], [("Jump", "test"), ("Jump", "train")]),
        (["test/caf\xe9/1.mp4", "train/cafe\u0301/1.mp4"], [("caf\xe9", "test"), ("caf\xe9", "train")]),
    ],
)
def test_scan_directory_infers_labels_and_splits(tmp_path, paths, expected):
    assert [(entry.label, entry.split) for entry in scan_empty_files(tmp_path, *paths)] == expected


def test_scan_directory_follows_symlinks_without_cycles(tmp_path):
    create_empty_files(tmp_path, "elsewhere/1.mp4", "videos/cat/1.mp4")
    (tmp_path / "videos/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "videos/cat/cycle").symlink_to(tmp_path / "videos")
    assert [entry.path for entry in scan_directory(tmp_path / "videos")] == ["cat/1.mp4", "dog/1.mp4"]
