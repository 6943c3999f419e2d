"""Logs training metrics to `metrics.jsonl` and to TensorBoard."""

import json
import tempfile
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from tcgl_jax.utils.files import write_text
from tcgl_jax.utils.paths import is_gcs_path, upload_file

_METRICS_FILE_NAME = "metrics.jsonl"


def read_metrics(workdir: Path) -> list[dict[str, float]]:
    """Reads a run's `metrics.jsonl`.

    Args:
        workdir: The run's directory.

    Returns:
        One row per logged step, or an empty list if the file does not exist. An incomplete last line, which a killed
        run may leave, is ignored.
    """
    path = workdir / _METRICS_FILE_NAME
    if not path.exists():
        return []
    *complete_lines, _ = path.read_text().split("\n")
    return [json.loads(line) for line in complete_lines]


class MetricWriter:
    """Writes scalar metrics to `metrics.jsonl` and to an event file in `tensorboard/`.

    Events go through TensorBoard's synchronous `RecordWriter`, which reports a full disk at the failing write.
    The higher-level writers would delay training by seconds: those of TensorBoard and Flax import TensorFlow, and
    tensorboardX imports PyTorch if it is installed.

    Args:
        workdir: The run's directory. GCS objects cannot be appended to, so for a `gs://` path the files are written to
            a local staging directory, from which `upload_files` copies them.
        resumed_step: The step that training resumes from, or 0. Metrics of later steps are discarded, because those
            steps will be repeated.
    """

    def __init__(self, workdir: Path, resumed_step: int) -> None:
        self._workdir = workdir
        previous_rows = [row for row in read_metrics(workdir) if row["step"] <= resumed_step]
        self._staging_directory = tempfile.TemporaryDirectory() if is_gcs_path(workdir) else None
        self._local_directory = Path(self._staging_directory.name) if self._staging_directory else workdir

        jsonl_path = self._local_directory / _METRICS_FILE_NAME
        write_text(jsonl_path, "".join(json.dumps(row) + "\n" for row in previous_rows))
        self._jsonl_file = jsonl_path.open("a")

        event_path = self._local_directory / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"
        event_path.parent.mkdir(exist_ok=True)
        self._event_writer = RecordWriter(event_path.open("wb"))
        self._write_event(0, file_version="brain.Event:2")
        # A session start makes TensorBoard discard the events of earlier files from this step on.
        self._write_event(resumed_step + 1, session_log=SessionLog(status=SessionLog.START))

    def _write_event(self, step: int, **event_fields: object) -> None:
        self._event_writer.write(Event(wall_time=time.time(), step=step, **event_fields).SerializeToString())

    def write(self, step: int, metrics: dict[str, float]) -> None:
        """Appends the `metrics` of `step` to both files and flushes them."""
        print(json.dumps({"step": step, **metrics}), file=self._jsonl_file, flush=True)
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in metrics.items()]
        self._write_event(step, summary=Summary(value=scalars))
        self._event_writer.flush()

    def upload_files(self) -> None:
        """Uploads the staged files to a `gs://` workdir. For a local workdir this does nothing."""
        if self._staging_directory:
            for path in filter(Path.is_file, self._local_directory.rglob("*")):
                upload_file(path, self._workdir / path.relative_to(self._local_directory))

    def close(self) -> None:
        """Closes both files and deletes the staging directory, without uploading it."""
        self._jsonl_file.close()
        self._event_writer.close()
        if self._staging_directory:
            self._staging_directory.cleanup()
