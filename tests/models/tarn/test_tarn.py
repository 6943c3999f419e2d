"""Tests of `FewShotTARN` and `ZeroShotTARN`."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, log_softmax

from tcgl_jax.classification.few_shot import FewShotMatcher
from tcgl_jax.classification.zero_shot import ZeroShotMatcher
from tcgl_jax.data_pipelines.sampling.episodes import pad_features
from tcgl_jax.models.tarn.few_shot import EmbeddedVideos, FewShotTARN
from tcgl_jax.models.tarn.layers import TARNConfig, compute_episode_metrics
from tcgl_jax.models.tarn.zero_shot import ZeroShotTARN
from tests.models import reference_tarn
from tests.support import flatten_tree

make_config = functools.partial(TARNConfig, hidden=4, semantic_hidden=6)

FEW_SHOT_CONFIGS = [
    *(make_config(comparison=comparison) for comparison in ("euccos", "mult", "subt", "nn", "submultnn")),
    make_config(matching="single"),
    make_config(embedding="frames"),
    make_config(embedding="frames", matching="single"),
]
ZERO_SHOT_CONFIGS = [
    make_config(),
    make_config(matching="attended"),
    make_config(matching="single"),
    make_config(comparison="nn"),
]
MODELS = {
    "few_shot": FewShotTARN(make_config()),
    "few_shot_correction": FewShotTARN(make_config(embedding="frames", corrects=True)),
    "zero_shot": ZeroShotTARN(make_config()),
}
# The video indices of one 2-way 2-shot episode. The first video of each class is its query.
EPISODES = np.arange(6).reshape(1, 2, 3)
CLASS_EMBEDDINGS = np.random.default_rng(1).standard_normal((6, 7)).astype(np.float32)


def make_videos(config, lengths=(3, 1, 4, 2, 4, 3)):
    """Returns random features [segments, frames, 5] for videos with the given numbers of segments."""
    frame_count = 2 if config.embedding == "frames" else 1
    return [
        np.random.default_rng(seed).standard_normal((length, frame_count, 5)).astype(np.float32)
        for seed, length in enumerate(lengths)
    ]


def make_batch(model, videos, padded_length=0):
    if isinstance(model, FewShotTARN):
        return pad_features(videos, EPISODES, padded_length)
    return pad_features(videos, EPISODES.reshape(1, 6), padded_length) | {"class_embeddings": CLASS_EMBEDDINGS[None]}


@functools.cache
def make_random_params(model):
    batch = make_batch(model, make_videos(model.config))
    abstract_variables = jax.eval_shape(lambda: model.init(jax.random.key(0), **batch, train=False))
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.normal(0, 0.6, x.shape).astype(np.float32), abstract_variables["params"])


@functools.partial(jax.jit, static_argnums=0)
def compute_loss(model, params, batch):
    return model.apply({"params": params}, **batch, train=True)["loss"]


@pytest.mark.parametrize(
    "config", FEW_SHOT_CONFIGS, ids=lambda config: f"{config.embedding}-{config.matching}-{config.comparison}"
)
def test_few_shot_tarn_matches_reference(config):
    model = FewShotTARN(config)
    videos = make_videos(config)
    params = make_random_params(model)
    query_indices, support_indices = EPISODES[0, :, 0], EPISODES[0, :, 1:]
    relations = np.zeros((2, 2, 2))
    for query, support_class, shot in np.ndindex(relations.shape):
        relations[query, support_class, shot] = reference_tarn.compute_few_shot_relation(
            params, config, videos[query_indices[query]], videos[support_indices[support_class, shot]]
        )

    (logits,) = FewShotMatcher(config, params, None).compute_episode_logits(videos, EPISODES)
    np.testing.assert_allclose(np.exp(logits), expit(relations).mean(-1), atol=1e-5)
    expected_loss = np.mean([reference_tarn.query_loss(row, label) for label, row in enumerate(relations)])
    assert compute_loss(model, params, make_batch(model, videos)) == pytest.approx(expected_loss, rel=1e-4)


@pytest.mark.parametrize("config", ZERO_SHOT_CONFIGS, ids=lambda config: f"{config.matching}-{config.comparison}")
def test_zero_shot_tarn_matches_reference(config):
    model = ZeroShotTARN(config)
    videos = make_videos(config)
    params = make_random_params(model)
    relations = np.zeros((len(videos), len(CLASS_EMBEDDINGS)))
    for video_index, class_index in np.ndindex(relations.shape):
        relations[video_index, class_index] = reference_tarn.compute_zero_shot_relation(
            params, config, videos[video_index], CLASS_EMBEDDINGS[class_index]
        )

    logits = ZeroShotMatcher(config, params, None).compute_class_logits(videos, CLASS_EMBEDDINGS, None)
    np.testing.assert_allclose(logits, relations, atol=1e-4)
    expected_loss = np.mean([reference_tarn.query_loss(row[:, None], label) for label, row in enumerate(relations)])
    assert compute_loss(model, params, make_batch(model, videos)) == pytest.approx(expected_loss, rel=1e-4)


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
@given(st.lists(st.integers(1, 4), min_size=6, max_size=6), st.sampled_from([0.0, -7e8, np.nan]))
def test_tarn_loss_is_independent_of_padding(model, lengths, padding_value):
    videos = make_videos(model.config, lengths)
    params = make_random_params(model)
    expected = float(compute_loss(model, params, make_batch(model, videos, padded_length=4)))
    batch = make_batch(model, videos, padded_length=7)
    batch["features"][np.arange(7) >= batch["lengths"][..., None]] = padding_value
    assert compute_loss(model, params, batch) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "model", [*MODELS.values(), FewShotTARN(make_config(matching="single"))], ids=[*MODELS, "few_shot_single"]
)
def test_tarn_gradients_are_finite_for_identical_or_zero_segments(model):
    compute_gradients = jax.jit(jax.grad(functools.partial(compute_loss, model)))
    one_segment_video = make_videos(model.config)[1]
    random_params = make_random_params(model)
    zero_params = jax.tree.map(np.zeros_like, random_params)
    for video, params in ((one_segment_video, random_params), (np.zeros_like(one_segment_video), zero_params)):
        gradients = compute_gradients(params, make_batch(model, [video] * 5 + [video.repeat(3, 0)]))
        assert np.isfinite(flatten_tree(gradients)).all()
        if isinstance(model, FewShotTARN) and "attention" in gradients:  # The softmax cancels the bias of Eq. 1.
            np.testing.assert_allclose(gradients["attention"]["bias"], 0, atol=1e-4)


def test_correction_is_initialized_to_prior():
    model = FewShotTARN(make_config(corrects=True))
    prior = np.float32([[[2, 0], [1, 0.5]]])
    batch = make_batch(model, make_videos(model.config)) | {"prior": prior}
    metrics, _ = jax.jit(lambda: model.init_with_output(jax.random.key(0), **batch, train=False))()
    assert metrics["loss"] == pytest.approx(-np.trace(log_softmax(prior[0], -1)) / 2, rel=1e-5)
    assert metrics["accuracy"] == 0.5
    correcting_relations = np.float32([[[[0], [0]], [[0], [3]]]])
    assert compute_episode_metrics(correcting_relations, prior)["accuracy"] == 1


def test_euccos_distance_uses_highest_matmul_precision():
    states = np.ones((1, 2, 3, 8), np.float32)
    videos = EmbeddedVideos(states, lengths=np.full((1, 2), 3), keys=2 * states)
    model = FewShotTARN(TARNConfig(hidden=4))
    jaxpr = jax.make_jaxpr(lambda x: model.init(jax.random.key(0), x, x, method="compute_relations"))(videos)
    matmuls = [equation for equation in jaxpr.eqns if equation.primitive.name == "dot_general"]
    # The first matmul gives the attention logits. The next three give the inner products for the distance.
    assert [matmul.params["precision"] for matmul in matmuls[1:4]] == [(jax.lax.Precision.HIGHEST,) * 2] * 3
