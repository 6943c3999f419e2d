"""Tests that data stored by earlier decoder versions is reused, except for the files that they decoded incorrectly."""

import contextlib
import json
import shutil
import sqlite3

import numpy as np
import pytest
from PIL import Image

from tcgl_jax import build_index, load_encoder, open_index
from tcgl_jax.data_pipelines.datasets.catalog import WHOLE_FILE
from tcgl_jax.data_pipelines.frame_cache.shards import build_frame_cache
from tcgl_jax.data_pipelines.video.decoder_migration import DecoderFault, find_decoder_faults
from tcgl_jax.data_pipelines.video.file_identity import compute_full_digest, get_file_state
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.encoders.base import ClipSelection
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.features.extraction import ExtractionRequest
from tcgl_jax.utils.files import compute_fingerprint
from tests.data_pipelines.media import (
    encode_video,
    make_numbered_frames,
    write_with_color_tags,
    write_with_delayed_start,
    write_with_display_matrix,
    write_with_sei_rotation,
)
from tests.support import FIXTURES_DIRECTORY, make_seeded_clips


@pytest.fixture
def videos(tmp_path):
    """A directory with one video that decoder version 1 decoded correctly, and one that it did not mirror."""
    directory = tmp_path / "videos"
    directory.mkdir()
    frames = make_seeded_clips((20, 32, 32, 3))
    encode_video(directory / "plain.mp4", frames)
    write_with_display_matrix(directory / "mirrored.mp4", frames, -1, 0, 0, 1)
    return directory


def test_find_decoder_faults_of_version_1(videos):
    frames = make_numbered_frames(range(50))
    closed_gop_options = {"bf": "2", "flags": "+cgop", "sc_threshold": "1000000000"}
    open_gop = "keyint=24:bframes=3:b-adapt=0:scenecut=0:open-gop=1"
    (videos / "photos").mkdir()
    for name in ("IMG_0001.JPG", "IMG_0002.JPG"):
        Image.new("RGB", (8, 8)).save(videos / "photos" / name)
    expected = {
        videos / "plain.mp4": DecoderFault.NONE,
        write_with_display_matrix(videos / "rotated.mp4", frames, 0, 1, -1, 0): DecoderFault.NONE,
        encode_video(videos / "a.avi", frames, "mpeg4", codec_options=closed_gop_options): DecoderFault.NONE,
        videos / "mirrored.mp4": DecoderFault.ALWAYS,
        videos / "photos": DecoderFault.ALWAYS,
        write_with_delayed_start(videos / "late.mp4", frames, 1): DecoderFault.ALWAYS,
        write_with_color_tags(videos / "hdr.mkv", np.zeros((3, 8, 8)), 9, 18, 9): DecoderFault.ALWAYS,
        encode_video(
            videos / "interlaced.mpg", frames, "mpeg2video", codec_options={"flags": "+ildct"}
        ): DecoderFault.ALWAYS,
        encode_video(videos / "open.mp4", frames, codec_options={"x264-params": open_gop}): DecoderFault.AFTER_SEEK,
        encode_video(videos / "sparse.mp4", frames[:3], timestamps=[0, 0.04, 9]): DecoderFault.WHEN_RESAMPLED
        | DecoderFault.AFTER_SEEK,
    }
    assert dict(zip(expected, find_decoder_faults(list(expected)), strict=True)) == expected


def test_find_decoder_faults_of_version_2(videos):
    opaque = np.full((8, 16, 16, 4), 255, np.uint8)
    transparent = opaque.copy()
    transparent[-1, :8, :, 3] = 0
    expected = {
        videos / "plain.mp4": DecoderFault.NONE,
        videos / "mirrored.mp4": DecoderFault.NONE,
        encode_video(videos / "opaque.mov", opaque, "qtrle", "argb"): DecoderFault.NONE,
        encode_video(videos / "transparent.mov", transparent, "qtrle", "argb"): DecoderFault.ALWAYS,
        encode_video(videos / "transparent.webm", transparent, "libvpx-vp9", "yuva420p"): DecoderFault.ALWAYS,
        write_with_sei_rotation(videos / "sei.mp4", make_numbered_frames(range(30))): DecoderFault.WITHOUT_FIRST_FRAME,
    }
    assert (
        dict(zip(expected, find_decoder_faults(list(expected), decoder_versions=[2] * len(expected)), strict=True))
        == expected
    )


