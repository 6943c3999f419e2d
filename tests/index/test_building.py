import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import filelock
import pytest

from tcgl_jax import UserError, build_index, check, load_encoder, open_index, write_video
from tcgl_jax.index.database import open_database
from tcgl_jax.utils.arrays import l2_normalize
from tests.data_pipelines.media import encode_video
from tests.support import FIXTURES_DIRECTORY, REPOSITORY_ROOT, make_seeded_clips


class Counts(NamedTuple):
    """The counts of an `IndexUpdate`."""

    embedded: int = 0
    unchanged: int = 0
    removed: int = 0
    segments: int = 0


def get_counts(update):
    return Counts(update.embedded, update.unchanged, update.removed, update.segments)


def write_noise_video(path):
    write_video(path, make_seeded_clips((20, 16, 16, 3)), 25)


def search_all(index_directory, query):
    return open_index(index_directory).search(query, k=99)


@pytest.fixture
def index_directory(tmp_path):
    return tmp_path / "index"


def test_update_embeds_only_changed_files(video_directory, index_directory, pretrained_run, tmp_path):
    query = shutil.copy(video_directory / "bob/0000.mp4", tmp_path)
    assert get_counts(build_index(video_directory, index_directory, pretrained_run)) == Counts(embedded=10, segments=10)
    (video_directory / "bob/0000.mp4").unlink()
    write_noise_video(video_directory / "bob/0000.mp4")
    (video_directory / "hop/0004.mp4").unlink()
    (video_directory / "sway/0001.mp4").rename(video_directory / "renamed.mp4")
    (video_directory / "sway/0007.mp4").touch()
    (video_directory / "empty.mp4").touch()
    assert len(search_all(index_directory, query)) == 7  # The replaced, deleted and renamed files are skipped.

    update = build_index(video_directory, index_directory)
    assert get_counts(update) == Counts(embedded=1, unchanged=8, segments=9)
    assert update.unreadable == {"empty.mp4": "the file is empty"}
    assert update.absent == 1
    build_index(video_directory, tmp_path / "rebuilt", pretrained_run)
    assert search_all(index_directory, query) == search_all(tmp_path / "rebuilt", query)

    moved_directory = video_directory.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="are gone"):
        open_index(index_directory)
    assert get_counts(build_index(moved_directory, index_directory)) == Counts(unchanged=9, segments=9)
    update = build_index(moved_directory, index_directory, prune=True)
    assert get_counts(update) == Counts(unchanged=9, removed=1, segments=9)
    with open_database(index_directory) as database:
        assert len(database.list_rows()) == 9


def test_update_keeps_vectors_of_absent_files(video_directory, index_directory, pretrained_run, tmp_path):
    query = shutil.copy(video_directory / "bob/0000.mp4", tmp_path)
    mount_point = (video_directory / "bob").rename(tmp_path / "mount_point")
    (video_directory / "bob").symlink_to(mount_point)
    build_index(video_directory, index_directory, pretrained_run)
    expected_hits = search_all(index_directory, query)

    unmounted_directory = mount_point.rename(tmp_path / "unmounted")
    update = build_index(video_directory, index_directory, prune=True)
    assert get_counts(update) == Counts(unchanged=8, segments=8)
    assert (update.absent, list(update.unreadable)) == (2, ["bob"])
    assert len(search_all(index_directory, query)) == 8
    mount_point.mkdir()  # A mount point without its disk is an empty directory.
    shutil.copy(query, video_directory / "copy.mp4")
    assert get_counts(build_index(video_directory, index_directory)) == Counts(unchanged=9, segments=9)

    mount_point.rmdir()
    unmounted_directory.rename(mount_point)
    (video_directory / "copy.mp4").unlink()
    assert get_counts(build_index(video_directory, index_directory)) == Counts(unchanged=10, segments=10)
    assert search_all(index_directory, query) == expected_hits


def test_update_keeps_vectors_of_temporarily_replaced_file(video_directory, index_directory, pretrained_run):
    path = video_directory / "bob/0000.mp4"
    build_index(video_directory, index_directory, pretrained_run)
    original_content = path.read_bytes()
    path.write_bytes(b"")
    assert get_counts(build_index(video_directory, index_directory)) == Counts(unchanged=9, segments=9)
    write_noise_video(path)
    assert get_counts(build_index(video_directory, index_directory)) == Counts(embedded=1, unchanged=9, segments=10)
    path.write_bytes(original_content)
    assert get_counts(build_index(video_directory, index_directory)) == Counts(unchanged=10, segments=10)
    assert open_index(index_directory).search(path)[0].score == pytest.approx(1, abs=2e-5)


