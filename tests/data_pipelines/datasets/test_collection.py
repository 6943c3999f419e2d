"""Tests for resolving a config's `data` section: exclusion, and warnings about the layout."""

import pytest

from tcgl_jax import UserError, load_config
from tcgl_jax.data_pipelines.datasets.collection import VideoCollection
from tcgl_jax.data_pipelines.datasets.exclusion import is_excluded
from tests.data_pipelines.datasets.helpers import create_empty_files

PATHS = ["a/1.mp4", "a/1_proxy.mp4", "a/old/2.mp4", "b [x]/3.mp4", "old/4.mp4"]


def create_split_catalog(root, paths, **data_overrides):
    """Creates empty videos at `paths`, and returns their catalog under the given `data` config values."""
    create_empty_files(root, *paths)
    overrides = {f"data.{key}": value for key, value in {"path": root, **data_overrides}.items()}
    return VideoCollection(load_config("retrieval", overrides).data).get_split_catalog(1)


@pytest.mark.parametrize(
    "name", ["#recycle", "@Recycle", "#snapshot", "@Recently-Snapshot", "$Recycle.Bin", "RECYCLER", ".Trash-1000"]
)
def test_collection_skips_trash_directories(tmp_path, name):
    paths = [f"{name}/trash/1.mp4", f"trash/{name}/1.mp4", "recycled/1.mp4", "trash/1.mp4"]
    catalog = create_split_catalog(tmp_path, paths)
    assert [entry.path for entry in catalog.entries] == ["recycled/1.mp4", "trash/1.mp4"]


@pytest.mark.parametrize(
    ("exclude", "excluded_indices"),
    [
        ("old", [2, 4]),
        ("OLD/", [2, 4]),
        ("./old", [4]),
        ("old/*", [4]),
        ("**/old/**", [2, 4]),
        ("a\\old", [2]),
        ("*_proxy.*, b [x]", [1, 3]),
    ],
)
def test_exclude_patterns_skip_matching_paths(tmp_path, caplog, exclude, excluded_indices):
    remaining_paths = [entry.path for entry in create_split_catalog(tmp_path, PATHS, exclude=exclude).entries]
    assert [index for index, path in enumerate(PATHS) if path not in remaining_paths] == excluded_indices
    assert [index for index, path in enumerate(PATHS) if is_excluded(path, exclude)] == excluded_indices
    assert not caplog.messages


def test_exclude_reports_pattern_matching_nothing_or_everything(tmp_path, caplog):
    create_split_catalog(tmp_path, PATHS, exclude="odl")
    assert "'odl' matches nothing" in caplog.text
    with pytest.raises(UserError, match=r"no video files.*after excluding \['\*\.mp4'\]"):
        create_split_catalog(tmp_path, PATHS, exclude="*.mp4")


def test_excluded_video_is_not_reported_as_missing(tmp_path):
    csv_path = tmp_path / "list.csv"
    csv_path.write_text("path\na/1.mp4\nold/4.mp4\na/missing.mp4")
    catalog = create_split_catalog(tmp_path, PATHS, exclude="old", splits=csv_path)
    assert [entry.path for entry in catalog.entries] == ["a/1.mp4"]
    assert catalog.missing == ["a/missing.mp4"]


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["train/a/1.mp4", "test/A/2.mp4", "test/b/3.mp4"], "no training video, so they cannot be predicted: ['b']"),
        (["train/a/1.mp4", "test/a/2.mp4", "demo.mp4"], "outside the split directories, such as 'demo.mp4'"),
        (["train/a/1.mp4", "train/b/2.mp4", "unlabeled/3.mp4"], "['train'] are not read as splits"),
        (["train/a/v_A_g01_c01.avi", "test/a/v_A_g01_c02.avi"], "both train and test, such as 'v_a_g01'"),
    ],
)
def test_collection_warns_about_suspicious_layout(tmp_path, caplog, paths, message):
    create_split_catalog(tmp_path, paths)
    (warning,) = caplog.messages
    assert message in warning
