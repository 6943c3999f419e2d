"""The `adapt` task: trains an adapter for a frozen encoder, by graph contrast on a collection's cached features.

Training uses no labels. If the videos have labels, they are used only to score the result.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, override

import jax
import numpy as np
from ml_collections import ConfigDict

from tcgl_jax.config.keys import HOLDOUT_KEYS, TRAINING_KEYS
from tcgl_jax.config.loading import load_config
from tcgl_jax.config.validation import require_encoder, require_training_length, validate_batch_size
from tcgl_jax.data_pipelines.datasets.catalog import TEST
from tcgl_jax.data_pipelines.datasets.collection import VideoCollection
from tcgl_jax.data_pipelines.datasets.dataset import Video, filter_labeled
from tcgl_jax.data_pipelines.datasets.exclusion import Patterns, parse_patterns
from tcgl_jax.data_pipelines.sampling.clips import create_example_rng
from tcgl_jax.data_pipelines.sampling.examples import BatchIterator
from tcgl_jax.encoders.adapted import AdaptedEncoder, center_timelines, compute_center
from tcgl_jax.encoders.base import Encoder
from tcgl_jax.encoders.loading import EncoderLike, get_encoder_names, load_encoder
from tcgl_jax.errors import UserError
from tcgl_jax.evaluation.retrieval import compute_cross_group_metrics
from tcgl_jax.models.adapter import AdapterModel
from tcgl_jax.models.heads.graphs import GraphAugmentation
from tcgl_jax.neighbors.graph import (
    build_mutual_knn_graph,
    choose_neighbor_count,
    compute_positive_distribution,
    diffuse_features,
)
from tcgl_jax.reports.scores import Results, to_baseline_results
from tcgl_jax.tasks import runner
from tcgl_jax.tasks.base import Task
from tcgl_jax.tasks.components.segment_sampling import SegmentSample, SegmentSource
from tcgl_jax.tasks.experiment import BatchFn, Experiment, Outcome, create_untrained_encoder, get_example_batch
from tcgl_jax.tasks.registry import register_task
from tcgl_jax.tasks.run_directory import RunDirectory, open_run_directory
from tcgl_jax.tasks.splits import SplitPlan
from tcgl_jax.training.loop import TrainingJob, train_and_evaluate
from tcgl_jax.utils.paths import parse_local_or_gcs_path, parse_local_path

_MIN_SEGMENT_COUNT = 4
_MIN_EXAMPLES_PER_EPOCH = 480  # An adapter that has trained for only a few steps is worse than no adapter.
_VIDEOS_PER_REPORT_QUERY = 10


def _create_batch_fn(config: ConfigDict, sample: SegmentSample) -> BatchFn:
    """Builds the graph of the segments, and returns a function that iterates over batches of positive pairs.

    A batch has the pairs' timelines as `parts` [B, 2, P, D], and their diffused features as `targets` [B, 2, D].
    """
    adapt_config = config.adapt
    segment_count = len(sample.timelines)
    embeddings = sample.timelines.mean(1)
    neighbor_count = min(adapt_config.neighbours or choose_neighbor_count(segment_count), segment_count - 1)
    graph = build_mutual_knn_graph(
        embeddings,
        sample.video_ids,
        neighbor_count if adapt_config.across_videos else 0,
        sample.is_consecutive if adapt_config.along_time else None,
    )
    targets = diffuse_features(embeddings, graph)
    if adapt_config.across_videos:
        candidates, probabilities = compute_positive_distribution(targets, neighbor_count)
    else:  # Each segment's only positive is itself.
        candidates = np.arange(segment_count)[:, None]
        probabilities = np.ones((segment_count, 1))

    def iterate_batches(positions: range, batch_size: int, host_index: int, host_count: int) -> BatchIterator:
        for position in positions[::batch_size]:
            rng = create_example_rng(config.seed, position)
            anchors = rng.integers(segment_count, size=batch_size)
            positives = candidates[anchors, rng.multinomial(1, probabilities[anchors]).argmax(1)]
            pairs = np.split(np.stack([anchors, positives], 1), host_count)[host_index]
            yield {"parts": sample.timelines[pairs], "targets": targets[pairs]}

    return iterate_batches


def _train_adapter(experiment: Experiment, sample: SegmentSample) -> AdaptedEncoder:
    """Returns the experiment's frozen encoder with an adapter that is trained on `sample`."""
    config = experiment.config
    adapt_config = config.adapt
    base_encoder = experiment.frozen_encoder
    center = compute_center(base_encoder, sample.timelines)
    centered_sample = sample._replace(timelines=center_timelines(base_encoder, center, sample.timelines))
    batch_fn = _create_batch_fn(config, centered_sample)
    model = AdapterModel(
        width=adapt_config.width,
        augmentation=GraphAugmentation(adapt_config.edge_removal, adapt_config.feature_masking),
        temperature=adapt_config.temperature,
        anchor_weight=adapt_config.anchoring,
        use_frame_graph=adapt_config.frame_graph,
        lambda_order=adapt_config.lambda_order,
    )
    adapter_metadata = {"width": adapt_config.width, "centre": center.tolist()}
    job = TrainingJob(
        model=model,
        batch_shapes=get_example_batch(batch_fn),
        examples_per_epoch=max(len(sample.timelines), _MIN_EXAMPLES_PER_EPOCH),
        make_batches=batch_fn,
        evaluate=lambda _: {},
        metadata=experiment.create_checkpoint_metadata() | {"adapter": adapter_metadata},
    )
    variables, _ = train_and_evaluate(job, config, experiment.workdir)
    return AdaptedEncoder(base_encoder, center, jax.device_get(variables["params"]["adapter"]), dtype=config.dtype)


