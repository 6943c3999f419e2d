"""Tests that apply to all built-in backbones."""

from pathlib import Path

import jax
import numpy as np
import pytest

from tcgl_jax.encoders.serialization.torch_import import convert_torch_weights
from tcgl_jax.models.backbones.features import compute_pooled_features
from tcgl_jax.models.backbones.registry import create_backbone
from tcgl_jax.models.normalization import Mode
from tests.support import (
    compute_relative_error,
    flatten_tree,
    load_reference_outputs,
    make_seeded_clips,
    make_seeded_weights,
)


@pytest.mark.parametrize(
    ("name", "parameter_count"), [("c3d", 27_661_440), ("r3d", 14_361_792), ("r2plus1d", 14_365_303)]
)
def test_backbone_matches_reference_features_in_train_and_eval_mode(name, parameter_count):
    reference_outputs = load_reference_outputs(name)
    encoder = convert_torch_weights(Path(name), make_seeded_weights(reference_outputs["shapes"]), "rgb")
    assert encoder.spec.backbone == name
    assert flatten_tree(encoder.variables["params"]).size == parameter_count

    @jax.jit
    def compute_features(variables, x):
        backbone = encoder.spec.create_network().bind(variables, mutable="batch_stats")
        return {
            "eval": compute_pooled_features(backbone, x, Mode.EVAL),
            "train": compute_pooled_features(backbone, x, Mode.TRAIN),
        }

    for mode, features in compute_features(encoder.variables, make_seeded_clips() / np.float32(255)).items():
        assert compute_relative_error(features, reference_outputs[mode]) < 1e-4


@pytest.mark.parametrize(
    ("name", "kernel_count"), [("c3d", 1 + 2 + 2 + 4 + 2), ("r3d", 1 + 12 + 3), ("r2plus1d", 2 * (1 + 12 + 3))]
)
def test_backbone_follows_width_and_depth(name, kernel_count):
    backbone = create_backbone(name, width=8, depth=(2, 1, 2, 1))
    x = jax.ShapeDtypeStruct((1, 4, 32, 32, 3), np.float32)
    feature_map, variables = jax.eval_shape(lambda x: backbone.init_with_output(jax.random.key(0), x, Mode.EVAL), x)
    assert feature_map.shape == (1, 1, 2, 2, 64)
    assert sum(leaf.ndim == 5 for leaf in jax.tree.leaves(variables)) == kernel_count


@pytest.mark.parametrize("name", ["c3d", "r3d"])
def test_rematerialization_reduces_saved_activations(name):
    def count_saved_elements(rematerialize):
        backbone = create_backbone(name, width=16, depth=(1, 1, 0, 0), rematerialize=rematerialize)

        def make_vjp_fn(x):
            def compute_feature_map(variables):
                feature_map, _ = backbone.apply(variables, x, Mode.TRAIN, mutable="batch_stats")
                return feature_map

            _, vjp_fn = jax.vjp(compute_feature_map, backbone.init(jax.random.key(0), x, Mode.EVAL))
            return vjp_fn

        residuals = jax.eval_shape(make_vjp_fn, jax.ShapeDtypeStruct((4, 8, 64, 64, 3), np.float32))
        return sum(leaf.size for leaf in jax.tree.leaves(residuals))

    assert count_saved_elements(rematerialize=True) < count_saved_elements(rematerialize=False) / 3
