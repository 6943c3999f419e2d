"""Tests for building a dataset from a catalog, and for its fingerprint."""

import dataclasses
from pathlib import Path

import pytest

from tcgl_jax.data_pipelines.datasets.dataset import Dataset, Video
from tcgl_jax.errors import UserError
from tests.data_pipelines.datasets.prepared_videos import prepare_dataset, write_counter_videos


@pytest.fixture
def root(tmp_path):
    return write_counter_videos(tmp_path)


def test_fingerprint_matches_stored_checkpoints():
    """Checkpoints store this value, so a change would prevent existing runs from resuming."""
    train_video = Video("a/é.mp4", 3, 50, 16, 24, "a", ("f7cd", "v_a_g01_c01"), 12.5, group="v_a_g01")
    test_video = Video("b.mp4", 0, 7, 32, 18, None, ("09ab",), 25.0)
    dataset = Dataset(Path("/videos"), [train_video], [], [test_video], unreadable={}, missing=[])
    assert dataset.compute_fingerprint() == "4463ea8a9ef66d31709c"

    regrouped_video = dataclasses.replace(train_video, group="other")
    moved_dataset = dataclasses.replace(dataset, root=Path("/moved"), train=[regrouped_video], missing=["c.mp4"])
    assert moved_dataset.compute_fingerprint() == dataset.compute_fingerprint()


def test_build_dataset_rejects_mostly_unreadable_videos(tmp_path):
    (tmp_path / "videos").mkdir()
    (tmp_path / "videos/a.mp4").touch()
    with pytest.raises(UserError, match=r"1 of the 1 videos cannot be read:\s+a.mp4: the file is empty"):
        prepare_dataset(tmp_path)


def test_time_ranges_select_frames(root):
    (root / "list.csv").write_text("path,start,end\nlong.mp4,2,4\nlong.mp4,20,\nplain.mp4,9,10\n")
    dataset, _ = prepare_dataset(root, splits=root / "list.csv")
    assert [(video.first_frame, video.frame_count) for video in dataset.train] == [(50, 50), (500, 100)]
    assert list(dataset.unreadable) == ["plain.mp4 from 9 s"]


def test_kinetics_time_range_applies_only_to_untrimmed_files(root):
    (root / "list.csv").write_text("youtube_id,time_start,time_end\nlong,10,12\nplain,10,12\n")
    dataset, _ = prepare_dataset(root, splits=root / "list.csv")
    assert [(video.first_frame, video.frame_count) for video in dataset.train] == [(250, 50), (0, 50)]
