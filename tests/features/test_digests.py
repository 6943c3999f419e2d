"""A video is hashed once for each change."""

import os
import shutil
from pathlib import Path

import pytest

import tcgl_jax
from tcgl_jax import build_index, open_index
from tcgl_jax.features import digests
from tcgl_jax.features.cache import FEATURES_DIRECTORY_NAME, FeatureCache
from tcgl_jax.index.video_rows import FileVersion, read_file_state
from tcgl_jax.utils.files import get_cache_directory
from tests.support import FIXTURES_DIRECTORY


@pytest.fixture
def hashed_paths(monkeypatch):
    """A list that records each file whose full digest is computed."""
    paths = []
    compute_full_digest = digests.compute_full_digest

    def record_and_hash(path):
        paths.append(path)
        return compute_full_digest(path)

    monkeypatch.setattr(digests, "compute_full_digest", record_and_hash)
    return paths


def test_touched_video_is_hashed_once_by_search_and_prune(tmp_path, hashed_paths):
    video_directory = shutil.copytree(FIXTURES_DIRECTORY / "format_1/videos", tmp_path / "videos")
    build_index(video_directory, tmp_path / "index", FIXTURES_DIRECTORY / "format_1/export.safetensors")
    index = open_index(tmp_path / "index")
    query = index.create_query_from_index("a.mp4")
    for change_file_state in (Path.touch, lambda path: path.chmod(0o600), Path.touch):
        change_file_state(video_directory / "a.mp4")
        hashed_paths.clear()
        for _ in range(2):
            assert len(index.search_moments(query)) == 1
            tcgl_jax.cache(prune=True)
        assert hashed_paths == [video_directory / "a.mp4"]
    assert len(list(get_cache_directory().glob(f"{FEATURES_DIRECTORY_NAME}/*/*/*"))) == 1


def test_video_is_hashed_once_with_unwritable_cache(tmp_path, hashed_paths, monkeypatch):
    video_path = tmp_path / "a.mp4"
    video_path.write_bytes(b"content")
    monkeypatch.setenv("XDG_CACHE_HOME", str(video_path))  # No directory can be created under a file.
    version = FileVersion(read_file_state(video_path), FeatureCache().get_digests(video_path).full_digest)
    os.utime(video_path, (0, 0))
    assert [version.matches(video_path) for _ in range(3)] == [True] * 3
    video_path.write_bytes(b"longer content")
    assert not version.matches(video_path)
    assert len(hashed_paths) == 2


def test_rapid_rewrites_have_distinct_digests(tmp_path):
    video_path = tmp_path / "a.mp4"
    full_digests = set()
    for value in range(5):
        video_path.write_bytes(bytes([value]))
        full_digests.add(FeatureCache().get_digests(video_path).full_digest)
    assert len(full_digests) == 5
