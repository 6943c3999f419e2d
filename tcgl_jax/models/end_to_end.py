"""End-to-end models, which train a backbone together with the TCGL heads or with a classifier.

Shapes: B videos, each with K tuples of n snippets. A snippet has m frame-sets of L frames.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from tcgl_jax.models.backbones.base import VideoBackbone
from tcgl_jax.models.backbones.features import compute_pooled_features, compute_stage_feature_maps, global_average_pool
from tcgl_jax.models.classifier import Classifier
from tcgl_jax.models.heads.order import BoundaryMatcher
from tcgl_jax.models.histograms import compute_descriptors, get_mirror_permutation
from tcgl_jax.models.normalization import Mode
from tcgl_jax.models.preprocessing.transforms import Preprocessing
from tcgl_jax.models.pretrained.tower import VisionTower
from tcgl_jax.models.tcgl import TCGL, Metrics, SnippetFeatures


def compute_frame_set_maps(stage_maps: list[jax.Array], frame_set_count: int) -> jax.Array:
    """Averages a snippet's feature map over the time steps of each frame-set.

    Args:
        stage_maps: The feature map [..., t, h, w, channels] of each backbone stage. The deepest one whose t is
            divisible by `frame_set_count` is used.
        frame_set_count: The number m of frame-sets in a snippet.

    Returns:
        Float32 feature maps [..., m, h, w, channels].
    """
    feature_map = next(stage_map for stage_map in reversed(stage_maps) if stage_map.shape[-4] % frame_set_count == 0)
    frame_sets = feature_map.reshape(*feature_map.shape[:-4], frame_set_count, -1, *feature_map.shape[-3:])
    return frame_sets.mean(-4, dtype=jnp.float32)


def embed_clips(
    backbone: VideoBackbone,
    preprocessing: Preprocessing,
    clips: jax.Array,
    mode: Mode,
    key: jax.Array | None = None,
    grid: jax.Array | None = None,
) -> jax.Array:
    """Computes clip embeddings: the pooled backbone features, fused with the histogram view if the backbone has one.

    Args:
        backbone: A backbone that is bound to its variables.
        preprocessing: The transform from pixels to the backbone's input.
        clips: uint8 clips [N, T, H, W, C].
        mode: The batch normalization mode.
        key: The PRNG key for color jitter, or None for no jitter.
        grid: Sampling positions [N, 2, size] that crop, resize and flip the backbone's input, or None. Only the flip
            applies to the histogram view.

    Returns:
        Float32 embeddings [N, D].
    """
    features = compute_pooled_features(backbone, preprocessing(clips, key, grid).astype(preprocessing.dtype), mode)
    if not backbone.histogram_features:
        return features
    descriptors = compute_descriptors(clips)
    if grid is not None:
        column_positions = grid[:, 1]
        is_mirrored = column_positions[:, :1] > column_positions[:, -1:]
        descriptors = jnp.where(is_mirrored, descriptors[:, get_mirror_permutation()], descriptors)
    return backbone.fusion(features, descriptors, mode)


class BackboneTCGL(TCGL):
    """The pretraining model: preprocessing, a backbone and the TCGL heads.

    Attributes:
        backbone: The backbone to train.
        preprocessing: The transform from pixels to the backbone's input.
    """

    backbone: VideoBackbone
    preprocessing: Preprocessing

    @property
    def dtype(self) -> DTypeLike:
        """The dtype that the backbone computes in."""
        return self.preprocessing.dtype

    def setup(self) -> None:
        """Defines the boundary matcher. The attribute's name is its key in checkpoints."""
        self.joins = BoundaryMatcher()

    def __call__(  # type: ignore[override]
        self, clips: jax.Array, order: jax.Array, sources: jax.Array, train: bool, grid: jax.Array | None = None
    ) -> Metrics:
        """Returns the losses of a batch of clips. `encode` and `compute_losses` describe the arguments."""
        return self.compute_losses(self.encode(clips, train, grid), order, sources, train)

    def encode(self, clips: jax.Array, train: bool, grid: jax.Array | None = None) -> SnippetFeatures:
        """Computes the features of the snippets and, if the loss needs them, of their frame-sets.

        Args:
            clips: uint8 frames [B, K, n, m, L, H, W, C].
            train: Whether to apply color jitter and to use batch statistics.
            grid: Sampling positions [B, K, 2, size] that crop, resize and flip each tuple, or None.

        Returns:
            The input of `compute_losses`.
        """
        objective = self.objective
        video_count, tuple_count, snippet_count, frame_set_count, frames_per_set, *frame_shape = clips.shape
        mode = Mode.TRAIN if train else Mode.EVAL
        color_key = self.make_rng("color") if train else None

        # The snippets of a tuple share one augmentation, so the tuples form the batch axis of the preprocessing.
        tuples = clips.reshape(video_count * tuple_count, snippet_count, -1, *frame_shape)
        if grid is not None:
            grid = grid.reshape(len(tuples), 2, -1)
        x = self.preprocessing(tuples, color_key, grid)
        x = x.reshape(video_count, tuple_count, *x.shape[1:])

        stage_maps = compute_stage_feature_maps(self.backbone, x.astype(self.dtype), mode)
        snippets = global_average_pool(stage_maps[-1])
        frame_set_maps = compute_frame_set_maps(stage_maps, frame_set_count)
        if self.backbone.histogram_features:
            self.backbone.fusion.standardize(snippets, mode)  # Updates the running statistics that inference uses.
        joins = self.joins(frame_set_maps) if objective.order_reads_joins else None

        if frame_set_count == 1 or objective.alpha * objective.lambda_graph == 0:
            frame_sets = None
        elif objective.intra_reads_map:
            frame_sets = frame_set_maps[:, 0].mean((-3, -2))
        else:
            first_tuples = x[:, 0].reshape(video_count, snippet_count, frame_set_count, frames_per_set, *x.shape[-3:])
            frame_set_input = self.preprocessing.to_frame_set_input(first_tuples).astype(self.dtype)
            # Evaluation encodes whole snippets, so only they may update the running statistics.
            frame_set_mode = Mode.TRAIN_FROZEN_STATISTICS if train else Mode.EVAL
            frame_sets = compute_pooled_features(self.backbone, frame_set_input, frame_set_mode)
        return SnippetFeatures(snippets, frame_sets, joins)


