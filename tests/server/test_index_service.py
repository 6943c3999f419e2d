"""Tests for the server's state, background jobs and cache keys, without HTTP."""

import hashlib
import os
import re
import shutil
import time
from unittest import mock

import pytest

from tcgl_jax import UserError, build_index, load_config, open_index, write_video
from tcgl_jax.data_pipelines.datasets.collection import VideoCollection
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.labeling.export import get_label_rows
from tcgl_jax.reports.tables import format_csv
from tcgl_jax.server import schemas
from tcgl_jax.server.background import CachedJob
from tcgl_jax.server.index_service import IndexService
from tcgl_jax.server.media_routes import get_excerpt_key
from tests.support import make_seeded_clips

NON_UTF8_NAME = "caf\udce9.mp4"
# File names and labels that a CSV export must escape.
LABELS_BY_PATH = {"a.mp4": "-ve", "=b.mp4": "=1+1", NON_UTF8_NAME: "'quoted"}


@pytest.fixture
def service(tiny_hub_directory, tmp_path):
    """Serves the videos of `LABELS_BY_PATH`, and `copy.mp4`, which is a copy of `a.mp4`."""
    video_directory = tmp_path / "videos"
    video_directory.mkdir()
    for name, frames in zip(LABELS_BY_PATH, make_seeded_clips((3, 8, 32, 32, 3)), strict=True):
        write_video(tmp_path / "new.mp4", frames, 8)
        (tmp_path / "new.mp4").rename(video_directory / name)
    shutil.copy(video_directory / "a.mp4", video_directory / "copy.mp4")
    build_index(video_directory, tmp_path / "index", tiny_hub_directory / "siglip")
    return IndexService(open_index(tmp_path / "index"))


def wait_for_result(poll_result, *arguments, timeout_seconds=60):
    """Calls `poll_result` until it returns something other than None."""
    deadline = time.monotonic() + timeout_seconds
    while (result := poll_result(*arguments)) is None and time.monotonic() < deadline:
        time.sleep(0.01)
    return result


def test_cached_job_raises_error_once_and_retries():
    job = CachedJob(mock.Mock(side_effect=[UserError("The disk is full."), "first", "second"]))
    with pytest.raises(UserError, match="disk is full"):
        wait_for_result(job.poll_result, 1)
    results = [wait_for_result(job.poll_result, version) for version in (1, 1, 2)]
    assert results == ["first", "first", "second"]


def test_get_duplicates_omits_deleted_replaced_and_linked_files(service):
    original_path = service.get_overview().root / "a.mp4"
    copy_path = original_path.with_name("copy.mp4")
    pairs = wait_for_result(service.get_duplicates)
    assert [(first.path, second.path) for first, second in pairs] == [("a.mp4", "copy.mp4")]
    for recreate_copy in (
        lambda: None,
        lambda: copy_path.write_text("other"),
        lambda: copy_path.symlink_to(original_path),
        lambda: copy_path.hardlink_to(original_path),
    ):
        copy_path.unlink(missing_ok=True)
        recreate_copy()
        assert service.get_duplicates() == []


def test_get_video_path_hashes_touched_file_once(service, monkeypatch):
    digest = service.get_overview().videos[0].digest
    file_digest_spy = mock.Mock(wraps=hashlib.file_digest)
    monkeypatch.setattr(hashlib, "file_digest", file_digest_spy)
    path = service.get_video_path(digest)
    path.chmod(0o600)
    os.utime(path, (1, 1))
    for _ in range(20):
        assert service.get_video_path(digest) == path
    assert file_digest_spy.call_count == 1


def test_label_export_round_trips_and_omits_replaced_files(service, tmp_path):
    overview = service.get_overview()
    with service.edit_labels() as label_store:
        label_store.set_labels(
            (service.resolve_time_range(schemas.TimeRange(video=video.digest)), LABELS_BY_PATH[video.path])
            for video in overview.videos
        )

    def export_and_read_labels():
        csv_text = format_csv(get_label_rows(service.get_suggestions(), include_suggested=True))
        assert not re.search('"[=-]', csv_text)  # No cell is a spreadsheet formula.
        (tmp_path / "labels.csv").write_text(csv_text, "utf-8-sig")
        config = load_config("linear", {"data.path": overview.root, "data.splits": tmp_path / "labels.csv"})
        return {entry.path: entry.label for entry in VideoCollection(config.data).get_catalog().entries}

    assert export_and_read_labels() == LABELS_BY_PATH | {"copy.mp4": "-ve"}
    for name in ("copy.mp4", "=b.mp4"):
        shutil.copy(overview.root / NON_UTF8_NAME, overview.root / name)
    assert export_and_read_labels() == {"a.mp4": "-ve", NON_UTF8_NAME: "'quoted"}


def test_excerpt_keys_match_stored_cache():
    assert get_excerpt_key(FrameFormat(0, 180), start=1.0, seconds=0) == "97d11badc75d9b64c354"
    assert get_excerpt_key(FrameFormat(12, 180), start=2.5, seconds=4.0) == "b0fa4ef4f090791e87a9"
