"""The `finetune` task: action recognition by training a whole backbone, or the last blocks of a hub encoder."""

import functools
import math
from pathlib import Path
from typing import Any, override

import jax
from ml_collections import ConfigDict

from tcgl_jax.config.keys import BACKBONE_TRAINING_KEYS, HOLDOUT_KEYS
from tcgl_jax.config.loading import replace_values
from tcgl_jax.config.validation import validate_batch_size
from tcgl_jax.data_pipelines.datasets.collection import VideoCollection
from tcgl_jax.data_pipelines.sampling.clips import split_into_segments
from tcgl_jax.data_pipelines.sampling.examples import create_labeled_examples
from tcgl_jax.encoders.base import ClipSelection, Encoder
from tcgl_jax.encoders.fine_tuning import split_tower, supports_partial_fine_tuning
from tcgl_jax.encoders.serialization.encoder_state import deserialize_backbone
from tcgl_jax.errors import UserError
from tcgl_jax.tasks.base import Task
from tcgl_jax.tasks.components.hub_finetuning import run_hub_finetuning
from tcgl_jax.tasks.components.recognition import (
    RecognitionSplit,
    require_classifier_labels,
    select_fine_tuned_or_probe,
)
from tcgl_jax.tasks.data_sources import DataSource, FeatureSource, select_data_source
from tcgl_jax.tasks.experiment import Experiment, Outcome
from tcgl_jax.tasks.networks import (
    build_classifier,
    create_classifier_crop_sampler,
    get_classifier_batch_shapes,
    lower_train_step,
)
from tcgl_jax.tasks.registry import register_task
from tcgl_jax.tasks.sizing import resolve_learning_rate
from tcgl_jax.tasks.splits import SplitPlan, plan_holdout_splits
from tcgl_jax.training.loop import TrainingJob, train_and_evaluate
from tcgl_jax.utils.arrays import compute_logits

# The automatic values of `train.epochs`, `optimizer.learning_rate` and `train.accumulation`.
_BACKBONE_EPOCHS = 80
_HISTOGRAM_VIEW_EPOCHS = 30
_HUB_EPOCHS = 4
_HUB_LEARNING_RATE = 1e-5
_HUB_MAX_ACCUMULATION = 4
# The class count for the memory check, which runs before the labels are read.
_NOMINAL_CLASS_COUNT = 400


def _get_initial_variables(split: RecognitionSplit) -> dict[str, Any]:
    """Returns the pretrained variables of the backbone and, if it has a histogram view, a probe as the head."""
    experiment = split.experiment
    variables = experiment.get_pretrained_variables()
    if experiment.encoder and experiment.config.model.histogram_features:
        # The histogram view is frozen, and a head initialized to zero would learn less from it than a probe does.
        (embeddings,) = experiment.embed_videos_with_cache([experiment.encoder], split.train + split.validation)
        penalty = split.select_penalty(embeddings)
        variables["params"]["head"] = split.fit_probe(embeddings[: len(split.train)], penalty)
    return variables


def run_backbone_finetuning(experiment: Experiment) -> Outcome:
    """Trains every layer of a backbone on augmented clips of the labeled videos, and evaluates it."""
    config = experiment.config
    split = RecognitionSplit(experiment)

    def evaluate_checkpoint(variables: Any) -> dict[str, float]:
        videos = experiment.subsample_videos(split.validation)
        if not videos:
            return {}
        classifier = deserialize_backbone(variables, split.metadata, config.dtype)
        embeddings = experiment.embed_videos(classifier, videos, config.eval.monitor_clips)
        return split.compute_validation_metrics(compute_logits(classifier.head, embeddings), videos)

    segments = split_into_segments(split.train, config.data.segment_frames)
    examples = create_labeled_examples(segments, split.classes, create_classifier_crop_sampler(config), config.seed)
    job = TrainingJob(
        model=build_classifier(config, len(split.classes)),
        batch_shapes=get_classifier_batch_shapes(config),
        examples_per_epoch=len(segments),
        make_batches=experiment.create_batch_fn(examples),
        evaluate=evaluate_checkpoint,
        metadata=split.metadata,
        pretrained_variables=_get_initial_variables(split),
        has_static_shapes=True,
    )
    variables, best_step = train_and_evaluate(job, config, experiment.workdir)
    tuned_encoder = deserialize_backbone(variables, split.metadata, config.dtype)
    embed_fn = functools.partial(experiment.embed_videos, tuned_encoder, clip_count=config.eval.clips)
    return select_fine_tuned_or_probe(split, tuned_encoder, embed_fn, experiment.encoder, best_step)


class FinetuneTask(Task[DataSource]):
    """Reads prepared frames for a backbone, and for a hub encoder the cached input of its first tuned block."""

    config_keys = (*HOLDOUT_KEYS, *BACKBONE_TRAINING_KEYS, "classifier")
    trains_backbone = True

    @override
    def validate_config(self, config: ConfigDict, device_count: int) -> None:
        super().validate_config(config, device_count)
        validate_batch_size(config.train, device_count)

    @override
    def validate_non_backbone_encoder(self, config: ConfigDict, encoder: Encoder) -> None:
        super().validate_non_backbone_encoder(config, encoder)
        if not supports_partial_fine_tuning(encoder):
            raise UserError(
                f"finetune requires a TCGL backbone or a single hub model, got encoder={config.encoder}. "
                "To train a classifier on it, use --config=linear."
            )

    @override
    def resolve_config(self, config: ConfigDict, encoder: Encoder | None) -> ConfigDict:
        train = config.train
        if not (encoder and supports_partial_fine_tuning(encoder)):
            default_epochs = _HISTOGRAM_VIEW_EPOCHS if config.model.histogram_features else _BACKBONE_EPOCHS
            return replace_values(resolve_learning_rate(config), {"train.epochs": train.epochs or default_epochs})
        values = {
            "optimizer.learning_rate": config.optimizer.learning_rate or _HUB_LEARNING_RATE,
            "train.epochs": train.epochs or _HUB_EPOCHS,
        }
        if train.accumulation == 1:  # Gradient accumulation reduces memory, and changes no result.
            values["train.accumulation"] = math.gcd(train.batch_size // jax.device_count(), _HUB_MAX_ACCUMULATION)
        return replace_values(config, values)

    @override
    def create_data_source(
        self, config: ConfigDict, collection: VideoCollection, encoder: Encoder | None, workdir: Path
    ) -> DataSource:
        if not (encoder and supports_partial_fine_tuning(encoder)):
            return select_data_source(config, collection, encoder, workdir)
        tower = split_tower(encoder, config.classifier.blocks)
        clip_selection = ClipSelection(max_clips=config.eval.clips)
        return FeatureSource(collection, tower.feature_encoder, clip_selection, workdir, tower.frozen_encoder)

    @override
    def plan_splits(self, config: ConfigDict, source: DataSource) -> SplitPlan:
        run_experiment = run_hub_finetuning if isinstance(source, FeatureSource) else run_backbone_finetuning
        return plan_holdout_splits(source, run_experiment, validate_labels=require_classifier_labels)

    @override
    def lower_step(self, config: ConfigDict) -> jax.stages.Lowered:
        model = build_classifier(config, _NOMINAL_CLASS_COUNT)
        return lower_train_step(config, model, get_classifier_batch_shapes(config))


register_task("finetune", FinetuneTask())