class TowerClassifier(Classifier):
    """A classifier that fine-tunes the last blocks of a pretrained vision tower.

    Attributes:
        backbone: A tower whose `first_block` is set.
    """

    backbone: VisionTower

    @property
    def dtype(self) -> DTypeLike:
        """The dtype that the tower computes in."""
        return self.backbone.compute_dtype

    def __call__(self, tokens: jax.Array, labels: jax.Array, train: bool) -> Metrics:
        """Returns `compute_losses` for `tokens` [B, T, ...], which are the input of the first fine-tuned block."""
        return self.compute_losses(self.backbone(tokens)["features"].mean(1), labels, train)


class BackboneClassifier(Classifier):
    """A classifier that fine-tunes a whole video backbone.

    Attributes:
        backbone: The backbone to train.
        preprocessing: The transform from pixels to the backbone's input.
    """

    backbone: VideoBackbone
    preprocessing: Preprocessing

    @property
    def dtype(self) -> DTypeLike:
        """The dtype that the backbone computes in."""
        return self.preprocessing.dtype

    def __call__(self, clips: jax.Array, labels: jax.Array, train: bool, grid: jax.Array | None = None) -> Metrics:
        """Returns `compute_losses` for uint8 `clips` [B, T, H, W, C]. `grid` is as in `embed_clips`."""
        mode = Mode.TRAIN if train else Mode.EVAL
        color_key = self.make_rng("color") if train else None
        embeddings = embed_clips(self.backbone, self.preprocessing, clips, mode, color_key, grid)
        return self.compute_losses(embeddings, labels, train)
