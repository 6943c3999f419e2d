"""The training loop, with logging, validation, checkpointing and resumption."""

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Generator
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from ml_collections import ConfigDict

from tcgl_jax.errors import UserError
from tcgl_jax.runtime import hosts, mesh
from tcgl_jax.runtime.compilation import compile_in_background
from tcgl_jax.training.checkpoints import CheckpointManager
from tcgl_jax.training.interrupts import defer_interrupts
from tcgl_jax.training.loss_scaling import create_dynamic_scale, serialize_dynamic_scale
from tcgl_jax.training.metrics import MetricWriter
from tcgl_jax.training.optimizers import create_learning_rate_schedule, create_optimizer
from tcgl_jax.training.train_step import (
    Batch,
    Metrics,
    TrainState,
    create_replicated_train_state,
    create_train_state,
    create_train_step,
    init_variables,
)
from tcgl_jax.utils.progress import create_progress_bar

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrainingJob:
    """The task-specific inputs of `train_and_evaluate`.

    Attributes:
        model: A Flax module for which `model(**batch, train=True)` returns scalar metrics, including `loss`.
        batch_shapes: A global batch of `jax.ShapeDtypeStruct`s.
        examples_per_epoch: The number of training examples in one epoch.
        make_batches: Maps (example positions in the run, global batch size, host index, host count) to a generator of
            this host's shard of each batch.
        evaluate: Maps the model's variables to validation metrics. They are either empty or include `error` or `loss`,
            whose minimum selects the best checkpoint.
        metadata: JSON-serializable values to store with every checkpoint.
        pretrained_variables: A subtree of the model's variables that replaces their random initial values.
        videos_per_example: The number of videos in one example, for the `videos_per_second` metric.
        has_static_shapes: Whether every global batch has exactly `batch_shapes`. If so, the train step compiles in
            the background while the state is initialized and the input pipeline starts.
    """

    model: nn.Module
    batch_shapes: Batch
    examples_per_epoch: int
    make_batches: Callable[[range, int, int, int], Generator[Batch]]
    evaluate: Callable[[Any], dict[str, float]]
    metadata: dict[str, Any]
    pretrained_variables: dict[str, Any] = dataclasses.field(default_factory=dict)
    videos_per_example: int = 1
    has_static_shapes: bool = False


def compute_total_steps(train_config: ConfigDict, examples_per_epoch: int) -> int:
    """Returns `train_config.steps` or, if that is 0, the number of steps in `train_config.epochs` epochs."""
    return int(train_config.steps or math.ceil(train_config.epochs * examples_per_epoch / train_config.batch_size))


@jax.jit
def _is_all_finite(arrays: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(arrays)]).all()


def _require_finite(arrays: Any, step: int) -> None:
    if not _is_all_finite(arrays):
        raise UserError(
            f"Training diverged by step {step}; earlier checkpoints are untouched. "
            "Try a lower optimizer.learning_rate in a new workdir."
        )


def _set_up_training(
    job: TrainingJob, config: ConfigDict, checkpoints: CheckpointManager, start_step: int, total_steps: int
) -> tuple[TrainState, Callable[[TrainState, Batch], tuple[TrainState, Metrics]]]:
    """Returns the state at `start_step`, restored from a checkpoint unless that is 0, and the train step."""
    optimizer = create_optimizer(config.optimizer, total_steps)
    train_step = create_train_step(job.model, optimizer, config.seed, config.train.accumulation)

    @functools.cache  # Tracing the initialization is slow, so it happens at most once, and only on demand.
    def get_abstract_state() -> TrainState:
        return jax.eval_shape(
            lambda: create_train_state(job.model, optimizer, 0, job.batch_shapes, job.pretrained_variables)
        )

    compilation = None
    if job.has_static_shapes:
        compilation = compile_in_background(train_step.lower(get_abstract_state(), job.batch_shapes))

    if start_step:
        dynamic_scale = create_dynamic_scale(job.model, start_step, checkpoints.read_metadata(start_step))
        arrays = checkpoints.restore(start_step, get_abstract_state().to_checkpoint())
        state = TrainState.from_checkpoint(arrays, mesh.replicate(dynamic_scale))
    else:
        state = create_replicated_train_state(
            job.model, optimizer, config.seed, job.batch_shapes, job.pretrained_variables
        )

    if compilation is None:
        return state, train_step
    # Only the first call waits for the compiler, so the input pipeline starts in the meantime.
    return state, lambda state, batch: compilation.result()(state, batch)


def _compute_validation_metrics(job: TrainingJob, state: TrainState, step: int) -> dict[str, float]:
    metrics = {f"validation_{name}": value for name, value in job.evaluate(state.variables).items()}
    if metrics:
        _require_finite(list(metrics.values()), step)
    return metrics


