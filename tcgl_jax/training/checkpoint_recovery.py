"""Detects corrupted checkpoints and quarantines them, so that a run resumes from the latest intact one.

A transient failure, such as a network error or a lack of memory, never causes a checkpoint to be moved.
"""

import json
import logging
import re
import secrets
import time
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from tcgl_jax.errors import UserError
from tcgl_jax.runtime import hosts
from tcgl_jax.training.checkpoints import (
    FORMAT_VERSION,
    METADATA_ITEM,
    STATE_ITEM,
    ChecksumMismatchError,
    summarize_error,
    verify_checksums,
)
from tcgl_jax.utils.files import read_json
from tcgl_jax.utils.paths import is_gcs_path, resolve_path

_logger = logging.getLogger(__name__)

_RETRY_DELAY_SECONDS = 1.0
_CORRUPTION_ERROR_TYPES = (ChecksumMismatchError, json.JSONDecodeError, UnicodeDecodeError, KeyError, FileNotFoundError)
# Matches the messages with which TensorStore and Orbax report invalid, truncated or missing data.
_CORRUPTION_MESSAGE_PATTERN = re.compile(
    r"^(DATA_LOSS|OUT_OF_RANGE|NOT_FOUND|FAILED_PRECONDITION|Unknown type)|: Error decoding "
)


def _verify_checkpoint(step_directory: Path) -> None:
    """Restores a checkpoint and verifies its checksums, unless it has an unsupported format version.

    The arrays are read into this host's memory, so that no device and no other host can cause a failure.
    """
    metadata = read_json(step_directory / METADATA_ITEM / "metadata")
    if metadata["format_version"] != FORMAT_VERSION:
        return
    for orbax_json_path in (step_directory / "_CHECKPOINT_METADATA", *step_directory.glob("metrics/metrics")):
        read_json(orbax_json_path)
    handler = ocp.PyTreeCheckpointHandler()
    state_directory = step_directory / STATE_ITEM
    saved_tree = handler.metadata(state_directory).tree
    restore_args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), saved_tree)
    arrays = handler.restore(state_directory, args=ocp.args.PyTreeRestore(restore_args=restore_args))
    verify_checksums(arrays, metadata)


def _find_verification_error(step_directory: Path) -> BaseException | None:
    """Returns the underlying error if verifying the checkpoint fails, and None otherwise."""
    try:
        _verify_checkpoint(step_directory)
    except Exception as error:  # Orbax and TensorStore raise plain `Exception`s.
        cause: BaseException = error
        while cause.__cause__ and not isinstance(cause, _CORRUPTION_ERROR_TYPES):
            cause = cause.__cause__
        return cause
    return None


def _is_corruption_error(error: BaseException) -> bool:
    return isinstance(error, _CORRUPTION_ERROR_TYPES) or bool(_CORRUPTION_MESSAGE_PATTERN.search(str(error)))


def _require_readable_files(directory: Path) -> None:
    """Reads every file under `directory`, so that any I/O error is raised."""
    for path in directory.iterdir():
        if path.is_dir():
            _require_readable_files(path)
        else:
            path.read_bytes()


def _detect_corruption(step_directory: Path) -> str | None:
    """Returns a summary of the checkpoint's corruption, or None if the checkpoint is intact.

    A checkpoint counts as corrupted only if all its files are readable and their contents fail verification twice.

    Raises:
        UserError: If verification fails for a reason other than corruption.
    """
    for delay_seconds in (0, _RETRY_DELAY_SECONDS):
        time.sleep(delay_seconds)
        error = _find_verification_error(step_directory)
        if error is None:
            return None
        error_summary = summarize_error(error)
        if not _is_corruption_error(error):
            raise UserError(
                f"Cannot verify checkpoint {step_directory}: {error_summary}. This error does not indicate "
                "corruption, so nothing was changed. Run the command again."
            )
        _require_readable_files(step_directory)
    return error_summary


def _list_step_directories(directory: Path) -> list[Path]:
    """Returns the directories of all finalized checkpoints, in ascending order of step."""
    step_directories = [path for path in resolve_path(directory).iterdir() if path.name.isdigit()]
    if is_gcs_path(directory):
        # On GCS an incomplete checkpoint already has its final name. Orbax deletes it later.
        step_directories = [path for path in step_directories if ocp.utils.is_checkpoint_finalized(path)]
    return sorted(step_directories, key=lambda path: int(path.name))


def _rename_corrupted_checkpoints(directory: Path) -> None:
    step_directories = _list_step_directories(directory)
    corruption_by_directory = {}
    for step_directory in step_directories:
        if corruption := _detect_corruption(step_directory):
            corruption_by_directory[step_directory] = corruption

    has_intact_checkpoint = len(corruption_by_directory) < len(step_directories)
    for step_directory, corruption in corruption_by_directory.items():
        if not has_intact_checkpoint:
            raise UserError(
                f"Checkpoint {step_directory} is corrupted ({corruption}), and there is no intact checkpoint. "
                "To start again, use a new workdir."
            )
        quarantine_name = f"damaged-checkpoint-{step_directory.name}-{secrets.token_hex(2)}"
        quarantine_directory = step_directory.rename(step_directory.parent.with_name(quarantine_name))
        _logger.warning(
            "Checkpoint %s is corrupted (%s). It was moved to %s, and the run continues without it.",
            step_directory.name,
            corruption,
            quarantine_directory,
        )


def quarantine_corrupted_checkpoints(directory: Path) -> None:
    """Moves each corrupted checkpoint out of `directory`, to a sibling named `damaged-checkpoint-STEP-*`.

    All hosts must call this function together. The primary host verifies the checkpoints and broadcasts any error.

    Args:
        directory: A run's `checkpoints` directory.

    Raises:
        UserError: If all checkpoints are corrupted, or if one cannot be verified.
    """
    error_message = ""
    if hosts.is_primary_host():
        try:
            _rename_corrupted_checkpoints(directory)
        except UserError as error:
            error_message = str(error)
        except Exception as error:  # Every error must reach the broadcast, on which the other hosts are blocked.
            error_message = (
                f"Cannot verify the checkpoints in {directory}: {summarize_error(error)}. Run the command again."
            )
    error_message = hosts.broadcast_text(error_message)
    if error_message:
        raise UserError(error_message)
