"""Builds the models, batch shapes and training step that a config describes, without data or TensorFlow."""

import jax
import numpy as np
from flax import linen as nn
from ml_collections import ConfigDict

from tcgl_jax.config.validation import get_snippet_frames
from tcgl_jax.data_pipelines.sampling.clips import CropSampler
from tcgl_jax.encoders.spec import EncoderSpec
from tcgl_jax.models.backbones.base import VideoBackbone
from tcgl_jax.models.end_to_end import BackboneClassifier, BackboneTCGL
from tcgl_jax.models.heads.graphs import GraphAugmentation
from tcgl_jax.models.preprocessing.transforms import Preprocessing
from tcgl_jax.models.tcgl import TCGLObjective
from tcgl_jax.training.optimizers import create_optimizer
from tcgl_jax.training.train_step import create_train_state, create_train_step

BatchShapes = dict[str, jax.ShapeDtypeStruct]

# The length of the run affects only the learning rate schedule, so any value gives a representative step.
_NOMINAL_STEP_COUNT = 10**5


def _build_backbone_and_preprocessing(config: ConfigDict) -> tuple[VideoBackbone, Preprocessing]:
    spec = EncoderSpec.from_config(config.to_dict())
    preprocessing = spec.create_preprocessing(config.dtype, config.augment.colour_jitter, config.augment.gray_rate)
    return spec.create_network(config.train.rematerialise), preprocessing


def build_tcgl(config: ConfigDict) -> BackboneTCGL:
    """Returns the pretraining model of `config`: its preprocessing, its backbone and the TCGL objective."""
    loss_config = config.loss.to_dict()
    views = (GraphAugmentation(**loss_config.pop("view1")), GraphAugmentation(**loss_config.pop("view2")))
    return BackboneTCGL(TCGLObjective(views=views, **loss_config), *_build_backbone_and_preprocessing(config))


def build_classifier(config: ConfigDict, num_classes: int) -> BackboneClassifier:
    """Returns the fine-tuning model of `config`: its preprocessing, its backbone and a head for `num_classes`."""
    backbone, preprocessing = _build_backbone_and_preprocessing(config)
    return BackboneClassifier(
        num_classes, config.classifier.dropout, config.classifier.label_smoothing, backbone, preprocessing
    )


def create_classifier_crop_sampler(config: ConfigDict) -> CropSampler:
    """Returns the crop sampler for fine-tuning. Unlike pretraining, its step computes color histograms, if any."""
    return CropSampler.from_config(config, needs_color=config.model.histogram_features > 0)


def _get_clip_shapes(crop_sampler: CropSampler, crop_axes: tuple[int, ...], frame_axes: tuple[int, ...]) -> BatchShapes:
    """Returns the shapes of `clips` and, if crops are resampled, of `grid`. The `frame_axes` share one crop."""
    shapes = {}
    if crop_sampler.needs_grid:
        shapes["grid"] = jax.ShapeDtypeStruct((*crop_axes, 2, crop_sampler.grid_size), np.float32)
    shapes["clips"] = jax.ShapeDtypeStruct((*crop_axes, *frame_axes, *crop_sampler.canvas_shape), np.uint8)
    return shapes


def get_pretraining_batch_shapes(config: ConfigDict) -> BatchShapes:
    """Returns the shapes of a global pretraining batch.

    Returns:
        `clips` [B, tuples, snippets, frame-sets, frames, H, W, C], `order` [B, tuples, snippets], `sources` [B], and,
        if crops are resampled, `grid` [B, tuples, 2, grid size].
    """
    sampling = config.sampling
    batch_size = config.train.batch_size
    frames_per_set = get_snippet_frames(sampling, config.clip.frames) // sampling.frame_sets
    return {
        "order": jax.ShapeDtypeStruct((batch_size, sampling.tuples, sampling.snippets), np.int32),
        "sources": jax.ShapeDtypeStruct((batch_size,), np.int32),
        **_get_clip_shapes(
            CropSampler.from_config(config),
            crop_axes=(batch_size, sampling.tuples),
            frame_axes=(sampling.snippets, sampling.frame_sets, frames_per_set),
        ),
    }


def get_classifier_batch_shapes(config: ConfigDict) -> BatchShapes:
    """Returns the shapes of a global fine-tuning batch.

    Returns:
        `clips` [B, T, H, W, C], `labels` [B], and, if crops are resampled, `grid` [B, 2, grid size].
    """
    batch_size = config.train.batch_size
    return {
        "labels": jax.ShapeDtypeStruct((batch_size,), np.int32),
        **_get_clip_shapes(
            create_classifier_crop_sampler(config), crop_axes=(batch_size,), frame_axes=(config.clip.frames,)
        ),
    }


def lower_train_step(config: ConfigDict, model: nn.Module, batch_shapes: BatchShapes) -> jax.stages.Lowered:
    """Lowers the training step of a model, without allocating its state.

    Args:
        config: The config, which supplies the optimizer, the seed and `train.accumulation`.
        model: The model, which returns its loss and metrics.
        batch_shapes: The shapes of a global batch.

    Returns:
        The step, ready to compile.
    """
    optimizer = create_optimizer(config.optimizer, _NOMINAL_STEP_COUNT)
    abstract_state = jax.eval_shape(lambda: create_train_state(model, optimizer, config.seed, batch_shapes, {}))
    train_step = create_train_step(model, optimizer, config.seed, config.train.accumulation)
    return train_step.lower(abstract_state, batch_shapes)
