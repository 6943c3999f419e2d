"""Keys and columns that users have stored. Each expected value is the output of release 0.2.0, and must not change."""

import dataclasses
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy

from tcgl_jax import Cached, Checked, Hit, IndexUpdate, Prediction, load_encoder
from tcgl_jax.classification import serialization
from tcgl_jax.cli import output_rows
from tcgl_jax.cli.arguments import create_parser
from tcgl_jax.cli.commands import COMMANDS
from tcgl_jax.data_pipelines.datasets.catalog import WHOLE_FILE, TimeRange
from tcgl_jax.data_pipelines.frame_cache.reader import PreparedVideo, compute_shard_name
from tcgl_jax.data_pipelines.sampling.specs import (
    ClipSamplingSpec,
    JpegSamplingSpec,
    MultiClipSampler,
    TiledSamplingSpec,
    UniformSampler,
    WindowSampler,
)
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.encoders.base import ClipSelection
from tcgl_jax.encoders.serialization.export_format import read_export
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.features.cache_keys import format_sampling_key, get_format_1_segmentation_key, get_segmentation_key
from tcgl_jax.features.extraction import ExtractionRequest
from tcgl_jax.utils.files import compute_fingerprint
from tests.support import FIXTURES_DIRECTORY

SAMPLING_KEYS = {
    JpegSamplingSpec(FrameFormat(12.5, 14, 0), 12, MultiClipSampler(4, 10)): (
        "PreparedReading(frame_format=FrameFormat(frame_rate=12.5, short_side=14, squash_width=0), size=12, "
        "sampler=EvenClips(frames=4, count=10), corner=None)"
    ),
    ClipSamplingSpec(FrameFormat(0, 128, 171), 112, WindowSampler(16, 8), (8, 30)): (
        "Reading(frame_format=FrameFormat(frame_rate=0, short_side=128, squash_width=171), size=112, "
        "sampler=Windows(frames=16, most=8, stride=1), corner=(8, 30))"
    ),
    ClipSamplingSpec(FrameFormat(short_side=224), 224, WindowSampler(16, 8, 3)): (
        "Reading(frame_format=FrameFormat(frame_rate=0.0, short_side=224, squash_width=0), size=224, "
        "sampler=Windows(frames=16, most=8, stride=3), corner=None)"
    ),
    TiledSamplingSpec(FrameFormat(short_side=224), 224, UniformSampler(8, 10)): (
        "WholeReading(frame_format=FrameFormat(frame_rate=0.0, short_side=224, squash_width=0), size=224, "
        "sampler=Spread(frames=8, most=10, window_seconds=10.0), corner=None)"
    ),
}


def generate_variants(instance):
    """Yields copies of a nested dataclass that each differ from it in one field."""
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name)
        variants = generate_variants(value) if dataclasses.is_dataclass(value) else [777]
        yield from (dataclasses.replace(instance, **{field.name: variant}) for variant in variants)


@pytest.mark.parametrize(("sampling_spec", "expected_key"), SAMPLING_KEYS.items())
def test_sampling_keys_are_pinned_and_cover_every_field(sampling_spec, expected_key):
    assert format_sampling_key(sampling_spec) == expected_key
    assert [
        variant for variant in generate_variants(sampling_spec) if format_sampling_key(variant) == expected_key
    ] == []


def test_segmentation_keys_and_shard_names_are_pinned():
    segmentations = [WHOLE_FILE, TimeRange(1, 2.5, True), 10]
    assert [compute_fingerprint(get_segmentation_key(value)) for value in segmentations] == [
        "ffd45de21e1dbcb85c6c",
        "ae5ee2dcd325f00402ae",
        "f1e42019aecc858ffbcc",
    ]
    assert [compute_fingerprint(get_format_1_segmentation_key(value)) for value in segmentations] == [
        "bf6f5c49ac5dc8867554",
        "076793a5cb56358aba51",
        "4a44dc15364204a80fe8",
    ]
    assert compute_shard_name(Path("/absent"), ["a.mp4"], FrameFormat(12.5, 14, 0)) == "1b4672ec682a3ba791ee"


def test_format_2_features_are_read_without_encoding(tmp_path):
    shutil.copytree(FIXTURES_DIRECTORY / "format_2/features-2", tmp_path / "features-2")
    encoder = load_encoder(FIXTURES_DIRECTORY / "format_1/export.safetensors", "float32")
    assert encoder.identity == "43f3384c0f99fcaf616e"
    requests = [ExtractionRequest(FIXTURES_DIRECTORY / "format_1/videos/a.mp4")]
    with mock.patch("tcgl_jax.features.extraction.encode_jobs", side_effect=AssertionError):
        ((_, (result,)),) = encoder.extract(requests, ClipSelection(), FeatureCache(tmp_path))
    tensors = safetensors.numpy.load_file(next((FIXTURES_DIRECTORY / "format_2").glob("features-2/*/7c/*")))
    np.testing.assert_allclose(result.features, tensors["features"] * tensors["features.factors"], rtol=1e-4)
    assert (result.segment.start, result.segment.end, result.segment.frame_count) == (0, pytest.approx(0.44), 6)


def test_manifest_columns_are_pinned():
    video = PreparedVideo("a.mp4", 3, 5.0, 8, 11, "f7cd", "error", "damage", ((1, 0.5),))
    assert json.dumps(video.to_manifest()) == (
        '{"path": "a.mp4", "frames": 3, "frame_rate": 5.0, "height": 8, "width": 11, "digest": "f7cd", '
        '"error": "error", "damage": "damage", "marks": [[1, 0.5]]}'
    )
    assert PreparedVideo.from_manifest(video.to_manifest()) == video


def test_matcher_round_trip_preserves_stored_names(tmp_path):
    run_directory = FIXTURES_DIRECTORY / "format_1/few_shot"
    serialization.save_matcher(tmp_path, *serialization.load_matcher(run_directory))
    arrays, metadata = read_export(tmp_path / "matcher.safetensors")
    expected_arrays, expected_metadata = read_export(run_directory / "matcher.safetensors")
    assert arrays["start"].keys() == expected_arrays["start"].keys()
    assert {name: metadata[name] for name in expected_metadata} == expected_metadata
    for cls, attributes in serialization._STORED_FIELDS.items():
        assert list(attributes.values()) == [field.name for field in dataclasses.fields(cls)]
    ridge_fields = serialization._STORED_FIELDS[serialization.RidgeClassifier]
    assert " ".join(ridge_fields) == "centre vector_centre to_vectors to_features mix scale"


def test_command_names_are_pinned():
    expected = "check embed index search classify adapt serve explain preview prepare cache export import".split()
    assert set(expected) <= set(COMMANDS)
    assert set(COMMANDS) == set(create_parser()._subparsers._group_actions[0].choices)


def test_output_columns_are_pinned():
    hit = Hit("a.mp4", 1, 0, 1)
    rows = [
        output_rows.serialize_checked(Checked("a.mp4")),
        output_rows.serialize_index_update(IndexUpdate(0, 0, 0, 0, {}, 0)),
        output_rows.serialize_hit(hit),
        output_rows.serialize_duplicate_pair(hit, hit),
        output_rows.serialize_prediction(Prediction("a.mp4"), include_times=True),
        output_rows.serialize_cached(Cached("features", 0, 0)),
    ]
    assert [" ".join(row) for row in rows] == [
        "path frames height width seconds error damage",
        "embedded unchanged removed segments unreadable absent",
        "path score start end",
        "path score start end other_path other_start other_end",
        "path label score start end error runner_up runner_up_score",
        "kind bytes pruned_bytes",
    ]
