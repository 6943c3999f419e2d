"""A backbone encodes a video once, whether evaluation or a command asks first."""

import dataclasses
from unittest import mock

import numpy as np
import pytest

from tcgl_jax import build_index, embed, load_config, load_encoder
from tcgl_jax.data_pipelines.datasets.collection import VideoCollection
from tcgl_jax.data_pipelines.datasets.dataset import Dataset
from tcgl_jax.data_pipelines.frame_cache.preparation import load_prepared_dataset
from tcgl_jax.data_pipelines.frame_cache.reader import FrameCacheReader
from tcgl_jax.data_pipelines.input_pipeline import InputPipeline
from tcgl_jax.data_pipelines.sampling.examples import create_evaluation_examples
from tcgl_jax.encoders.backbone import BackboneEncoder
from tcgl_jax.encoders.base import DEFAULT_CLIP_COUNT, ClipSelection
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.features.extraction import ExtractionRequest
from tcgl_jax.features.prepared_features import embed_prepared_videos
from tests.support import run_config


@dataclasses.dataclass
class Evaluation:
    """Embeds the prepared test videos of the tiny dataset, and records which of them it had to load."""

    encoder: BackboneEncoder
    dataset: Dataset
    reader: FrameCacheReader
    loaded_videos: list = dataclasses.field(default_factory=list)

    @property
    def videos(self):
        return self.dataset.test[:2]

    @property
    def paths(self):
        return [self.dataset.root / video.path for video in self.videos]

    def load_batches(self, videos):
        self.loaded_videos += videos
        examples = create_evaluation_examples(videos, self.encoder.spec.clip, DEFAULT_CLIP_COUNT)
        return InputPipeline(self.reader, examples).iterate_batches

    def embed_videos(self, videos):
        (embeddings,) = embed_prepared_videos(
            [self.encoder],
            videos,
            root=self.dataset.root,
            feature_cache=FeatureCache(),
            load_batches=self.load_batches,
            clip_count=DEFAULT_CLIP_COUNT,
            batch_size=2,
        )
        return embeddings


@pytest.fixture
def evaluation(tiny_overrides, pretrained_run):
    encoder = load_encoder(pretrained_run)
    collection = VideoCollection(load_config("retrieval", tiny_overrides).data)
    dataset, reader = load_prepared_dataset(collection, collection.get_split_catalog(1), encoder.spec.clip.frame_format)
    return Evaluation(encoder, dataset, reader)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def test_repeated_evaluation_encodes_nothing(tiny_overrides, pretrained_run, tmp_path):
    expected_results = run_config("retrieval", tiny_overrides, tmp_path / "a", encoder=pretrained_run)
    with mock.patch("tcgl_jax.features.prepared_features.map_over_examples", side_effect=AssertionError):
        assert run_config("retrieval", tiny_overrides, tmp_path / "b", encoder=pretrained_run) == expected_results


def test_commands_reuse_evaluation_features_with_exact_times(evaluation, encoded_videos):
    evaluation.embed_videos(evaluation.videos)
    requests = [ExtractionRequest(evaluation.paths[0]), ExtractionRequest(evaluation.paths[1], segmentation=10.0)]
    results = dict(evaluation.encoder.extract(requests, ClipSelection(), FeatureCache()))
    assert not encoded_videos

    for index, (expected,) in evaluation.encoder.extract(requests, ClipSelection(), FeatureCache(is_enabled=False)):
        (actual,) = results[index]
        assert actual.segment == expected.segment
        assert_close(actual.features, expected.features)


def test_evaluation_reuses_command_features(evaluation):
    expected = evaluation.encoder.embed_videos(evaluation.paths)
    np.testing.assert_array_equal(evaluation.embed_videos(evaluation.videos), expected)
    assert not evaluation.loaded_videos


def test_partial_video_is_not_confused_with_whole_file(evaluation, encoded_videos):
    halves = [dataclasses.replace(video, frame_count=video.frame_count // 2) for video in evaluation.videos]
    evaluation.encoder.embed_videos(evaluation.paths[:1])
    evaluation.embed_videos(halves)
    assert evaluation.loaded_videos == halves
    evaluation.encoder.embed_videos(evaluation.paths)
    assert encoded_videos == evaluation.paths


@pytest.mark.slow
def test_embed_and_index_encode_nothing_after_retrieval_run(video_directory, pretrained_run, tmp_path, encoded_videos):
    overrides = {"data.path": video_directory, "data.test_fraction": 0.5, "data.validation_fraction": 0}
    run_config("retrieval", overrides, tmp_path / "run", encoder=pretrained_run)
    assert len(embed(video_directory, pretrained_run).embeddings) == 10
    build_index(video_directory, tmp_path / "index", pretrained_run)
    assert not encoded_videos
