"""What decoder version 2 stored is reused, except for the files whose decoded pixels have changed."""

import contextlib
import json
import sqlite3

import numpy as np
import pytest

from tcgl_jax import build_index, load_encoder
from tcgl_jax.data_pipelines.frame_cache.shards import build_frame_cache
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.encoders.base import ClipSelection
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.features.extraction import ExtractionRequest
from tests.data_pipelines.media import encode_video, write_with_display_matrix, write_with_sei_rotation
from tests.support import FIXTURES_DIRECTORY, make_seeded_clips

ENCODER_PATH = FIXTURES_DIRECTORY / "format_1/export.safetensors"


@pytest.fixture
def video_directory(tmp_path):
    """Three videos, of which version 2 decoded only the second correctly in all cases."""
    directory = tmp_path / "videos"
    directory.mkdir()
    encode_video(directory / "alpha.mov", make_seeded_clips((20, 32, 32, 4)), "qtrle", "argb")
    write_with_display_matrix(directory / "mirrored.mp4", make_seeded_clips((20, 32, 32, 3)), -1, 0, 0, 1)
    write_with_sei_rotation(directory / "sei.mp4", make_seeded_clips((20, 32, 32, 3)))
    return directory


def test_only_affected_features_are_encoded_again(video_directory, tmp_path, monkeypatch):
    encoder = load_encoder(ENCODER_PATH)
    requests = [ExtractionRequest(path, 10.0) for path in sorted(video_directory.iterdir())]
    with monkeypatch.context() as patch:
        patch.setattr("tcgl_jax.features.extractor.DECODER_VERSION", 2)
        version_2_results = dict(encoder.extract(requests, ClipSelection(), FeatureCache(tmp_path)))
    results = dict(encoder.extract(requests, ClipSelection(), FeatureCache(tmp_path)))
    assert [results[index][0].is_newly_encoded for index in range(3)] == [True, False, True]
    np.testing.assert_allclose(results[1][0].features, version_2_results[1][0].features, rtol=1e-6)


def test_only_affected_index_rows_are_embedded_again(video_directory, tmp_path, monkeypatch):
    index_directory = tmp_path / "index"
    build_index(video_directory, index_directory, ENCODER_PATH)
    with contextlib.closing(sqlite3.connect(index_directory / "index.sqlite")) as database, database:
        database.execute("UPDATE videos SET reading = 2")  # This column holds the decoder version.
    monkeypatch.setattr("tcgl_jax.index.building.FeatureCache", lambda: FeatureCache(tmp_path / "empty_cache"))
    assert [build_index(video_directory, index_directory).embedded for _ in range(2)] == [2, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "is_reused"), [("mirrored.mp4", True), ("sei.mp4", True), ("alpha.mov", False)])
def test_only_affected_prepared_videos_are_rebuilt(video_directory, tmp_path, name, is_reused):
    def prepare_video():
        return build_frame_cache(video_directory, [name], FrameFormat(), tmp_path).shard_directories

    (shard_directory,) = prepare_video()
    manifest_path = shard_directory / "manifest.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"reading": 2}))
    assert (prepare_video() == [shard_directory]) == is_reused
