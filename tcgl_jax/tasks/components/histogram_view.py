"""The first stage of pretraining: fits the histogram view, and finds each segment's neighbors as extra positives.

The histogram view is a linear projection of fixed motion histograms, which is appended to the network's embedding.
It is stored in the run directory, so that a resumed run draws the same batches on any devices and hosts.
"""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from tcgl_jax.data_pipelines.datasets.dataset import Video
from tcgl_jax.data_pipelines.sampling.clips import split_into_segments
from tcgl_jax.data_pipelines.sampling.examples import NeighborPositives
from tcgl_jax.encoders.serialization.export_format import read_export, write_export
from tcgl_jax.errors import UserError
from tcgl_jax.models.histogram_projection import Projection, fit_projection
from tcgl_jax.models.histograms import compute_descriptors
from tcgl_jax.neighbors.graph import find_mirror_aware_neighbors
from tcgl_jax.ops.dispatch import map_over_clips
from tcgl_jax.runtime import hosts
from tcgl_jax.runtime.batching import map_over_examples
from tcgl_jax.runtime.compilation import get_shared_jit
from tcgl_jax.tasks.experiment import Experiment
from tcgl_jax.utils.files import compute_fingerprint

_log = logging.getLogger(__name__)

_FILE_NAME = "histogram_view.safetensors"
_FUSION_VARIABLE_NAMES = ("projection", "offset", "network_weight")
_MAX_CLIPS_PER_SEGMENT = 4
_CHUNK_SEGMENT_COUNT = 1536  # The projection is fitted to the first chunk, which is a random sample.
_DEFAULT_FEATURE_COUNT = 256  # For the neighbor graph, if `model.histogram_features` is 0.
_MIN_GRAPH_SEGMENT_COUNT = 16
# With fewer segments, the network is less informative than the histograms, so it gets a lower weight in the embedding.
_FULL_WEIGHT_SEGMENT_COUNT = 1500


def _compute_clip_descriptors(clips: jax.Array) -> jax.Array:
    return map_over_clips(compute_descriptors, clips)


def _compute_segment_descriptors(experiment: Experiment, segments: Sequence[Video]) -> np.ndarray:
    """Returns the motion histograms [segments, clips, D], on every host."""
    eval_config = experiment.config.eval
    descriptor_fn = get_shared_jit(_compute_clip_descriptors, static_arg_count=0)
    batch_fn = experiment.create_evaluation_batch_fn(segments, min(_MAX_CLIPS_PER_SEGMENT, eval_config.clips))
    descriptors = map_over_examples(
        lambda batch: descriptor_fn(batch["clips"]), batch_fn, len(segments), eval_config.batch_size
    )
    return np.asarray(descriptors)


def _fit_view(experiment: Experiment, segments: Sequence[Video]) -> dict[str, np.ndarray]:
    """Returns the fusion variables and, if there are enough `segments`, their `neighbors`. All hosts get the same."""
    segment_count = len(segments)
    feature_count = experiment.config.model.histogram_features or _DEFAULT_FEATURE_COUNT
    _log.info("Computing the motion histograms of %d segments.", segment_count)
    shuffled_indices = np.random.default_rng(0).permutation(segment_count)
    features = np.empty((2, segment_count, feature_count), np.float32)  # Of each segment, and of its mirror image.
    projection: Projection | None = None
    for chunk_start in range(0, segment_count, _CHUNK_SEGMENT_COUNT):
        chunk_indices = shuffled_indices[chunk_start : chunk_start + _CHUNK_SEGMENT_COUNT]
        descriptors = _compute_segment_descriptors(experiment, [segments[index] for index in chunk_indices])
        projection = projection or fit_projection(descriptors, feature_count)
        features[:, chunk_indices] = projection.apply_with_mirror(descriptors.mean(1))
    assert projection
    network_weight = np.array(min(1, segment_count / _FULL_WEIGHT_SEGMENT_COUNT) ** 0.5, np.float32)
    view = {"projection": projection.matrix, "offset": projection.offset, "network_weight": network_weight}
    if segment_count >= _MIN_GRAPH_SEGMENT_COUNT:
        view["neighbors"] = find_mirror_aware_neighbors(features)
    return hosts.broadcast_arrays(view)


def _load_or_fit_view(experiment: Experiment) -> dict[str, np.ndarray]:
    """Returns the view in the run directory if it was fitted to the same inputs, and otherwise fits and stores it."""
    segment_frames = experiment.config.data.segment_frames
    path = experiment.workdir / _FILE_NAME
    inputs_fingerprint = compute_fingerprint(
        [experiment.dataset.compute_fingerprint(), experiment.encoder_spec.to_config(), segment_frames]
    )
    view = {}
    if path.exists():
        with contextlib.suppress(UserError):  # A corrupted file is recomputed.
            stored_view, metadata = read_export(path)
            if metadata.get("inputs") == inputs_fingerprint:
                view = stored_view
    if hosts.is_true_on_any_host(not view):
        view = _fit_view(experiment, split_into_segments(experiment.dataset.train, segment_frames))
        if hosts.is_primary_host():
            write_export(path, view, {"inputs": inputs_fingerprint})
    return view


def load_or_fit_histogram_view(experiment: Experiment) -> tuple[dict[str, Any], NeighborPositives | None]:
    """Loads or fits the histogram view, if the config uses it in the embedding or to sample positives.

    Args:
        experiment: A pretraining experiment.

    Returns:
        The variables that pretraining starts from, which include the view's, and the neighbors to sample as
        positives. The latter is None if the config uses none, or there are too few segments.
    """
    config = experiment.config
    variables = flatten_dict(experiment.get_pretrained_variables())
    uses_neighbors = config.sampling.neighbor_rate and config.loss.lambda_video
    view = _load_or_fit_view(experiment) if config.model.histogram_features or uses_neighbors else {}
    if config.model.histogram_features:
        variables |= {("batch_stats", "backbone", "fusion", name): view[name] for name in _FUSION_VARIABLE_NAMES}
    positives = None
    if uses_neighbors and "neighbors" in view:
        positives = NeighborPositives(view["neighbors"], config.sampling.neighbor_rate)
    return unflatten_dict(variables), positives