def test_format_1_index_excludes_misdecoded_videos(videos, tmp_path):
    index_directory = shutil.copytree(FIXTURES_DIRECTORY / "format_1/index", tmp_path / "index")
    with contextlib.closing(sqlite3.connect(index_directory / "index.sqlite")) as database, database:
        database.execute("UPDATE settings SET json = json_set(json, '$.root', ?)", [str(videos)])
        for file in videos.iterdir():
            row = file.name.encode(), json.dumps(get_file_state(file)), compute_full_digest(file)
            database.execute("INSERT INTO files SELECT ?, ?, ?, times, vectors FROM files LIMIT 1", row)
    assert [hit.path for hit in open_index(index_directory).search(videos / "plain.mp4")] == [str(videos / "plain.mp4")]
    assert [build_index(videos, index_directory).embedded for _ in range(2)] == [1, 0]
    assert len(open_index(index_directory).search(videos / "mirrored.mp4")) == 2


def test_read_only_format_1_index_opens_unchanged(tmp_path, monkeypatch):
    index_directory = shutil.copytree(FIXTURES_DIRECTORY / "format_1/index", tmp_path / "index")
    video = FIXTURES_DIRECTORY / "format_1/videos/a.mp4"
    with contextlib.closing(sqlite3.connect(index_directory / "index.sqlite")) as database, database:
        database.execute("UPDATE settings SET json = json_set(json, '$.root', ?)", [str(video.parent)])
    content = (index_directory / "index.sqlite").read_bytes()
    monkeypatch.setattr(
        "os.access", lambda path, mode, **_: path != index_directory
    )  # File permissions do not apply to root.
    assert open_index(index_directory).search(video)[0].score == pytest.approx(1, abs=1e-4)
    assert (index_directory / "index.sqlite").read_bytes() == content


@pytest.mark.parametrize(("names", "is_reused"), [(["plain.mp4"], True), (["plain.mp4", "mirrored.mp4"], False)])
def test_shard_of_decoder_version_1_is_rebuilt_only_if_misdecoded(videos, tmp_path, names, is_reused):
    def build_shard():
        (shard,) = build_frame_cache(videos, names, FrameFormat(), tmp_path).shard_directories
        return shard

    original_shard = build_shard()
    manifest = json.loads((original_shard / "manifest.json").read_text())
    del manifest["reading"]  # Decoder version 1 did not record its version.
    (original_shard / "manifest.json").write_text(json.dumps(manifest))

    migrated_shard = build_shard()
    assert (migrated_shard == original_shard) == is_reused
    assert build_shard() == migrated_shard


def test_format_1_features_are_reused_unless_misdecoded(videos, tmp_path):
    encoder = load_encoder(FIXTURES_DIRECTORY / "format_1/export.safetensors")
    (stored_entry,) = FIXTURES_DIRECTORY.glob("format_1/features/*/*.npz")
    namespace_directory = tmp_path / "features" / stored_entry.parent.name
    namespace_directory.mkdir(parents=True)
    paths = [videos / "plain.mp4", videos / "mirrored.mp4"]
    for path in paths:  # Format 1 named each entry after the path and state of its video.
        entry_name = compute_fingerprint([str(path), get_file_state(path), WHOLE_FILE])
        shutil.copy(stored_entry, namespace_directory / f"{entry_name}.npz")

    requests = [ExtractionRequest(path) for path in paths]
    results = dict(encoder.extract(requests, ClipSelection(), FeatureCache(tmp_path)))

    stored_features = np.load(stored_entry)["features"]
    assert np.allclose(results[0][0].features, stored_features, rtol=1e-3)
    assert not np.allclose(results[1][0].features, stored_features, rtol=1e-3)
