"""Orbax checkpoints with checksums. The two latest checkpoints and the best one on validation are kept."""

import contextlib
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_managers as policies

from tcgl_jax.errors import UserError
from tcgl_jax.runtime import mesh
from tcgl_jax.utils.paths import resolve_path

FORMAT_VERSION = 1
# The names of a checkpoint's two Orbax items, which are also its subdirectories.
STATE_ITEM = "state"
METADATA_ITEM = "description"

_OS_ERROR_PATTERN = re.compile("No space left on device|Disk quota exceeded|File too large|Permission denied")
# TensorStore appends further lines and "[key=value]" payloads to its messages.
_ERROR_DETAILS_PATTERN = re.compile(r"\n| \[\w+=")
_MAX_ERROR_SUMMARY_LENGTH = 300


class ChecksumMismatchError(Exception):
    """A restored array differs from the one that was saved."""


def _compute_checksums(arrays: Any) -> dict[str, int]:
    """Returns the CRC-32 of each array by its path. Orbax detects missing and truncated files, but no changed byte."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): zlib.crc32(np.asarray(array).tobytes())
        for path, array in jax.tree.leaves_with_path(arrays)
    }


def verify_checksums(arrays: Any, metadata: dict[str, Any]) -> None:
    """Compares restored arrays with the checksums that were saved with them.

    Args:
        arrays: A checkpoint's state, or a subtree with the same paths.
        metadata: The checkpoint's metadata. Arrays for which it has no checksum are accepted.

    Raises:
        ChecksumMismatchError: If an array does not match its checksum.
    """
    expected_checksums = metadata.get("checksums", {})
    for name, checksum in _compute_checksums(arrays).items():
        if expected_checksums.get(name, checksum) != checksum:
            raise ChecksumMismatchError(f"{name} does not match its checksum")


def summarize_error(error: BaseException) -> str:
    """Returns a one-line summary of the root cause of `error`, since TensorStore's messages are very long."""
    while error.__cause__:
        error = error.__cause__
    message = str(error)
    if os_error := _OS_ERROR_PATTERN.search(message):
        return os_error.group()
    summary = _ERROR_DETAILS_PATTERN.split(message.strip())[0]
    return summary[:_MAX_ERROR_SUMMARY_LENGTH] or type(error).__name__


