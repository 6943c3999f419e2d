"""Worker jobs that simulate decoder failures, selected by the file's name.

They are in their own module because worker processes import them by name.
"""

import ctypes
import os
import signal
import time

from tcgl_jax.data_pipelines.frame_cache.transcoding import _transcode_video
from tcgl_jax.errors import UnreadableVideoError

_BARRIER_TIMEOUT_SECONDS = 20


def _inject_fault(path):
    if path.stem == "stale":
        raise UnreadableVideoError(path, "Stale file handle")
    if path.stem == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    if path.stem == "crashes_once" and not path.exists():
        path.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    if path.stem == "hangs":
        ctypes.PyDLL(None).sleep(1000)  # PyDLL holds the GIL, as hung C code may.


def transcode_video(path, *arguments, threads):
    _inject_fault(path)
    return _transcode_video(path, *arguments, threads)


def yield_integers(path, threads):
    """Yields `range(20)`, and injects the fault after 15."""
    for value in range(20):
        yield value
        if value == 15:
            _inject_fault(path)


def wait_at_barrier(path, job_count=4, *, threads):
    """Sends more than a pipe can buffer, waits until `job_count` jobs have done so, and yields how many have."""
    yield from [bytes(1 << 16)] * 100
    path.touch()
    deadline = time.monotonic() + _BARRIER_TIMEOUT_SECONDS
    while len(os.listdir(path.parent)) < job_count and time.monotonic() < deadline:
        time.sleep(0.02)
    yield len(os.listdir(path.parent))
