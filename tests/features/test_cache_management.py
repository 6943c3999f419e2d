import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import tcgl_jax
from tcgl_jax import build_index, cli, embed, open_index
from tcgl_jax.data_pipelines.frame_cache.reader import compute_shard_name
from tcgl_jax.data_pipelines.frame_cache.shards import build_frame_cache
from tcgl_jax.data_pipelines.video.formats import FrameFormat, Segment
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.utils.files import get_cache_directory, write_json, write_text
from tests.support import FIXTURES_DIRECTORY


class CachedPaths(NamedTuple):
    features: Path
    thumbnail: Path
    shard: Path

    def count_existing(self):
        return sum(path.exists() for path in self)


def write_cached_video(path, content):
    """Writes a placeholder video, with cached features, a thumbnail and a frame cache shard."""
    write_text(path, content)
    cache_directory = get_cache_directory()
    digest = FeatureCache().get_digests(path).full_digest
    FeatureCache().get_namespace().put(digest, None, [(Segment(0, 0, 1, 25), {"features": np.ones((1, 1, 4))})])
    (features_path,) = cache_directory.glob(f"features-2/*/*/{digest}-*")

    thumbnail_path = cache_directory / "thumbnails" / digest[:2] / f"{digest}-0"
    write_text(thumbnail_path, "jpeg")

    shard_directory = cache_directory / "prepared" / compute_shard_name(path.parent, [path.name], FrameFormat())
    frame_format = {"frame_rate": 0.0, "short_side": 0, "squash_width": 0}
    manifest = {"root": str(path.parent), "frame_format": frame_format, "videos": [{"path": path.name, "frames": 0}]}
    write_json(shard_directory / "video_folder/1.0.0/manifest.json", manifest)
    return CachedPaths(features_path, thumbnail_path, shard_directory)


@pytest.mark.parametrize("has_mount_point", [False, True])
def test_prune_keeps_missing_videos_unless_directory_is_given(tmp_path, capsys, has_mount_point):
    names = ["drive/day/a.mp4", "drive2/a.mp4", "local/changed.mp4", "local/unchanged.mp4"]
    cached_videos = [write_cached_video(tmp_path / name, name) for name in names]
    for name in ("drive", "drive2"):
        (tmp_path / name).rename(tmp_path / f"unmounted_{name}")
    if has_mount_point:
        (tmp_path / "drive").mkdir()
    (tmp_path / "local/changed.mp4").write_text("other content")

    cli.main(["cache", "--prune"])
    assert [paths.count_existing() for paths in cached_videos] == [3, 3, 0, 3]
    assert "2 videos that this host cannot see" in capsys.readouterr().err
    cli.main(["cache", "--prune-missing", str(tmp_path / "drive"), "--json"])
    assert [paths.count_existing() for paths in cached_videos] == [0, 3, 0, 3]
    assert json.loads(capsys.readouterr().out)[0]["pruned_bytes"] > 0
    tcgl_jax.cache(prune_missing=tmp_path)
    assert [paths.count_existing() for paths in cached_videos] == [0, 0, 0, 3]


def test_prune_keeps_features_if_another_drive_has_same_path(tmp_path):
    cached_paths = write_cached_video(tmp_path / "card/C0001.MP4", "first card")
    (tmp_path / "card").rename(tmp_path / "unmounted")
    write_text(tmp_path / "card/C0001.MP4", "second card")
    tcgl_jax.cache(prune=True)
    assert cached_paths.features.exists()


def test_prune_keeps_features_of_copies_and_unrecognized_files(tmp_path):
    cached_paths = write_cached_video(tmp_path / "a.mp4", "content")
    FeatureCache().get_digests(shutil.copy(tmp_path / "a.mp4", tmp_path / "copy.mp4"))
    (tmp_path / "a.mp4").write_text("other content")
    unrecognized_path = get_cache_directory() / "thumbnails/holiday/a.jpg"
    write_text(unrecognized_path, "a user's file")
    tcgl_jax.cache(prune=True)
    assert cached_paths.features.exists()
    assert unrecognized_path.exists()


def test_prune_removes_only_unused_data(
    video_directory, tiny_overrides, tiny_hub_directory, tmp_path, encoded_videos, capsys
):
    encoder_source = tiny_hub_directory / "xclip"
    deleted_directory = (video_directory / "bob").rename(tmp_path / "deleted")
    for directory in (video_directory, deleted_directory):
        build_index(directory, tmp_path / f"{directory.name}.index", encoder_source)
        tcgl_jax.prepare(tcgl_jax.load_config("pretrain", tiny_overrides | {"data.path": directory, "data.cache": ""}))
    initial_bytes = {row.kind: row.bytes for row in tcgl_jax.cache()}
    assert not any(row.pruned_bytes for row in tcgl_jax.cache(prune=True))

    shutil.rmtree(deleted_directory)
    (video_directory / "hop/0004.mp4").touch()
    cli.main(["cache", "--prune-missing", str(deleted_directory), "--json"])
    rows_by_kind = {row["kind"]: row for row in json.loads(capsys.readouterr().out)}
    assert rows_by_kind["features"]["pruned_bytes"] == pytest.approx(initial_bytes["features"] / 5, rel=0.1)
    assert rows_by_kind["prepared videos"]["bytes"] == 0  # The only remaining shard contained the touched file.
    embed(video_directory, encoder_source)
    assert len(encoded_videos) == 10

    expected_hits = open_index(tmp_path / "videos.index").search(text="hop")
    shutil.rmtree(get_cache_directory())
    assert open_index(tmp_path / "videos.index").search(text="hop") == expected_hits
    assert build_index(video_directory, tmp_path / "videos.index").embedded == 0


@pytest.mark.slow
@pytest.mark.parametrize("file_pattern", ["manifest.json", "frames.bin", "*.tfrecord*"])
@pytest.mark.parametrize("is_zero_filled", [False, True])
def test_corrupt_shard_is_rebuilt_and_pruned(tmp_path, file_pattern, is_zero_filled):
    def prepare_video():
        return build_frame_cache(FIXTURES_DIRECTORY / "format_1/videos", ["a.mp4"], FrameFormat(), tmp_path)

    reader = prepare_video()
    expected_jpegs = reader.read_jpegs("a.mp4", np.arange(12))
    path = next(reader.shard_directories[0].glob(file_pattern))
    content = path.read_bytes()
    first_half = content[: len(content) // 2]
    path.write_bytes(first_half.ljust(len(content), b"\0") if is_zero_filled else first_half)

    assert prepare_video().read_jpegs("a.mp4", np.arange(12)) == expected_jpegs
    tcgl_jax.cache(prune=True, folder=tmp_path)
    assert [manifest.parent for manifest in tmp_path.rglob("manifest.json")] == prepare_video().shard_directories