@contextlib.contextmanager
def _reraise_as_user_error(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax and TensorStore raise plain `Exception`s.
        raise UserError(f"{message}: {summarize_error(error)}") from error


def _get_selection_metric(validation_metrics: Any) -> float:
    """Returns the metric whose minimum defines the best checkpoint."""
    name = "validation_error" if "validation_error" in validation_metrics else "validation_loss"
    return float(validation_metrics[name])


class CheckpointManager:
    """Saves and restores checkpoints. Each holds a pytree of arrays and JSON metadata, and is written atomically.

    The constructor and all methods that read or write files raise `UserError` if that fails.

    Args:
        directory: A local or `gs://` directory, with one subdirectory per saved step.
        read_only: Whether to skip creating the directory and deleting incomplete checkpoints in it.
    """

    def __init__(self, directory: Path, read_only: bool = False) -> None:
        self._directory = resolve_path(directory)
        self._write_error_message = f"Cannot write a checkpoint in {self._directory}; the earlier ones are untouched"
        keep_best = policies.BestN(
            get_metric_fn=_get_selection_metric, reverse=True, n=1, keep_checkpoints_without_metrics=False
        )
        # The latest checkpoint is needed to resume, and its predecessor is the fallback if it is corrupted.
        keep_latest = policies.LatestN(2)
        options = ocp.CheckpointManagerOptions(
            best_fn=_get_selection_metric,
            best_mode="min",
            preservation_policy=policies.AnyPreservationPolicy([keep_latest, keep_best]),
            cleanup_tmp_directories=not read_only,
            create=not read_only,
        )
        with _reraise_as_user_error(f"Cannot open the checkpoints in {self._directory}"):
            self._manager = ocp.CheckpointManager(self._directory, options=options)

    def get_latest_step(self) -> int | None:
        """Returns the step of the latest checkpoint, or None if there are no checkpoints."""
        return self._manager.latest_step()

    def get_best_step(self) -> int | None:
        """Returns the step with the best validation metric, or the latest step if no checkpoint has metrics."""
        return self._manager.best_step() or self.get_latest_step()

    def save(self, step: int, arrays: Any, metadata: dict[str, Any], validation_metrics: dict[str, float]) -> None:
        """Copies `arrays` to host memory, then writes the checkpoint in the background.

        Args:
            step: The training step.
            arrays: A pytree of replicated arrays.
            metadata: JSON-serializable values. The format version and the checksums are added to them.
            validation_metrics: Either empty, or metrics that include `validation_error` or `validation_loss`.
                The best checkpoint is the one with the lowest error, or else the lowest loss.
        """
        # Orbax would write a slice from each replica, and replicas can differ by rounding.
        # Fetching a single replica ensures that the checksums match the written bytes.
        arrays = jax.device_get(arrays)
        metadata = {"format_version": FORMAT_VERSION, **metadata, "checksums": _compute_checksums(arrays)}
        items = {STATE_ITEM: ocp.args.PyTreeSave(arrays), METADATA_ITEM: ocp.args.JsonSave(metadata)}
        with _reraise_as_user_error(self._write_error_message):
            self._manager.save(step, args=ocp.args.Composite(**items), metrics=validation_metrics or None, force=True)

    def read_metadata(self, step: int) -> dict[str, Any]:
        """Reads a checkpoint's metadata.

        Args:
            step: The checkpoint's step.

        Returns:
            The metadata that was passed to `save`, with `format_version` and `checksums`.

        Raises:
            UserError: If the checkpoint cannot be read or has an unsupported format version.
        """
        metadata: dict[str, Any] = self._restore_item(step, METADATA_ITEM, ocp.args.JsonRestore())
        format_version = metadata.get("format_version")
        if format_version != FORMAT_VERSION:
            raise UserError(
                f"{self._directory} was written in a newer format (format_version={format_version}, expected "
                f"{FORMAT_VERSION}). Upgrade tcgl_jax to open it."
            )
        return metadata

    def restore(self, step: int, template: Any) -> Any:
        """Restores all or part of a checkpoint's arrays.

        Args:
            step: The checkpoint's step.
            template: A pytree of arrays or `jax.ShapeDtypeStruct`s. Only its paths are restored.

        Returns:
            A pytree with the structure of `template`, replicated on the current devices.

        Raises:
            UserError: If an array is missing, has a different shape or does not match its checksum.
        """
        sharding = mesh.get_replicated_sharding()
        template = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), template)
        restore_args = ocp.checkpoint_utils.construct_restore_args(template)
        arrays = self._restore_item(
            step, STATE_ITEM, ocp.args.PyTreeRestore(template, restore_args, partial_restore=True)
        )
        for path, leaf in jax.tree.leaves_with_path(arrays):
            if not isinstance(leaf, jax.Array):
                raise UserError(f"Checkpoint {self._directory / str(step)} lacks {jax.tree_util.keystr(path)}.")
        metadata = self.read_metadata(step)
        with self._translate_read_errors(step):
            verify_checksums(arrays, metadata)
        return arrays

    def wait_until_finished(self) -> None:
        """Blocks until any background write is complete."""
        with _reraise_as_user_error(self._write_error_message):
            self._manager.wait_until_finished()

    def close(self) -> None:
        """Waits for any background write, then releases the manager's resources."""
        with _reraise_as_user_error(self._write_error_message):
            self._manager.close()

    def _translate_read_errors(self, step: int) -> contextlib.AbstractContextManager[None]:
        return _reraise_as_user_error(f"Cannot open checkpoint {self._directory / str(step)}")

    def _restore_item(self, step: int, item_name: str, item_args: Any) -> Any:
        with self._translate_read_errors(step):
            return self._manager.restore(step, args=ocp.args.Composite(**{item_name: item_args}))[item_name]
