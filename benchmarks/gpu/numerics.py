"""Compares seeded computations on this device with a float32 reference from the CPU code path."""

import copy
import dataclasses
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from ml_collections import ConfigDict

from benchmarks.gpu.check_command import stub_missing_pyav
from benchmarks.seeded_inputs import make_random_batch, make_seeded_variables
from tcgl_jax.encoders.spec import EncoderSpec
from tcgl_jax.models.histograms import compute_descriptors
from tcgl_jax.models.tarn.few_shot import FewShotTARN
from tcgl_jax.models.tarn.layers import TARNConfig
from tcgl_jax.runtime import devices
from tcgl_jax.runtime.precision import resolve_compute_dtype
from tcgl_jax.tasks.networks import build_tcgl, get_pretraining_batch_shapes
from tcgl_jax.training.train_step import create_replicated_train_state, create_train_step

_BACKBONE_NAMES = ("r3d", "c3d", "r2plus1d")
# Maximum relative errors. Rounding to 16 bits flips the signs of ReLU inputs, which affects gradients the most.
_TOLERANCES = {
    **{f"features of {name}": 0.03 for name in _BACKBONE_NAMES},
    "descriptors": 0.01,
    "tarn": 0.01,
    "gradient in float32": 0.05,
    "gradient": 0.5,
}
_GRADIENT_BATCH_SIZE = 4
_MAX_GRADIENT_CLIP_SIZE = 56
_MAX_LOSS_SCALE_ATTEMPTS = 8


def _compute_backbone_features(config: ConfigDict, backbone: str, dtype: str) -> np.ndarray:
    from tcgl_jax.encoders.backbone import BackboneEncoder  # It imports PyAV, which a worker must stub first.

    spec = dataclasses.replace(EncoderSpec.from_config(config.to_dict()), backbone=backbone, histogram_features=0)
    clips = np.random.default_rng(0).integers(0, 256, (2, spec.clip.frames, spec.clip.size, spec.clip.size, 3))
    encoder = BackboneEncoder(spec, make_seeded_variables(spec.get_variable_shapes()), dtype=dtype)
    return encoder.embed_clips(clips.astype(np.uint8))


def _compute_histogram_descriptors() -> np.ndarray:
    """Returns the descriptors of a textured square that moves over a static, textured background."""
    textures = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)
    background, square = textures.repeat(4, 1).repeat(4, 2)
    clip = np.tile(background, (16, 1, 1, 1))
    for frame_index, frame in enumerate(clip):
        left = 2 * frame_index
        frame[20:44, left : left + 24] = square[:24, :24]
    return np.asarray(jax.jit(compute_descriptors)(clip[None]))


def _compute_backbone_gradient(config: ConfigDict, dtype: str) -> np.ndarray:
    """Returns the flattened gradient, as the change in the parameters after one SGD step with a learning rate of 1."""
    config = copy.deepcopy(config)
    config.dtype = dtype
    config.train.batch_size = _GRADIENT_BATCH_SIZE
    config.clip.size = min(config.clip.size, _MAX_GRADIENT_CLIP_SIZE)
    config.model.region_size = min(config.model.region_size, config.clip.size)
    model = build_tcgl(config)
    optimizer = optax.sgd(1.0)
    state = create_replicated_train_state(model, optimizer, 0, get_pretraining_batch_shapes(config), {})
    train_step = create_train_step(model, optimizer, seed=0)

    initial_params, _ = ravel_pytree(jax.device_get(state.params["backbone"]))
    # In float16, a step that overflows is skipped and halves the loss scale. Each retry reuses step 0's random keys.
    for _ in range(_MAX_LOSS_SCALE_ATTEMPTS):
        state, _ = train_step(state._replace(step=np.int32(0)), make_random_batch(config))
        updated_params, _ = ravel_pytree(state.params["backbone"])
        gradient = np.asarray(initial_params - updated_params)
        if gradient.any():
            break
    return gradient


def _compute_tarn_logits() -> np.ndarray:
    """Returns centered relation logits of nearly identical videos, whose distances are most sensitive to rounding."""
    rng = np.random.default_rng(0)
    shape = (2, 5, 1, 1, 1, 64)  # [episodes, ways, videos per class, segments, frames, D]
    features = (rng.normal(size=shape) + rng.normal(0, 0.01, shape)).astype(np.float32)
    lengths = np.ones((2, 5), np.int32)
    model = FewShotTARN(TARNConfig(hidden=64))
    init_variables = jax.jit(model.init, static_argnums=3)
    variables = init_variables(jax.random.key(0), features.repeat(2, 2), np.ones((2, 5, 2)), False)

    def relate_all_pairs(bound_model: FewShotTARN) -> jax.Array:
        videos = bound_model.embed_videos(features[:, :, 0], lengths)
        return bound_model.compute_relations(videos, videos)

    logits = np.asarray(jax.jit(lambda variables: model.apply(variables, method=relate_all_pairs))(variables))
    return logits - logits.mean()


def _compute_outputs(config: ConfigDict, dtype: str) -> dict[str, np.ndarray]:
    """Returns an array for each key of `_TOLERANCES`."""
    float32_gradient = _compute_backbone_gradient(config, "float32")
    return {
        **{f"features of {name}": _compute_backbone_features(config, name, dtype) for name in _BACKBONE_NAMES},
        "descriptors": _compute_histogram_descriptors(),
        "tarn": _compute_tarn_logits(),
        "gradient in float32": float32_gradient,
        "gradient": float32_gradient if dtype == "float32" else _compute_backbone_gradient(config, dtype),
    }


def compare_with_cpu(config: ConfigDict) -> dict[str, Any]:
    """Computes the same outputs on this device and, in another process, on the CPU in float32.

    Args:
        config: A pretraining config.

    Returns:
        This device's compute `dtype`, each output's `relative_errors`, and whether all are within tolerance (`passed`).
    """
    dtype = resolve_compute_dtype(config.dtype).name  # Initializes JAX's backend before the environment is patched.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=stub_missing_pyav) as cpu_worker:
        with mock.patch.dict(os.environ, {"JAX_PLATFORMS": "cpu", devices.ACCELERATOR_PATH_ENV_VAR: "0"}):
            reference_future = cpu_worker.submit(_compute_outputs, config, "float32")
        actual_outputs = _compute_outputs(config, dtype)
        expected_outputs = reference_future.result()
    relative_errors = {
        name: float(np.linalg.norm(actual_outputs[name] - expected) / np.linalg.norm(expected))
        for name, expected in expected_outputs.items()
    }
    has_passed = all(error <= _TOLERANCES[name] for name, error in relative_errors.items())
    return {"dtype": dtype, "relative_errors": relative_errors, "passed": has_passed}
