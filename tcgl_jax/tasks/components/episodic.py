"""The code that the few-shot and zero-shot tasks share: class splits, TARN's input and training, and results."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, override

import jax
import numpy as np
from flax import linen as nn
from ml_collections import ConfigDict

from tcgl_jax.classification.serialization import Matcher, compute_tarn_input, save_matcher
from tcgl_jax.config.keys import TRAINING_KEYS
from tcgl_jax.config.validation import require, require_encoder, require_training_length, validate_batch_size
from tcgl_jax.data_pipelines.datasets.catalog import Catalog, CatalogEntry
from tcgl_jax.data_pipelines.datasets.class_names import get_class_key
from tcgl_jax.data_pipelines.datasets.class_splits import ClassSplit
from tcgl_jax.data_pipelines.datasets.collection import VideoCollection
from tcgl_jax.data_pipelines.datasets.dataset import Video
from tcgl_jax.data_pipelines.sampling.episodes import create_episode_batch_fn
from tcgl_jax.encoders.base import ClipSelection, Encoder
from tcgl_jax.errors import UserError
from tcgl_jax.evaluation.statistics import compute_mean_and_confidence_interval, is_significantly_better
from tcgl_jax.models.tarn.layers import TARNConfig
from tcgl_jax.reports.scores import Results
from tcgl_jax.runtime import hosts
from tcgl_jax.tasks.base import Task
from tcgl_jax.tasks.data_sources import FeatureSource
from tcgl_jax.tasks.experiment import Experiment, count_training_overlap, create_untrained_encoder, get_example_batch
from tcgl_jax.training.loop import TrainingJob, train_and_evaluate
from tcgl_jax.utils.files import write_json

_MAX_EPISODE_COUNT = 10**6
_MAX_CLASS_SPLIT_COUNT = 1000


class _ClassSplitSource(FeatureSource):
    """A feature source for tasks that split one catalog by class, and so ignore the dataset's numbered splits."""

    def _list_entries(self) -> list[CatalogEntry]:
        return self.collection.get_catalog().entries


class EpisodicTask(Task[FeatureSource]):
    """A task that holds out classes, and recognizes them from the segment features of a frozen encoder."""

    config_keys: ClassVar[tuple[str, ...]] = (*TRAINING_KEYS, "episodes", "tarn", "classes.splits")

    @override
    def validate_config(self, config: ConfigDict, device_count: int) -> None:
        super().validate_config(config, device_count)
        require_encoder(config)
        require_training_length(config.train)
        validate_batch_size(config.train, device_count=1)  # A batch of episodes is repeated to fill the devices.
        episodes = config.episodes
        require(episodes.ways > 1, f"episodes.ways must be >= 2, got {episodes.ways}.")
        require(
            all(isinstance(shots, int) and shots > 0 for shots in episodes.extra_shots),
            f"episodes.extra_shots must be integers > 0, got {episodes.extra_shots}.",
        )
        for key in ("validation", "test"):
            require(
                episodes[key] <= _MAX_EPISODE_COUNT,
                f"episodes.{key} must be <= {_MAX_EPISODE_COUNT:,}, got {episodes[key]:,}.",
            )
        require(
            config.classes.splits <= _MAX_CLASS_SPLIT_COUNT,
            f"classes.splits must be <= {_MAX_CLASS_SPLIT_COUNT:,}, got {config.classes.splits:,}.",
        )

    @override
    def create_data_source(
        self, config: ConfigDict, collection: VideoCollection, encoder: Encoder | None, workdir: Path
    ) -> FeatureSource:
        clip_selection = ClipSelection(max_segments=config.episodes.max_segments)
        return _ClassSplitSource(collection, encoder or create_untrained_encoder(config), clip_selection, workdir)


def get_tarn_config(config: ConfigDict) -> TARNConfig:
    """Returns the architecture that the `tarn` section of `config` describes."""
    return TARNConfig(**{name: value for name, value in config.tarn.items() if name != "tries_network"})


def apply_class_split(catalog: Catalog, class_split: ClassSplit) -> Catalog:
    """Returns the labeled entries of `catalog`, each assigned to the part of `class_split` that has its class."""
    entries = [dataclasses.replace(entry, split=class_split[entry.label]) for entry in catalog.entries if entry.label]
    return Catalog(entries, catalog.missing)


def get_labels(videos: Sequence[Video]) -> np.ndarray:
    """Returns the class name of each of the `videos`, as an array of strings."""
    return np.array([video.label for video in videos])


def compute_tarn_inputs(experiment: Experiment, videos: Sequence[Video]) -> list[np.ndarray]:
    """Returns the features [segments, frames, D] of each of the `videos`.

    Raises:
        UserError: If `tarn.embedding` is "frames", but the encoder gives only one feature for each segment.
    """
    architecture = get_tarn_config(experiment.config)
    max_segments = experiment.config.episodes.max_segments
    video_features = [
        compute_tarn_input(experiment.frozen_encoder, experiment.extracted[video], architecture, max_segments)
        for video in videos
    ]
    _, frames_per_segment, _ = video_features[0].shape
    if architecture.embedding == "frames" and frames_per_segment == 1:
        raise UserError("tarn.embedding=frames (TARN-f) needs a feature for each frame: use the resnet50 encoder.")
    return video_features