def _run_training_loop(
    job: TrainingJob,
    config: ConfigDict,
    workdir: Path,
    checkpoints: CheckpointManager,
    start_step: int,
    total_steps: int,
) -> None:
    """Runs steps `start_step + 1` to `total_steps`, and writes their metrics and checkpoints."""
    batch_size = config.train.batch_size
    learning_rate_schedule = create_learning_rate_schedule(config.optimizer, total_steps)
    state, train_step = _set_up_training(job, config, checkpoints, start_step, total_steps)
    device_kind = jax.devices()[0].device_kind
    _logger.info("Training steps %d to %d on %d x %s.", start_step + 1, total_steps, jax.device_count(), device_kind)

    example_positions = range(start_step * batch_size, total_steps * batch_size)
    with (
        defer_interrupts() as interrupt_event,
        closing(job.make_batches(example_positions, batch_size, *hosts.get_host_index_and_count())) as local_batches,
        closing(MetricWriter(workdir, start_step)) if hosts.is_primary_host() else nullcontext() as writer,
        create_progress_bar(
            "Training", "step", total=total_steps, initial=start_step, delay=0, leave=True, disable=not writer
        ) as progress_bar,
    ):
        metrics = None
        last_log_step = start_step
        last_log_time = time.perf_counter()
        for step, batch in enumerate(mesh.prefetch_to_devices(local_batches), start=start_step + 1):
            previous_metrics = metrics
            state, metrics = train_step(state, batch)
            # Waiting for the previous step leaves one step queued, which keeps the device busy and bounds memory.
            jax.block_until_ready(previous_metrics)
            progress_bar.update()

            should_evaluate = step % config.train.checkpoint_every == 0 or step == total_steps
            should_log = should_evaluate or step % config.train.log_every == 0
            # All hosts must stop at the same step. Polling synchronizes them, so it happens only when logging does.
            should_poll_interrupts = should_log or jax.process_count() == 1
            should_stop = should_poll_interrupts and hosts.is_true_on_any_host(interrupt_event.is_set())

            if should_log or should_stop:
                _require_finite((state, metrics), step)

            validation_metrics: dict[str, float] = {}
            if should_log:
                train_metrics = {name: float(value) for name, value in jax.device_get(metrics).items()}
                video_count = (step - last_log_step) * batch_size * job.videos_per_example
                train_metrics["videos_per_second"] = video_count / (time.perf_counter() - last_log_time)
                train_metrics["learning_rate"] = float(jnp.asarray(learning_rate_schedule(step - 1)))
                progress_bar.set_postfix(loss=train_metrics["loss"], refresh=False)
                if should_evaluate:
                    validation_metrics = _compute_validation_metrics(job, state, step)
                if writer:
                    writer.write(step, train_metrics | validation_metrics)
                last_log_step = step
                last_log_time = time.perf_counter()

            if should_evaluate or should_stop:
                metadata = job.metadata | serialize_dynamic_scale(state.dynamic_scale)
                checkpoints.save(step, state.to_checkpoint(), metadata, validation_metrics)
                if writer:
                    writer.upload_files()

            if should_stop:
                checkpoints.wait_until_finished()
                _logger.warning("Saved step %d. The same command resumes.", step)
                raise KeyboardInterrupt


def train_and_evaluate(job: TrainingJob, config: ConfigDict, workdir: Path) -> tuple[Any, int]:
    """Trains `job.model`, resuming from the latest checkpoint in `workdir` if there is one.

    Args:
        job: The model, the data and the validation function.
        config: The run's config. Its `seed`, `train` and `optimizer` are used.
        workdir: The directory for checkpoints and metrics.

    Returns:
        The variables of the checkpoint with the best validation metric, and its step. Without validation metrics,
        that is the latest checkpoint.

    Raises:
        UserError: If training diverges, a checkpoint cannot be read or written, or `workdir` is already past the last
            step.
        KeyboardInterrupt: On SIGINT or SIGTERM, after the current step is saved.
    """
    total_steps = compute_total_steps(config.train, job.examples_per_epoch)
    with closing(CheckpointManager(workdir / "checkpoints")) as checkpoints:
        start_step = checkpoints.get_latest_step() or 0
        if start_step > total_steps:
            raise UserError(
                f"{workdir} is already at step {start_step}, past the {total_steps} steps that the config specifies. "
                "Use a new workdir."
            )
        if start_step < total_steps:
            _run_training_loop(job, config, workdir, checkpoints, start_step, total_steps)
        checkpoints.wait_until_finished()
        best_step = checkpoints.get_best_step() or total_steps
        abstract_variables = jax.eval_shape(lambda: init_variables(job.model, 0, job.batch_shapes))
        return checkpoints.restore(best_step, abstract_variables), best_step
