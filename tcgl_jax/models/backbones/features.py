"""Runs a backbone on clips with any number of batch axes, and pools its feature maps."""

import jax
import jax.numpy as jnp

from tcgl_jax.models.backbones.base import VideoBackbone
from tcgl_jax.models.normalization import Mode
from tcgl_jax.ops.cpu.rematerialization import save_only_marked_activations


def compute_stage_feature_maps(backbone: VideoBackbone, x: jax.Array, mode: Mode) -> list[jax.Array]:
    """Computes the output of every stage of a backbone in one forward pass.

    Args:
        backbone: A backbone that is bound to its variables.
        x: Preprocessed clips [..., T, H, W, 3].
        mode: The batch normalization mode.

    Returns:
        A feature map [..., t, h, w, channels] for each stage, from first to last.
    """
    batch_shape = x.shape[:-4]

    def collect_feature_maps(module: VideoBackbone, clips: jax.Array) -> list[jax.Array]:
        feature_maps = []

        def record_feature_map(feature_map: jax.Array) -> jax.Array:
            feature_maps.append(feature_map.reshape(*batch_shape, *feature_map.shape[1:]))
            return feature_map

        module(clips, mode, record_feature_map)
        return feature_maps

    if mode is not Mode.EVAL and not backbone.rematerialize:
        collect_feature_maps = save_only_marked_activations(collect_feature_maps)
    return collect_feature_maps(backbone, x.reshape(-1, *x.shape[-4:]))


def global_average_pool(feature_map: jax.Array) -> jax.Array:
    """Averages `feature_map` [..., t, h, w, D] over time and space, to float32 [..., D]."""
    return feature_map.mean((-4, -3, -2), dtype=jnp.float32)


def compute_pooled_features(backbone: VideoBackbone, x: jax.Array, mode: Mode) -> jax.Array:
    """Maps preprocessed clips `x` [..., T, H, W, 3] to the float32 mean [..., D] of the backbone's last feature map."""
    return global_average_pool(compute_stage_feature_maps(backbone, x, mode)[-1])
