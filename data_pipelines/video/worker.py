"""A decoding subprocess: its main loop, and the `Worker` handle through which the parent controls it.

The parent pickles each job to the worker's stdin. The worker pickles messages to its stdout: `_READY_MESSAGE`, then the
job's items and log records, then one exception, which is `StopIteration` on success.
"""

import atexit
import contextlib
import logging
import logging.handlers
import os
import pickle
import subprocess
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tcgl_jax.data_pipelines.video import watchdog

# The positional arguments of a job function. The first is the video.
JobArguments = tuple[Any, ...]

# A worker that makes no progress for this long is terminated.
DECODE_TIMEOUT_SECONDS = 30.0
_READY_MESSAGE = "ready"
_STDOUT_DESCRIPTOR, _STDERR_DESCRIPTOR = 1, 2

_idle_workers: list["Worker"] = []


def _run_worker_loop() -> None:
    """Runs jobs until stdin is closed. It is the subprocess's entry point."""
    # Anything that a library prints goes to stderr, so that it cannot corrupt the messages.
    message_pipe = os.fdopen(os.dup(_STDOUT_DESCRIPTOR), "wb")
    os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)

    def send_message(message: Any) -> None:
        watchdog.pause_timer()  # Blocking on a full pipe is not a hang.
        try:
            pickle.dump(message, message_pipe, pickle.HIGHEST_PROTOCOL)
            message_pipe.flush()
        except BrokenPipeError:
            os._exit(0)
        watchdog.reset_timer()

    log_queue: Any = types.SimpleNamespace(put_nowait=send_message)
    logging.getLogger("tcgl_jax").addHandler(logging.handlers.QueueHandler(log_queue))
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        function, arguments, threads, timeout_seconds = pickle.load(sys.stdin.buffer)
        watchdog.start_timer(timeout_seconds)
        send_message(_READY_MESSAGE)
        try:
            for item in function(*arguments, threads=threads):
                send_message(item)
            send_message(StopIteration())
        except Exception as error:
            send_message(error)
        watchdog.pause_timer()
    os._exit(0)


class Worker:
    """Starts and controls one decoding subprocess, which runs one job at a time."""

    def __init__(self) -> None:
        python_path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import _run_worker_loop; _run_worker_loop()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": python_path, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Only the parent receives Ctrl-C, because it may need to finish a step.
        )
        self._has_started_job = False

    @classmethod
    def acquire(cls) -> "Worker":
        """Returns an idle worker that is still alive, or starts a new one."""
        while True:
            try:
                worker = _idle_workers.pop()
            except IndexError:
                return cls()
            if worker._process.poll() is None:
                return worker
            worker.close()

    def release(self) -> None:
        """Makes this worker available to `acquire`. Its job must have finished."""
        _idle_workers.append(self)

    def submit_job(self, function: Callable[..., Any], arguments: JobArguments, threads: int) -> None:
        """Starts `function(*arguments, threads=threads)` in the subprocess, which imports `function` by name."""
        assert self._process.stdin
        video, *other_arguments = arguments
        if isinstance(video, Path):
            video = video.absolute()  # The parent may have changed directory since the worker started.
        with contextlib.suppress(BrokenPipeError):  # `receive_message` reports why the process died.
            job = function, (video, *other_arguments), threads, DECODE_TIMEOUT_SECONDS
            pickle.dump(job, self._process.stdin, protocol=5)
            self._process.stdin.flush()
        self._has_started_job = False

    def receive_message(self) -> Any:
        """Blocks until the job's next message arrives.

        Returns:
            An item, a log record, or the exception that ends the job.

        Raises:
            EOFError: If the process crashed or timed out.
            OSError: If it failed before starting the job, for example on an import.
        """
        assert self._process.stdout
        try:
            if not self._has_started_job:
                self._has_started_job = pickle.load(self._process.stdout) == _READY_MESSAGE
            return pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            exit_code = self._process.wait()
            if not self._has_started_job and exit_code > 0:
                raise OSError("A decoding process could not start. See its error message above.") from None
            if exit_code == watchdog.TIMEOUT_EXIT_CODE:
                raise EOFError(f"the decoder hung for {DECODE_TIMEOUT_SECONDS:g} s") from None
            raise EOFError("the decoder crashed") from None

    def kill(self) -> None:
        """Kills the process but leaves its pipes open, so it is safe while another thread is in `receive_message`."""
        self._process.kill()

    def close(self) -> None:
        """Kills the process, closes its pipes and waits for it to exit."""
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()


@atexit.register
def _close_idle_workers() -> None:
    while _idle_workers:
        _idle_workers.pop().close()
