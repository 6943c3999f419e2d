"""The `pretrain` task: self-supervised TCGL pretraining, followed by retrieval if the videos have labels."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, override

import jax
from ml_collections import ConfigDict

from tcgl_jax.config.keys import BACKBONE_TRAINING_KEYS, HOLDOUT_KEYS
from tcgl_jax.config.validation import get_snippet_frames, require, validate_batch_size
from tcgl_jax.data_pipelines.datasets.collection import VideoCollection
from tcgl_jax.data_pipelines.datasets.dataset import Video, filter_labeled
from tcgl_jax.data_pipelines.sampling.clips import CropSampler, split_into_segments
from tcgl_jax.data_pipelines.sampling.examples import create_pretraining_examples
from tcgl_jax.encoders.backbone import BackboneEncoder
from tcgl_jax.encoders.base import Encoder
from tcgl_jax.encoders.serialization.encoder_state import deserialize_backbone
from tcgl_jax.errors import UserError
from tcgl_jax.evaluation.retrieval import compute_feature_spread
from tcgl_jax.models.end_to_end import BackboneTCGL
from tcgl_jax.models.heads.order import get_chance_order_accuracy
from tcgl_jax.reports.scores import Results
from tcgl_jax.runtime.batching import map_over_examples
from tcgl_jax.runtime.compilation import FAST_COMPILE_OPTIONS, NetworkJit
from tcgl_jax.tasks.base import Task
from tcgl_jax.tasks.components.histogram_view import load_or_fit_histogram_view
from tcgl_jax.tasks.components.retrieval_scoring import compute_recall, evaluate_retrieval, has_enough_labels
from tcgl_jax.tasks.data_sources import DataSource, select_data_source
from tcgl_jax.tasks.experiment import Experiment, Outcome
from tcgl_jax.tasks.networks import build_tcgl, get_pretraining_batch_shapes, lower_train_step
from tcgl_jax.tasks.registry import register_task
from tcgl_jax.tasks.sizing import resolve_step_count
from tcgl_jax.tasks.splits import SplitPlan, plan_holdout_splits
from tcgl_jax.training.loop import TrainingJob, train_and_evaluate
from tcgl_jax.training.train_step import create_rngs

# The held-out loss compares all snippets with each other, so its cost is quadratic in this count.
_MAX_HELD_OUT_SEGMENTS = 1000
_MIN_SNIPPET_COUNT = 2
_MAX_SNIPPET_COUNT = 6


class _Evaluator:
    """Evaluates the pretraining objective and the embeddings on held-out videos."""

    def __init__(self, experiment: Experiment, model: BackboneTCGL, metadata: dict[str, Any]) -> None:
        self._experiment = experiment
        self._metadata = metadata
        self._encode = NetworkJit(functools.partial(model.apply, train=False, method="encode"))
        self._compute_losses = jax.jit(
            functools.partial(model.apply, train=False, method="compute_losses"), compiler_options=FAST_COMPILE_OPTIONS
        )

    def _compute_objective_metrics(self, variables: Any, videos: Sequence[Video]) -> dict[str, float]:
        """Returns the metrics of the objective on all `videos` as one batch, so `eval.batch_size` has no effect."""
        experiment = self._experiment
        config = experiment.config
        seed = config.data.split_seed
        segments = split_into_segments(videos, config.data.segment_frames)
        examples = create_pretraining_examples(segments, config.sampling, CropSampler.from_config(config), seed)

        def encode_batch(batch: dict[str, Any]) -> tuple[Any, jax.Array, jax.Array]:
            return self._encode(variables, batch["clips"], grid=batch.get("grid")), batch["order"], batch["sources"]

        features, order, sources = map_over_examples(
            encode_batch,
            experiment.create_batch_fn(examples),
            min(len(segments), _MAX_HELD_OUT_SEGMENTS),
            config.eval.batch_size,
        )
        metrics: Any = self._compute_losses(jax.device_get(variables), features, order, sources, rngs=create_rngs(seed))
        return {name: float(value) for name, value in metrics.items()}

    def evaluate_checkpoint(self, variables: Any) -> dict[str, float]:
        """Returns the validation loss, which selects the best checkpoint, and the kNN monitor, which does not."""
        experiment = self._experiment
        config = experiment.config
        dataset = experiment.dataset
        if not dataset.validation:
            return {}
        metrics = self._compute_objective_metrics(variables, dataset.validation)
        validation_videos = experiment.subsample_videos(dataset.validation)
        queries = filter_labeled(validation_videos)
        gallery = experiment.subsample_videos(filter_labeled(dataset.train))
        videos = queries + gallery if queries else validation_videos
        encoder = deserialize_backbone(variables, self._metadata, config.dtype)
        embeddings = experiment.embed_videos(encoder, videos, config.eval.monitor_clips)
        metrics["feature_spread"] = compute_feature_spread(embeddings)
        if queries and gallery:
            recall, _ = compute_recall(embeddings, queries, gallery)
            metrics["recall_at_1"] = recall["recall_at_1"]
        return metrics

    def evaluate_order_prediction(self, variables: Any, videos: Sequence[Video]) -> Results:
        """Returns the accuracy of snippet order prediction on `videos`, with its chance level as the baseline."""
        config = self._experiment.config
        metrics = self._compute_objective_metrics(variables, videos)
        (name,) = (name for name in metrics if name.startswith("order_accuracy"))
        chance_accuracy = get_chance_order_accuracy(config.sampling.snippets, config.loss.order_reads_graph)
        return {name: metrics[name], f"baseline_{name}": chance_accuracy}


def _embed_report_examples(experiment: Experiment, encoder: BackboneEncoder, held_out: Sequence[Video]) -> Outcome:
    """Returns the outcome for a dataset without enough labels: no scores, but embeddings for the report."""
    queries = experiment.subsample_videos(held_out or experiment.dataset.train[:1])
    gallery = experiment.subsample_videos(experiment.dataset.train)
    embeddings = experiment.embed_videos(encoder, queries + gallery, experiment.config.eval.monitor_clips)
    return Outcome({"videos_evaluated": len(held_out)}, encoder, queries, gallery, embeddings)


def run_pretraining(experiment: Experiment) -> Outcome:
    """Pretrains a backbone, and evaluates the order prediction and retrieval of its best checkpoint."""
    config = experiment.config
    dataset = experiment.dataset
    model = build_tcgl(config)
    metadata = experiment.create_checkpoint_metadata()
    evaluator = _Evaluator(experiment, model, metadata)
    initial_variables, positives = load_or_fit_histogram_view(experiment)
    segments = split_into_segments(dataset.train, config.data.segment_frames)
    crop_sampler = CropSampler.from_config(config)
    examples = create_pretraining_examples(segments, config.sampling, crop_sampler, config.seed, positives)
    job = TrainingJob(
        model=model,
        batch_shapes=get_pretraining_batch_shapes(config),
        examples_per_epoch=len(segments),
        make_batches=experiment.create_batch_fn(examples),
        evaluate=evaluator.evaluate_checkpoint,
        metadata=metadata,
        pretrained_variables=initial_variables,
        has_static_shapes=True,
    )
    variables, best_step = train_and_evaluate(job, resolve_step_count(config, len(segments)), experiment.workdir)

    encoder = deserialize_backbone(variables, metadata, config.dtype)
    held_out_videos = dataset.test or dataset.validation
    if has_enough_labels(dataset.train, dataset.test):
        outcome = evaluate_retrieval(experiment, encoder)
    else:
        outcome = _embed_report_examples(experiment, encoder, held_out_videos)
    order_results = evaluator.evaluate_order_prediction(variables, held_out_videos) if held_out_videos else {}
    return dataclasses.replace(outcome, results={**order_results, **outcome.results, "best_step": best_step})


class PretrainTask(Task[DataSource]):
    """Reads prepared frames. If `encoder` is set, it must be a backbone, and training starts from its weights."""

    config_keys: ClassVar[tuple[str, ...]] = (
        *HOLDOUT_KEYS,
        *BACKBONE_TRAINING_KEYS,
        "sampling",
        "loss",
        "eval.feature",
    )
    trains_backbone = True

    @override
    def validate_config(self, config: ConfigDict, device_count: int) -> None:
        super().validate_config(config, device_count)
        validate_batch_size(config.train, device_count)
        sampling = config.sampling
        snippet_frames = get_snippet_frames(sampling, config.clip.frames)
        require(
            snippet_frames % sampling.frame_sets == 0,
            f"A snippet's frame count ({snippet_frames}, from clip.frames and sampling.snippet_frames) must be a "
            f"multiple of sampling.frame_sets ({sampling.frame_sets}).",
        )
        require(snippet_frames > 1 or config.clip.frames == 1, "sampling.snippet_frames must be 0 or >= 2, got 1.")
        require(
            _MIN_SNIPPET_COUNT <= sampling.snippets <= _MAX_SNIPPET_COUNT,
            f"sampling.snippets must be in [{_MIN_SNIPPET_COUNT}, {_MAX_SNIPPET_COUNT}], got {sampling.snippets}.",
        )
        microbatch_size = config.train.batch_size // config.train.accumulation
        require(
            not config.loss.lambda_video or min(sampling.tuples, microbatch_size) > 1,
            "The contrast between videos needs sampling.tuples >= 2 and train.batch_size / train.accumulation >= 2, "
            f"got {sampling.tuples} and {microbatch_size}. Set loss.lambda_video=0 to disable it.",
        )

    @override
    def validate_non_backbone_encoder(self, config: ConfigDict, encoder: Encoder) -> None:
        raise UserError(
            f"encoder={config.encoder} is not a TCGL backbone, which pretraining requires. "
            "To improve it without labels, use --config=adapt."
        )

    @override
    def create_data_source(
        self, config: ConfigDict, collection: VideoCollection, encoder: Encoder | None, workdir: Path
    ) -> DataSource:
        return select_data_source(config, collection, encoder, workdir)

    @override
    def plan_splits(self, config: ConfigDict, source: DataSource) -> SplitPlan:
        return plan_holdout_splits(source, run_pretraining)

    @override
    def lower_step(self, config: ConfigDict) -> jax.stages.Lowered:
        return lower_train_step(config, build_tcgl(config), get_pretraining_batch_shapes(config))


register_task("pretrain", PretrainTask())
