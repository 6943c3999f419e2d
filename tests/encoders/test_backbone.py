import itertools

import numpy as np
import pytest

from tcgl_jax import UserError, explain, load_config, load_encoder
from tcgl_jax.data_pipelines.datasets.collection import VideoCollection
from tcgl_jax.data_pipelines.frame_cache.preparation import load_prepared_dataset
from tcgl_jax.data_pipelines.video.synthetic import MOTIONS, render_motion
from tcgl_jax.data_pipelines.video.writing import write_video
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.runtime.batching import compute_balanced_batch_size
from tcgl_jax.tasks.experiment import Experiment
from tcgl_jax.utils.arrays import l2_normalize
from tests.support import make_seeded_clips


@pytest.fixture(scope="module")
def encoder(pretrained_run):
    return load_encoder(pretrained_run)


def test_embed_clips_is_independent_of_batch_and_rejects_floats(encoder):
    clips = make_seeded_clips((35, 4, 12, 12, 3))
    np.testing.assert_allclose(encoder.embed_clips(clips)[33:], encoder.embed_clips(clips[33:]), atol=1e-5)
    with pytest.raises(UserError, match="uint8"):
        encoder.embed_clips(clips / 255)


@pytest.mark.parametrize(
    ("clip_count", "frame_size", "expected_batch_size"), [(1, 32, 1), (200, 32, 20), (23, 64, 12), (3, 512, 1)]
)
def test_embed_clips_batch_size_minimizes_padding(clip_count, frame_size, expected_batch_size):
    assert compute_balanced_batch_size(clip_count, 8 * frame_size**2) == expected_batch_size


def test_embed_videos_matches_evaluation_on_prepared_frames(encoder, tiny_overrides, tmp_path):
    config = load_config("retrieval", tiny_overrides)
    collection = VideoCollection(config.data)
    dataset, frames = load_prepared_dataset(collection, collection.get_split_catalog(1), encoder.spec.clip.frame_format)
    experiment = Experiment(config, tmp_path, dataset, encoder, {}, FeatureCache(), frames)
    expected = experiment.embed_videos(encoder, dataset.test, 2)
    actual = encoder.embed_videos([dataset.root / video.path for video in dataset.test], clips=2)
    np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max() + 1e-5)


def test_static_video_has_zero_embedding_and_zero_activation_map(encoder, tmp_path):
    path = tmp_path / "static.mp4"
    write_video(path, np.broadcast_to(make_seeded_clips((48, 64, 3)), (30, 48, 64, 3)), 25)
    assert not encoder.embed_videos([path], clips=2).any()
    assert not explain(encoder, path).heat.any()


@pytest.mark.slow
def test_embed_videos_is_invariant_to_frame_rate(quickstart_run, tmp_path):
    paths_by_rate = {25: [], 60: []}
    for frame_rate, motion in itertools.product(paths_by_rate, MOTIONS):
        path = tmp_path / f"{frame_rate}{motion}.mp4"
        write_video(path, render_motion(motion, np.random.default_rng(7), frame_rate)[0], frame_rate)
        paths_by_rate[frame_rate].append(path)
    for source in (quickstart_run, "xclip"):
        encoder = load_encoder(source)
        embeddings_25, embeddings_60 = (l2_normalize(encoder.embed_videos(paths)) for paths in paths_by_rate.values())
        min_cosine = np.diag(embeddings_25 @ embeddings_60.T).min()
        print(f"The lowest cosine similarity is {min_cosine:.3f}.")
        assert min_cosine >= 0.95
