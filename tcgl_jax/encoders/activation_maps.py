"""Class activation maps over space and time.

The score of a feature map cell is the dot product of its activations and the gradient of the class score. On the last
feature map, that is the class activation map of Zhou et al. (2016). A network for small clips has a last map only two
cells wide, each with the whole frame as its receptive field. In that case the last stage with enough resolution is
used, with only the positive gradients, as in LayerCAM (Jiang et al., 2021).
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tcgl_jax.data_pipelines.sampling.clips import get_evenly_spaced_clips
from tcgl_jax.encoders.spec import EncoderSpec
from tcgl_jax.models.normalization import Mode
from tcgl_jax.models.preprocessing.motion_region import locate_motion
from tcgl_jax.models.preprocessing.resampling import apply_separable_filter, make_linear_matrix
from tcgl_jax.models.preprocessing.transforms import Preprocessing, to_gray
from tcgl_jax.runtime.compilation import get_shared_jit

_MIN_FEATURE_MAP_SIZE = 7
# A frame size that every stage's stride divides, so that the strides follow from the stages' shapes.
_PROBE_FRAME_SIZE = 256


def _get_stage_strides(spec: EncoderSpec) -> list[int]:
    """Returns the spatial stride of each stage, in input pixels."""
    return [_PROBE_FRAME_SIZE // height for _, height, _, _ in spec.get_stage_shapes(_PROBE_FRAME_SIZE)]


def _select_stage(spec: EncoderSpec) -> int:
    """Returns the index of the last stage whose feature map has enough resolution, or 0 if none has."""
    strides = _get_stage_strides(spec)
    eligible_stages = [
        index for index, stride in enumerate(strides) if spec.input_size >= _MIN_FEATURE_MAP_SIZE * stride
    ]
    return max(eligible_stages, default=0)


def _compute_cell_scores(
    spec: EncoderSpec,
    preprocessing: Preprocessing,
    stage_index: int,
    variables: Any,
    clip: jax.Array,
    class_weights: jax.Array,
) -> jax.Array:
    """Returns the contribution of each cell of a stage to the class score, [t, h, w], for a uint8 clip [T, H, W, 3].

    If the network's input is the moving region, the scores are resampled to the frame's pixels, [t, H, W].
    """

    def compute_class_score(inputs: jax.Array, perturbation: jax.Array | float) -> tuple[jax.Array, jax.Array]:
        """Returns the class score when `perturbation` is added to the stage's output, and that output."""
        stage_outputs: list[jax.Array] = []

        def perturb_stage(stage_output: jax.Array) -> jax.Array:
            stage_outputs.append(stage_output)
            return stage_output + perturbation if len(stage_outputs) == stage_index + 1 else stage_output

        feature_map = spec.create_network().bind(variables)(inputs, Mode.EVAL, perturb_stage)
        class_score = jnp.sum(feature_map.astype(jnp.float32) @ class_weights[: feature_map.shape[-1]])
        return class_score, stage_outputs[stage_index]

    strides = _get_stage_strides(spec)
    inputs = preprocessing(clip[None]).astype(preprocessing.dtype)
    # Biases and padding activate the network even for a zero input, so that baseline is subtracted.
    _, baseline = compute_class_score(jnp.zeros_like(inputs), 0)
    gradient, activations = jax.grad(compute_class_score, argnums=1, has_aux=True)(inputs, jnp.zeros_like(baseline))
    if stage_index < len(strides) - 1:
        gradient = jnp.maximum(gradient, 0)
    scores = jnp.sum(gradient * (activations - baseline), -1, jnp.float32)[0]
    if not spec.clip.crops_to_motion:
        return scores

    stride = strides[stage_index]
    (region_positions,) = locate_motion(to_gray(clip[None] / 255)[..., 0], spec.input_size)
    first_center = int(spec.create_network().CELL_CENTER * stride)
    row_centers, column_centers = region_positions[:, first_center::stride][:, : scores.shape[1]]
    _, frame_height, frame_width, _ = clip.shape
    row_matrix = make_linear_matrix(row_centers, frame_height)
    column_matrix = make_linear_matrix(column_centers, frame_width)
    return apply_separable_filter(scores, row_matrix.T, column_matrix.T)


def _make_interpolation_matrix(positions: np.ndarray, centers: np.ndarray, radius: float) -> np.ndarray:
    """Returns the weights [positions, centers] of a triangle filter of `radius`. Each row sums to 1."""
    distances = np.abs(np.clip(positions, centers.min(), centers.max())[:, None] - centers)
    weights = np.maximum(0, 1 - distances / radius)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _make_spatial_matrix(spec: EncoderSpec, output_size: int, frame_size: int, cell_count: int) -> np.ndarray:
    """Returns the matrix [output_size, cell_count] that upsamples cell scores along one axis of the frame."""
    if spec.clip.crops_to_motion:  # The scores are already at the frame's resolution.
        stride = 1
        radius = 1.0
    else:
        stride = _get_stage_strides(spec)[_select_stage(spec)]
        radius = max(stride, spec.clip.size / _MIN_FEATURE_MAP_SIZE)
    centers = np.arange(cell_count) * stride + spec.create_network().CELL_CENTER * (stride - 1)
    positions = (np.arange(output_size) + 0.5) * frame_size / output_size - 0.5
    return _make_interpolation_matrix(positions, centers, radius)


def compute_activation_map(
    spec: EncoderSpec,
    preprocessing: Preprocessing,
    variables: Any,
    frames: np.ndarray,
    class_weights: np.ndarray,
    height: int,
    width: int,
) -> np.ndarray:
    """Computes where and when a video contributes to the score `embedding @ class_weights`.

    Args:
        spec: The backbone's architecture.
        preprocessing: Its input transform.
        variables: Its variable collections.
        frames: uint8 RGB [T, H, W, 3], in the backbone's frame format. They are covered by half-overlapping clips.
        class_weights: [D].
        height: The height of the result, in pixels.
        width: The width of the result, in pixels.

    Returns:
        A heat map [T, height, width], scaled to [0, 1].
    """
    frame_count, frame_height, frame_width, _ = frames.shape
    clip_length = spec.clip.frames
    clip_count = max(1, math.ceil(2 * frame_count / clip_length) - 1)
    clip_indices = get_evenly_spaced_clips(frame_count, clip_length, clip_count)
    jitted_fn = get_shared_jit(_compute_cell_scores, static_arg_count=3)
    score_cells = functools.partial(jitted_fn, spec, preprocessing, _select_stage(spec), variables)
    cell_scores = [np.asarray(score_cells(frames[indices], class_weights)) for indices in clip_indices]

    step_count, row_count, column_count = cell_scores[0].shape
    step_times = [step.mean() for indices in clip_indices for step in np.array_split(indices, step_count)]
    time_matrix = _make_interpolation_matrix(np.arange(frame_count), np.array(step_times), clip_length / step_count)
    row_matrix = _make_spatial_matrix(spec, height, frame_height, row_count)
    column_matrix = _make_spatial_matrix(spec, width, frame_width, column_count)
    heat_map = row_matrix @ np.tensordot(time_matrix, np.concatenate(cell_scores), 1) @ column_matrix.T
    return np.maximum(heat_map, 0) / max(heat_map.max(), 1e-12)
