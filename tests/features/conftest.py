import shutil

import pytest

from tcgl_jax.features import extraction


@pytest.fixture
def video_directory(tiny_overrides, tmp_path):
    """A copy of the first 10 generated videos, in one directory per class."""
    ignore = shutil.ignore_patterns("00[1-5]*")
    return shutil.copytree(tiny_overrides["data.path"], tmp_path / "videos", ignore=ignore)


@pytest.fixture
def encoded_videos(monkeypatch):
    """A list that records each video that `extract_features` sends through a network."""
    videos = []
    encode_jobs = extraction.encode_jobs

    def record_and_encode(extractors, jobs, on_segment):
        videos.extend(video for video, _, _ in jobs)
        return encode_jobs(extractors, jobs, on_segment)

    monkeypatch.setattr(extraction, "encode_jobs", record_and_encode)
    return videos
