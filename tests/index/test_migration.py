"""Indexes that earlier releases wrote still open. The expected hits come from those releases."""

import contextlib
import shutil
import sqlite3

import pytest

from tcgl_jax import build_index, open_index
from tcgl_jax.index.database import open_database
from tcgl_jax.index.segment_files import CorruptIndexError
from tests.index.corruption import corrupt_file
from tests.support import FIXTURES_DIRECTORY


def read_files(directory):
    return {path: path.read_bytes() for path in directory.iterdir()}


def test_format_1_index_migrates_without_embedding(tmp_path):
    index_directory = shutil.copytree(FIXTURES_DIRECTORY / "format_1/index", tmp_path / "index")
    video_path = FIXTURES_DIRECTORY / "format_1/videos/a.mp4"
    update = build_index(video_path.parent, index_directory)  # This also updates the path of the indexed directory.
    assert (update.embedded, update.unchanged, update.removed, update.segments) == (0, 1, 0, 1)
    assert open_index(index_directory).search(video_path)[0].score == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_format_2_index_opens_unchanged_and_gains_checksums(tmp_path, is_corrupt):
    index_directory = shutil.copytree(FIXTURES_DIRECTORY / "format_2/index", tmp_path / "index")
    video_directory = shutil.copytree(FIXTURES_DIRECTORY / "format_1/videos", tmp_path / "videos")
    shutil.copy(FIXTURES_DIRECTORY / "format_1/other.mp4", video_directory)
    with contextlib.closing(sqlite3.connect(index_directory / "index.sqlite")) as connection, connection:
        connection.execute("UPDATE settings SET json = json_set(json, '$.root', ?)", [str(video_directory)])
    expected_hits = [(pytest.approx(1, abs=1e-4), 0, 0.44), (pytest.approx(0.998272, abs=1e-4), 0.33, 0.44)]

    def search_index():
        hits = open_index(index_directory).search(video_directory / "a.mp4")
        return [(hit.score, hit.start, hit.end) for hit in hits]

    if is_corrupt:
        corrupt_file(index_directory / "segments-0.bin", "zero_tail")
        with pytest.raises(CorruptIndexError):
            search_index()
    else:
        original_files = read_files(index_directory)
        assert search_index() == expected_hits
        assert read_files(index_directory) == original_files

    update = build_index(video_directory, index_directory)
    assert update.embedded <= (1 if is_corrupt else 0)
    assert update.segments == 2
    assert search_index() == expected_hits
    with open_database(index_directory) as database:
        assert database.metadata["format_version"] == 3
        database.verify_segments()
