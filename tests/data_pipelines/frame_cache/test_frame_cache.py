"""Tests for decoding a dataset into the frame cache, and for reusing the cache."""

import io

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from tcgl_jax.data_pipelines.frame_cache import shards
from tcgl_jax.data_pipelines.frame_cache.builder import VideoFolder
from tcgl_jax.data_pipelines.frame_cache.reader import FrameCacheReader
from tcgl_jax.data_pipelines.video.decoding import read_frames
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.data_pipelines.video.writing import write_video
from tests.data_pipelines.datasets.prepared_videos import (
    COUNTER_PERIOD,
    FRAME_COUNTS,
    make_counter_frames,
    prepare_dataset,
    read_counter_values,
    write_counter_videos,
)
from tests.support import FIXTURES_DIRECTORY


@pytest.fixture
def root(tmp_path):
    return write_counter_videos(tmp_path)


def decode_jpegs(jpegs):
    return np.array([Image.open(io.BytesIO(jpeg)) for jpeg in jpegs], int)


def test_frame_cache_stores_readable_videos_as_tfds_records(root):
    (root / "videos/broken.mp4").write_bytes(b"nothing")
    (root / "videos/dangling.mp4").symlink_to(root / "nowhere")
    dataset, reader = prepare_dataset(root)
    assert [video.frame_count for video in dataset.train] == [600, 50, 2]
    assert list(dataset.unreadable) == ["broken.mp4", "dangling.mp4"]

    frame_indices = np.array([254, 255, 255, 257])  # They cross the boundary between two records.
    frames = decode_jpegs(reader.read_jpegs("long.mp4", frame_indices))
    np.testing.assert_array_equal(read_counter_values(frames), frame_indices % COUNTER_PERIOD)

    records = tfds.as_numpy(tfds.builder_from_directories(reader.shard_directories).as_dataset("train"))
    record_ranges = [(record["first_frame"], len(record["video"])) for record in records]
    assert record_ranges == [(0, 256), (256, 256), (512, 88), (0, 50), (0, 2)]


def test_frame_cache_is_reused_until_videos_change(root, monkeypatch):
    original_dataset, original_reader = prepare_dataset(root)
    with monkeypatch.context() as patch:
        patch.setattr(VideoFolder, "__init__", None)  # Building a shard would now fail.
        _, reader = prepare_dataset(root)
        assert reader.shard_directories == original_reader.shard_directories

    write_video(root / "videos/plain.mp4", make_counter_frames(30), 25)
    (root / "videos/long.mp4").rename(root / "videos/renamed.mp4")
    changed_dataset, _ = prepare_dataset(root)
    assert [(video.path, video.frame_count) for video in changed_dataset.train] == [
        ("plain.mp4", 30),
        ("renamed.mp4", 600),
        ("short é.mp4", 2),
    ]
    assert changed_dataset.train[1].identifiers == original_dataset.train[0].identifiers
    assert changed_dataset.compute_fingerprint() != original_dataset.compute_fingerprint()


def test_separate_jobs_build_disjoint_shards_of_one_cache(root, monkeypatch):
    monkeypatch.setattr(shards, "_VIDEOS_PER_SHARD", 1)
    arguments = (root / "videos", list(FRAME_COUNTS), FrameFormat(5, 8), root / "cache")
    first_videos = shards.build_frame_cache(*arguments, job_index=0, job_count=2).videos
    second_videos = shards.build_frame_cache(*arguments, job_index=1, job_count=2).videos
    assert first_videos
    assert second_videos
    assert first_videos.keys().isdisjoint(second_videos)
    monkeypatch.setattr(VideoFolder, "__init__", None)  # Building a shard would now fail.
    assert shards.build_frame_cache(*arguments).videos == first_videos | second_videos


def test_reader_opens_format_1_cache():
    reader = FrameCacheReader([FIXTURES_DIRECTORY / "format_1/prepared"])
    actual = decode_jpegs(reader.read_jpegs("a.mp4", np.arange(3)))
    frames = read_frames(FIXTURES_DIRECTORY / "format_1/videos/a.mp4", FrameFormat(5, 8))
    expected = [frame.to_rgb() for frame in frames]
    assert np.abs(actual - expected).mean() < 4
