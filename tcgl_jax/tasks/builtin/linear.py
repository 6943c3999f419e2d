"""The `linear` task: action recognition with a linear probe on a frozen encoder's embeddings."""

import contextlib
import dataclasses
from pathlib import Path
from typing import override

import numpy as np
from ml_collections import ConfigDict

from tcgl_jax.config.keys import HOLDOUT_KEYS
from tcgl_jax.config.validation import require_encoder
from tcgl_jax.data_pipelines.datasets.collection import VideoCollection
from tcgl_jax.encoders.base import Encoder
from tcgl_jax.encoders.serialization.encoder_state import restore_common_fields, serialize_encoder
from tcgl_jax.reports.scores import to_baseline_results
from tcgl_jax.runtime import mesh
from tcgl_jax.tasks.base import Task
from tcgl_jax.tasks.components.recognition import RecognitionSplit, require_classifier_labels
from tcgl_jax.tasks.data_sources import DataSource, select_data_source
from tcgl_jax.tasks.experiment import Experiment, Outcome
from tcgl_jax.tasks.registry import register_task
from tcgl_jax.tasks.splits import SplitPlan, plan_holdout_splits
from tcgl_jax.training.checkpoints import CheckpointManager
from tcgl_jax.utils.arrays import LinearHead, compute_logits


def _fit_head(split: RecognitionSplit, embeddings: np.ndarray) -> LinearHead:
    """Fits a probe to the training and validation rows of `embeddings` [test + train + validation, D]."""
    labeled_embeddings = embeddings[len(split.test) :]
    return split.fit_probe(labeled_embeddings, split.select_penalty(labeled_embeddings))


def _save_classifier(split: RecognitionSplit, classifier: Encoder) -> Encoder:
    """Saves `classifier` as a checkpoint, and returns it with the fields that loading the checkpoint would give."""
    experiment = split.experiment
    if experiment.extracted:  # The feature source has already stored the encoder in the run directory.
        arrays = {"params": {"head": classifier.head}}
    else:
        arrays, _ = serialize_encoder(classifier)
    with contextlib.closing(CheckpointManager(experiment.workdir / "checkpoints")) as checkpoints:
        # A new step, so that any previous probe remains until this one is completely written.
        step = (checkpoints.get_latest_step() or 0) + 1
        checkpoints.save(step, mesh.replicate(arrays), split.metadata, {})
    return dataclasses.replace(classifier, **restore_common_fields(arrays, split.metadata, experiment.config.dtype))


def run_linear_probe(experiment: Experiment) -> Outcome:
    """Fits, saves and evaluates a probe on the experiment's encoder, and evaluates another on a baseline."""
    split = RecognitionSplit(experiment)
    gallery = split.train + split.validation
    encoder, embeddings, baseline_name, baseline_embeddings = experiment.embed_with_baseline(
        experiment.encoder, split.test + gallery
    )
    head = _fit_head(split, embeddings)
    baseline_logits = compute_logits(_fit_head(split, baseline_embeddings), baseline_embeddings[: len(split.test)])
    baseline = to_baseline_results(baseline_name, split.compute_test_metrics(baseline_logits))
    classifier = _save_classifier(split, dataclasses.replace(encoder, classes=split.classes, head=head))
    return split.evaluate_classifier(classifier, gallery, embeddings, baseline)


class LinearProbeTask(Task[DataSource]):
    """Reads prepared frames for a backbone, and cached features for any other encoder."""

    config_keys = HOLDOUT_KEYS

    @override
    def validate_config(self, config: ConfigDict, device_count: int) -> None:
        super().validate_config(config, device_count)
        require_encoder(config)

    @override
    def create_data_source(
        self, config: ConfigDict, collection: VideoCollection, encoder: Encoder | None, workdir: Path
    ) -> DataSource:
        return select_data_source(config, collection, encoder, workdir)

    @override
    def plan_splits(self, config: ConfigDict, source: DataSource) -> SplitPlan:
        return plan_holdout_splits(source, run_linear_probe, validate_labels=require_classifier_labels)


register_task("linear", LinearProbeTask())
