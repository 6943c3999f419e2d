import functools

import jax
import numpy as np
import pytest

from tcgl_jax import load_config
from tcgl_jax.models.end_to_end import compute_frame_set_maps
from tcgl_jax.tasks.networks import build_tcgl, get_pretraining_batch_shapes
from tcgl_jax.training.train_step import create_rngs, init_variables
from tests.models.random_arrays import make_random_variables
from tests.support import TINY_OVERRIDES, flatten_tree, make_seeded_clips

SECOND_PASS_OVERRIDES = {"loss.intra_reads_map": False, "clip.input": "motion"}
FRAME_SHAPE = (12, 12, 3)


def encode_in_train_mode(overrides, static_frame=None):
    """Returns the snippet features and the updated batch statistics, for random clips or for copies of one frame."""
    config = load_config("pretrain", TINY_OVERRIDES | {"loss.lambda_graph": 1} | overrides)
    model = build_tcgl(config)
    batch_shapes = get_pretraining_batch_shapes(config)
    variables = make_random_variables(jax.eval_shape(lambda: init_variables(model, 0, batch_shapes)))
    clips_shape = (*batch_shapes["clips"].shape[:-3], *FRAME_SHAPE)
    clips = make_seeded_clips(clips_shape) if static_frame is None else np.broadcast_to(static_frame, clips_shape)
    encode = functools.partial(model.apply, train=True, method="encode", mutable="batch_stats")
    return jax.jit(encode)(variables, clips, rngs=create_rngs(0))


def test_frame_set_pass_does_not_update_batch_statistics():
    features, batch_stats = encode_in_train_mode(SECOND_PASS_OVERRIDES)
    single_pass_features, expected_batch_stats = encode_in_train_mode(SECOND_PASS_OVERRIDES | {"loss.alpha": 0})
    assert features.frame_sets.shape == (4, 3, 2, 8)
    assert single_pass_features.frame_sets is None
    np.testing.assert_allclose(flatten_tree(batch_stats), flatten_tree(expected_batch_stats), rtol=1e-5, atol=1e-7)


def test_frame_sets_of_one_frame_have_distinct_features():
    features, _ = encode_in_train_mode(SECOND_PASS_OVERRIDES | {"sampling.frame_sets": 4})
    assert features.frame_sets.std(2).max() > 0.01


def test_encode_returns_finite_features_for_static_video():
    features, _ = encode_in_train_mode({}, static_frame=make_seeded_clips(FRAME_SHAPE))
    assert np.isfinite(flatten_tree(features)).all()


@pytest.mark.parametrize(
    ("frame_set_count", "expected"), [(1, [200.5]), (2, [200, 201]), (3, [100.5, 102.5, 104.5]), (4, [1, 4, 7, 10])]
)
def test_frame_set_maps_use_deepest_stage_with_divisible_length(frame_set_count, expected):
    stage_maps = [100 * stage + np.arange(length).reshape(1, -1, 1, 1, 1) for stage, length in enumerate((12, 6, 2))]
    np.testing.assert_allclose(compute_frame_set_maps(stage_maps, frame_set_count).ravel(), expected)
