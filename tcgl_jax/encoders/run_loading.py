"""Loading the encoder of a run directory."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from tcgl_jax.encoders.adapted import AdaptedEncoder
from tcgl_jax.encoders.base import Encoder
from tcgl_jax.encoders.fine_tuning import TowerSplit
from tcgl_jax.encoders.pinning import load_pinned_encoder
from tcgl_jax.encoders.registry import get_registered_encoder_names
from tcgl_jax.encoders.serialization.encoder_state import (
    deserialize_encoder,
    get_expected_shapes,
    get_head_shapes,
    read_encoder,
    restore_common_fields,
)
from tcgl_jax.encoders.serialization.export_format import read_export
from tcgl_jax.errors import UserError
from tcgl_jax.models.adapter import get_adapter_shapes

if TYPE_CHECKING:
    from tcgl_jax.training.checkpoints import CheckpointManager

# A fine-tuning run has this file if its linear probe was better than the fine-tuned model.
PROBE_FILE_NAME = "probe.safetensors"
# The model of a few-shot or zero-shot run.
MATCHER_FILE_NAME = "matcher.safetensors"


@contextlib.contextmanager
def open_best_checkpoint(run_directory: Path) -> Iterator[tuple["CheckpointManager", int]]:
    """Opens a run's checkpoints for reading.

    Args:
        run_directory: The run.

    Yields:
        The checkpoint manager, and the step with the best validation result.

    Raises:
        UserError: If `run_directory` is not a run, or has no checkpoint yet.
    """
    if not (run_directory / "checkpoints").is_dir():
        nested_runs = sorted(path.parent for path in run_directory.glob("*/checkpoints"))
        if nested_runs:
            hint = f"Did you mean {nested_runs[0]}?"
        else:
            hint = f"The pretrained names are {', '.join(get_registered_encoder_names())}."
        raise UserError(f"{run_directory} is neither an exported file nor the directory of a training run. {hint}")
    from tcgl_jax.training.checkpoints import CheckpointManager  # Orbax takes a second to import.

    with contextlib.closing(CheckpointManager(run_directory / "checkpoints", read_only=True)) as checkpoints:
        step = checkpoints.get_best_step()
        if step is None:
            raise UserError(f"{run_directory} has not saved a checkpoint yet.")
        yield checkpoints, step


def _restore_on_base_encoder(
    base: Encoder, checkpoints: "CheckpointManager", step: int, metadata: dict[str, Any], dtype: str
) -> Encoder:
    """Restores what a run trained on top of `base`: an adapter, or a classifier head and any fine-tuned blocks."""

    def restore_params(name: str, template: Any) -> Any:
        return jax.device_get(checkpoints.restore(step, {"params": {name: template}}))["params"][name]

    if adapter_metadata := metadata.get("adapter"):
        params = restore_params("adapter", get_adapter_shapes(base.dimensions, adapter_metadata["width"]))
        center = np.array(adapter_metadata["centre"], np.float32)
        return AdaptedEncoder(base, center, params, **restore_common_fields({}, metadata, dtype))
    if not metadata["classes"]:
        return base
    encoder = base
    if "first_tuned_block" in metadata:
        split = TowerSplit.from_block_index(base, metadata["first_tuned_block"])
        encoder = split.to_tuned_encoder(restore_params("backbone", split.load_tail_params()))
    head = restore_params("head", get_head_shapes(metadata["features"], len(metadata["classes"])))
    return dataclasses.replace(encoder, **restore_common_fields({"params": {"head": head}}, metadata, dtype))


def load_run_encoder(run_directory: Path, dtype: str) -> Encoder:
    """Loads the encoder of a run at its best checkpoint.

    Args:
        run_directory: The run. A few-shot or zero-shot run gives the frozen encoder that it used.
        dtype: The precision in which the encoder is to compute.

    Returns:
        The encoder, with its classes and head if the run trained a classifier.

    Raises:
        UserError: If `run_directory` is not a run, or has no checkpoint yet.
    """
    if (run_directory / PROBE_FILE_NAME).exists():
        return read_encoder(run_directory / PROBE_FILE_NAME, dtype)
    if (run_directory / MATCHER_FILE_NAME).exists():
        _, metadata = read_export(run_directory / MATCHER_FILE_NAME)
        return load_pinned_encoder(run_directory, metadata["encoder"], dtype)
    with open_best_checkpoint(run_directory) as (checkpoints, step):
        metadata = checkpoints.read_metadata(step)
        if "encoder" not in metadata:
            return deserialize_encoder(checkpoints.restore(step, get_expected_shapes(metadata)), metadata, dtype)
        base = load_pinned_encoder(run_directory, metadata["encoder"], dtype)
        return _restore_on_base_encoder(base, checkpoints, step, metadata, dtype)
