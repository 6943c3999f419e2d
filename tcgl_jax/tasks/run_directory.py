"""Locks a directory for one run, and prevents a different run from resuming or overwriting it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tcgl_jax.config.loading import flatten_config
from tcgl_jax.config.migration import list_incompatible_changes
from tcgl_jax.encoders.base import Encoder
from tcgl_jax.errors import UserError
from tcgl_jax.reports.run_report import Report, write_report
from tcgl_jax.reports.scores import Results
from tcgl_jax.runtime import hosts
from tcgl_jax.training.checkpoint_recovery import quarantine_corrupted_checkpoints
from tcgl_jax.training.checkpoints import CheckpointManager
from tcgl_jax.utils.files import read_json, write_json, write_text
from tcgl_jax.utils.locking import LockHeldError, exclusive_writer
from tcgl_jax.utils.paths import is_gcs_path, resolve_path

_OUTPUT_FILE_NAMES = ("config.json", "results.json", "report.html", "metrics.jsonl", "classes.json", "skipped.json")
# The reason to report when a fingerprint differs from the stored one, by its key.
_FINGERPRINT_MISMATCH_REASONS = {
    "data": "the videos, their labels or their splits have changed",
    "encoder": "the encoder that it started from has changed",
    "vectors": "the class embeddings (classes.vectors) have changed",
}
_MAX_REASONS_SHOWN = 6


class RunDirectory:
    """A run directory whose contents are compatible with a config. Only the primary host writes its files.

    Args:
        path: The directory.
        stored_config: The config of the run, from `Task.get_stored_config`.

    Raises:
        UserError: If the directory has checkpoints of an incompatible config, the results of another task, or
            files from another program that the run would overwrite.
    """

    def __init__(self, path: Path, stored_config: dict[str, Any]) -> None:
        self.path = path
        self._stored_config = stored_config
        self._checkpoint_metadata = self._read_latest_metadata()
        if self._checkpoint_metadata:
            self._reject_if_any(
                list_incompatible_changes(self._checkpoint_metadata["config"], stored_config),
                remedy=f"Use a new workdir, or resume that run with --config={path / 'config.json'}.",
            )
        else:
            self._check_existing_outputs()

    def _read_latest_metadata(self) -> dict[str, Any] | None:
        """Returns the metadata of the latest intact checkpoint, or None if there is no checkpoint."""
        checkpoint_directory = self.path / "checkpoints"
        if not hosts.is_true_on_all_hosts(checkpoint_directory.is_dir()):
            return None
        quarantine_corrupted_checkpoints(checkpoint_directory)
        with contextlib.closing(CheckpointManager(checkpoint_directory, read_only=True)) as checkpoints:
            step = checkpoints.get_latest_step()
            return None if step is None else checkpoints.read_metadata(step)

    def _check_existing_outputs(self) -> None:
        """Rejects a directory without checkpoints if it has another program's files or another task's results."""
        existing_names = [name for name in _OUTPUT_FILE_NAMES if (self.path / name).exists()]
        if not existing_names:
            return
        previous_task = self._read_task_name()
        task = self._stored_config["task"]
        if previous_task is None:
            self._reject_if_any([f"its {name} was not written by tcgl_jax" for name in existing_names])
        elif previous_task != task and "results.json" in existing_names:
            self._reject_if_any([f"task was {previous_task!r} and is now {task!r}"])

    def _read_task_name(self) -> str | None:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            return str(read_json(self.path / "config.json")["task"])
        return None

    def _reject_if_any(self, reasons: list[str], remedy: str = "Use a new workdir.") -> None:
        if reasons:
            raise UserError(f"{self.path} holds a different run: {'; '.join(reasons[:_MAX_REASONS_SHOWN])}. {remedy}")

    def read_unreadable_videos(self) -> dict[str, str]:
        """Returns the error of each file that was unreadable when the run started, by path.

        A resumed run skips these files even if they are now readable, so that its dataset does not change.
        """
        if not (self._checkpoint_metadata and (self.path / "skipped.json").exists()):
            return {}
        return dict(read_json(self.path / "skipped.json")["unreadable"])

    def get_encoder_identity(self, fingerprint_key: str, encoder: Encoder) -> str:
        """Returns the identity of `encoder`, or the legacy identity for it that is stored under `fingerprint_key`."""
        if self._checkpoint_metadata:
            stored_identity = self._checkpoint_metadata["fingerprints"].get(fingerprint_key)
            if stored_identity and encoder.has_identity(stored_identity):
                return str(stored_identity)
        return encoder.identity

    def start_run(self, **fingerprints: str | None) -> dict[str, Any]:
        """Checks that the inputs match those of any existing checkpoint, and writes `config.json`.

        Args:
            **fingerprints: A hash of the contents of each input, such as `data` and `encoder`.

        Returns:
            The run's identity, to store in its checkpoints: the config and the fingerprints.

        Raises:
            UserError: If an input has changed.
        """
        if self._checkpoint_metadata:
            stored_fingerprints = self._checkpoint_metadata["fingerprints"]
            changed_keys = [
                key
                for key in stored_fingerprints | fingerprints
                if stored_fingerprints.get(key) != fingerprints.get(key)
            ]
            self._reject_if_any([_FINGERPRINT_MISMATCH_REASONS.get(key, f"{key} has changed") for key in changed_keys])
        self.write_json("config.json", self._stored_config)
        return {"config": self._stored_config, "fingerprints": fingerprints}

    def write_json(self, file_name: str, value: Any) -> None:
        """Writes `value` to a JSON file in the directory, if this is the primary host."""
        if hosts.is_primary_host():
            write_json(self.path / file_name, value)

    def write_summary(self, results: Results, run_table: list[list[str]]) -> None:
        """Writes the config, the results and the report of a run that consists of sub-runs in subdirectories.

        Args:
            results: The aggregated results.
            run_table: A header and one row for each sub-run, as in `Report.run_table`.
        """
        self.write_json("config.json", self._stored_config)
        self.write_json("results.json", results)
        if hosts.is_primary_host():
            title = f"{self._stored_config['task']}: {resolve_path(self.path).name}"
            report = Report(title, results, flatten_config(self._stored_config), run_table=run_table)
            write_report(report, self.path / "report.html")


@contextlib.contextmanager
def open_run_directory(path: Path, stored_config: dict[str, Any]) -> Iterator[RunDirectory]:
    """Creates a run directory if necessary, and locks it for the duration of the context.

    Args:
        path: A local or `gs://` directory.
        stored_config: The config of the run, from `Task.get_stored_config`.

    Yields:
        The directory.

    Raises:
        UserError: If another process holds the lock, or the directory holds a different run.
    """
    with contextlib.ExitStack() as stack:
        is_locked_elsewhere = False
        if is_gcs_path(path):
            # A bucket has no locks. Writing a file reveals a missing permission before any work is done.
            host_index, _ = hosts.get_host_index_and_count()
            write_text(path / f".host-{host_index}", "")
        else:
            path.mkdir(parents=True, exist_ok=True)
            try:
                if hosts.is_primary_host():
                    stack.enter_context(exclusive_writer(path))
            except LockHeldError:
                is_locked_elsewhere = True
        if hosts.is_true_on_any_host(is_locked_elsewhere):
            raise UserError(f"Another run is writing to {path}.")
        yield RunDirectory(path, stored_config)