def train_tarn(
    experiment: Experiment,
    model: nn.Module,
    video_features: Sequence[np.ndarray],
    sample_episode: Callable[[int], np.ndarray],
    get_extra_inputs: Callable[[np.ndarray], dict[str, np.ndarray]],
    check_predictions: Callable[[Any], np.ndarray],
    validation_labels: np.ndarray,
) -> tuple[Any, int]:
    """Trains a TARN network on episodes of the training classes.

    With `tarn.corrects`, the network only corrects a closed-form score. It is then trained only if
    `tarn.tries_network` is set, and kept only if it is significantly better than that score on the validation classes.

    Args:
        experiment: The experiment.
        model: The TARN model.
        video_features: [segments, frames, D] for each training video.
        sample_episode: Returns the indices into `video_features` of the episode at a position in the run.
        get_extra_inputs: Returns the model's inputs other than the features, given the video indices of a batch.
        check_predictions: Returns whether each validation prediction is correct, given the network's parameters or
            None for the closed-form score alone.
        validation_labels: The true class of each validation prediction.

    Returns:
        The parameters with the best validation accuracy and their step, or None and 0 if no network is kept.
    """
    config = experiment.config
    if config.tarn.corrects and not config.tarn.tries_network:
        return None, 0

    def evaluate_checkpoint(variables: Any) -> dict[str, float]:
        accuracy = float(check_predictions(jax.device_get(variables["params"])).mean())
        return {"accuracy": accuracy, "error": 1 - accuracy}

    batch_fn = create_episode_batch_fn(video_features, sample_episode, get_extra_inputs, jax.device_count())
    videos_per_episode = sample_episode(0).size
    job = TrainingJob(
        model=model,
        batch_shapes=get_example_batch(batch_fn),
        examples_per_epoch=len(video_features) // videos_per_episode + 1,
        make_batches=batch_fn,
        evaluate=evaluate_checkpoint,
        metadata=experiment.identity | {"seen_videos": None, "classes": []},
        videos_per_example=videos_per_episode,
    )
    variables, best_step = train_and_evaluate(job, config, experiment.workdir)
    params = jax.device_get(variables["params"])
    if config.tarn.corrects and not is_significantly_better(
        check_predictions(params), check_predictions(None), validation_labels
    ):
        return None, 0
    return params, best_step


def compute_accuracy_results(
    is_correct: np.ndarray, is_baseline_correct: np.ndarray, cluster_ids: np.ndarray, name: str = "accuracy"
) -> Results:
    """Compares the accuracy of a model with that of a baseline on the same predictions.

    Args:
        is_correct: Whether each of the model's predictions is correct.
        is_baseline_correct: The same for the baseline, in the same shape.
        cluster_ids: For each flattened prediction, its episode or recording. Predictions in a cluster are correlated.
        name: The name of the accuracy in the results.

    Returns:
        `NAME`, `baseline_NAME` and `NAME_gain`, each with the half-width of its 95% interval as `..._ci95`.
    """
    values_by_key = {
        name: is_correct,
        f"baseline_{name}": is_baseline_correct,
        f"{name}_gain": is_correct.astype(float) - is_baseline_correct,
    }
    results: Results = {}
    for key, values in values_by_key.items():
        results[key], results[f"{key}_ci95"] = compute_mean_and_confidence_interval(values.ravel(), cluster_ids)
    return results


def _get_class_names(videos: Sequence[Video]) -> list[str]:
    return sorted(set(get_labels(videos).tolist()))


def save_model(experiment: Experiment, matcher: Matcher, **metadata: Any) -> None:
    """Writes `matcher`, with additional `metadata`, and `class_split.json` to the run directory."""
    if not hosts.is_primary_host():
        return
    encoder_metadata = {
        "encoder": experiment.identity["encoder"],
        "max_segments": experiment.config.episodes.max_segments,
    }
    save_matcher(experiment.workdir, matcher, encoder_metadata | metadata)
    dataset = experiment.dataset
    class_split = {
        "train": _get_class_names(dataset.train),
        "validation": _get_class_names(dataset.validation),
        "test": _get_class_names(dataset.test),
    }
    write_json(experiment.workdir / "class_split.json", class_split)


def describe_evaluation(experiment: Experiment, best_step: int) -> Results:
    """Returns results on the class count, `best_step`, and any overlap with the encoder's training data."""
    encoder = experiment.frozen_encoder
    test_classes = _get_class_names(experiment.dataset.test)
    results: Results = {
        "classes": len(test_classes),
        "best_step": best_step,
        "encoder_trained_on": encoder.training_data_description,
        **count_training_overlap(encoder, experiment.dataset.test),
    }
    if encoder.classes:
        shared_classes = set(map(get_class_key, encoder.classes)) & set(map(get_class_key, test_classes))
        results["test_classes_seen_in_training"] = len(shared_classes)
    return results