def test_update_rejects_unrelated_directory(video_directory, index_directory, pretrained_run, tmp_path):
    build_index(video_directory, index_directory, pretrained_run)
    other_directory = tmp_path / "other"
    write_noise_video(other_directory / "bob/0000.mp4")
    moved_directory = video_directory.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="none of its videos"):
        build_index(other_directory, index_directory)

    # With one indexed video in it, it could be the indexed directory after a move.
    shutil.copy(moved_directory / "hop/0004.mp4", other_directory)
    assert get_counts(build_index(other_directory, index_directory)) == Counts(embedded=1, unchanged=1, segments=2)
    moved_directory.rename(video_directory)
    assert get_counts(build_index(video_directory, index_directory)) == Counts(unchanged=10, segments=10)


def test_update_keeps_dtype_of_index(video_directory, index_directory, tiny_hub_directory):
    encoder_path = tiny_hub_directory / "xclip"
    bfloat16_encoder = load_encoder(encoder_path, "bfloat16")
    indexed_directory = video_directory / "bob"
    build_index(indexed_directory, index_directory, bfloat16_encoder)
    with pytest.raises(UserError, match="computed in bfloat16"):
        build_index(indexed_directory, index_directory, load_encoder(encoder_path, "float32"))
    for new_video, encoder in (("hop/0004.mp4", None), ("sway/0001.mp4", encoder_path)):
        shutil.copy(video_directory / new_video, indexed_directory)
        assert build_index(indexed_directory, index_directory, encoder).embedded == 1

    index = open_index(index_directory)
    embeddings = l2_normalize(bfloat16_encoder.embed_videos(sorted(indexed_directory.glob("*"))))
    assert [index.nearest(embedding)[0].score for embedding in embeddings] == pytest.approx([1] * 4, abs=1e-5)
    assert index.encoder.compute_dtype.name == "bfloat16"


def test_index_keeps_encoder_copy_and_rejects_conflicting_arguments(
    video_directory, index_directory, pretrained_run, tiny_hub_directory, tmp_path
):
    run_directory = shutil.copytree(pretrained_run, tmp_path / "run")
    build_index(video_directory, index_directory, run_directory)
    shutil.rmtree(run_directory)
    assert open_index(index_directory).search(video_directory / "bob/0000.mp4")[0].score == pytest.approx(1, abs=2e-5)

    with pytest.raises(UserError, match="another encoder"):
        build_index(video_directory, index_directory, tiny_hub_directory / "xclip")
    with pytest.raises(UserError, match="segments of 10 s"):
        build_index(video_directory, index_directory, segment_seconds=5)
    with pytest.raises(UserError, match="made with the directory"):
        build_index(video_directory / "bob", index_directory)
    with pytest.raises(UserError, match="not an index"):
        build_index(video_directory, video_directory, pretrained_run)
    with filelock.FileLock(index_directory / ".lock"), pytest.raises(UserError, match="Another process"):
        build_index(video_directory, index_directory)
    with pytest.raises(UserError, match="made with siglip2 or xclip"):
        open_index(index_directory).search(text="a spot")
    assert len(open_index(index_directory).list_videos()) == 10


def test_index_stores_exclude_patterns(index_directory, tmp_path):
    def list_indexed_names():
        return sorted(path.name for path in open_index(index_directory).list_videos())

    directory = tmp_path / "videos"
    (directory / "old").mkdir(parents=True)
    for frame_count, name in enumerate(("a.mp4", "a_proxy.mp4", "old/b.mp4"), start=20):
        encode_video(directory / name, make_seeded_clips((frame_count, 32, 32, 3)))
    build_index(directory, index_directory, FIXTURES_DIRECTORY / "format_1/export.safetensors")
    assert [Path(row.path).name for row in check(index_directory, exclude="a*")] == ["b.mp4"]
    for exclude in ("old", None):
        build_index(directory, index_directory, exclude=exclude)
        assert list_indexed_names() == ["a.mp4", "a_proxy.mp4"]
    assert build_index(directory, index_directory, exclude="").embedded == 0
    assert list_indexed_names() == ["a.mp4", "a_proxy.mp4", "b.mp4"]


def has_committed_videos(index_directory):
    try:
        return bool(open_index(index_directory).list_videos())
    except UserError:
        return False


@pytest.mark.slow
def test_killed_update_keeps_committed_videos(tiny_overrides, index_directory, pretrained_run, tmp_path):
    directory = tmp_path / "videos"
    for copy_index in range(20):
        for path in shutil.copytree(tiny_overrides["data.path"], directory / str(copy_index)).glob("*/*"):
            path.write_bytes(path.read_bytes() + bytes(copy_index))  # A byte-identical copy would not be embedded.
    arguments = ["index", directory, "--out", index_directory, "--encoder", pretrained_run]
    with subprocess.Popen([sys.executable, "-m", "tcgl_jax.cli", *arguments], cwd=REPOSITORY_ROOT) as process:
        while process.poll() is None and not has_committed_videos(index_directory):
            time.sleep(0.05)
        os.kill(process.pid, signal.SIGKILL)
    update = build_index(directory, index_directory)
    assert 0 < update.unchanged < update.segments == 1200