def _compare_retrieval(videos: Sequence[Video], embeddings: np.ndarray, frozen_embeddings: np.ndarray) -> Results:
    """Returns cross-group retrieval metrics with the frozen encoder as the baseline, or {} if labels are lacking."""
    labels = [video.label for video in videos]
    groups = [video.group for video in videos]
    metrics = compute_cross_group_metrics(embeddings, labels, groups) if len(set(labels)) > 1 else {}
    if not metrics:
        return {}
    baseline = to_baseline_results("frozen", compute_cross_group_metrics(frozen_embeddings, labels, groups))
    return {**metrics, **baseline, "videos_evaluated": len(videos)}


def run_adaptation(source: SegmentSource, experiment: Experiment) -> Outcome:
    """Trains an adapter on the segments that `source` sampled, and evaluates it on the test videos, or else on all."""
    sample = source.pop_sample()
    segment_count = len(sample.timelines)
    if segment_count < _MIN_SEGMENT_COUNT:
        raise UserError(
            f"Adapting needs at least {_MIN_SEGMENT_COUNT} different videos or 10-second segments, got {segment_count}."
        )
    encoder = _train_adapter(experiment, sample)

    dataset = experiment.dataset
    videos = dataset.test or dataset.train + dataset.validation
    videos = experiment.subsample_videos(filter_labeled(videos) or videos)
    frozen_timelines = np.stack([experiment.extracted[video].features[0] for video in videos])  # [videos, 1, D]
    embeddings = encoder.apply_adapter(frozen_timelines)[:, 0]
    results: Results = {
        **_compare_retrieval(videos, embeddings, frozen_timelines[:, 0]),
        "segments": segment_count,
        "encoder_trained_on": encoder.training_data_description,
    }
    query_count = max(1, len(videos) // _VIDEOS_PER_REPORT_QUERY)
    gallery = videos[query_count:]
    return Outcome(results, encoder, videos[:query_count], gallery, embeddings if gallery else None)


def _create_motion_config(config: ConfigDict, motion_directory: Path) -> ConfigDict:
    """Returns the config that pretrains the motion encoder on the videos of `config`."""
    stored_config_path = motion_directory / "config.json"
    has_started = (motion_directory / "checkpoints").is_dir() and stored_config_path.exists()
    # A run that has started keeps its own recipe, even if the default recipe has changed since.
    motion_config = load_config(stored_config_path if has_started else "pretrain")
    motion_config.update(seed=config.seed, dtype=config.dtype, hosts=config.hosts.to_dict())
    motion_config.data.update(config.data.to_dict() | {"segment_frames": motion_config.data.segment_frames})
    motion_config.train.steps = config.adapt.motion_steps or motion_config.train.steps
    return motion_config


class AdaptTask(Task[SegmentSource]):
    """Reads cached segment features. It trains on every video that is not in the test split."""

    config_keys = (*HOLDOUT_KEYS, *TRAINING_KEYS, "adapt", "eval.monitor_gallery")

    @override
    def validate_config(self, config: ConfigDict, device_count: int) -> None:
        super().validate_config(config, device_count)
        require_encoder(config)
        require_training_length(config.train)
        validate_batch_size(config.train, device_count)

    @override
    def prepare_encoder(self, config: ConfigDict, encoder: Encoder, workdir: Path) -> Encoder:
        """With `adapt.motion`, pretrains a motion encoder in `workdir/motion`, and ensembles it with `encoder`."""
        if not config.adapt.motion:
            return encoder
        motion_directory = workdir / "motion"
        motion_config = _create_motion_config(config, motion_directory)
        # Opening the directory first rejects another run's directory before the long pretraining.
        with open_run_directory(workdir, self.get_stored_config(config)):
            runner.run(motion_config, motion_directory)
        return load_encoder([encoder, motion_directory], config.dtype)

    @override
    def create_data_source(
        self, config: ConfigDict, collection: VideoCollection, encoder: Encoder | None, workdir: Path
    ) -> SegmentSource:
        encoder = encoder or create_untrained_encoder(config)
        return SegmentSource(collection, encoder, workdir, config.adapt.max_segments)

    @override
    def plan_splits(self, config: ConfigDict, source: SegmentSource) -> SplitPlan:
        catalog = source.collection.get_split_catalog(config.data.split_number)

        def open_experiment(split_config: ConfigDict, run_directory: RunDirectory) -> Experiment:
            skipped_paths = run_directory.read_unreadable_videos()
            source.set_candidates(
                entry for entry in catalog.entries if entry.split != TEST and entry.path not in skipped_paths
            )
            return source.open_experiment(split_config, run_directory, catalog)

        return SplitPlan([config.data.split_number], open_experiment, functools.partial(run_adaptation, source))


register_task("adapt", AdaptTask())


def adapt(
    folder: str | Path,
    out: str | Path,
    encoder: EncoderLike | None = None,
    motion: bool = False,
    exclude: Patterns = (),
) -> Results:
    """Adapts an encoder to a directory of videos, without labels.

    Args:
        folder: The directory of videos.
        out: The run directory to create or resume. It can then be used wherever an encoder is accepted.
        encoder: The frozen encoder, or None for the default search encoder.
        motion: Whether to first pretrain a motion encoder on the videos, and ensemble it with `encoder`.
        exclude: Glob patterns of paths to skip.

    Returns:
        The contents of `results.json`.

    Raises:
        UserError: If there are too few readable videos, or `out` holds a different run.
    """
    overrides: dict[str, Any] = {}
    if encoder:
        overrides["encoder"] = "+".join(get_encoder_names(encoder, parse_local_or_gcs_path(out)))
    if isinstance(encoder, Encoder):
        overrides["dtype"] = encoder.dtype
    overrides |= {
        "data.path": parse_local_path(folder),
        "data.exclude": ",".join(parse_patterns(exclude)),
        "adapt.motion": motion,
    }
    return runner.run(load_config("adapt", overrides), out)
