"""Measures the latency of commands, from process start to exit, and of the server. These have no peer."""

import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tcgl_jax
from benchmarks.speed.serving import build_large_index, run_load_test
from benchmarks.speed.workspace import TCGL_COMMAND, Workspace

_TIMED_RUN_COUNT = 5
_SMALL_INDEX_VIDEO_COUNT = 12
_QUERY_TEXT = "someone riding a bike"


def _time_command(*arguments: str) -> dict[str, float]:
    """Returns the median duration of `tcgl` with `arguments`, after one untimed run that fills the caches."""
    command = [*TCGL_COMMAND, *arguments]
    subprocess.run(command, check=True, capture_output=True)
    durations = []
    for _ in range(_TIMED_RUN_COUNT):
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        durations.append(time.perf_counter() - start)
    return {"seconds": round(statistics.median(durations), 2)}


def _time_text_search(index_directory: Path) -> dict[str, float]:
    return _time_command("search", str(index_directory), "--text", _QUERY_TEXT)


def _time_small_index_search(workspace: Workspace) -> dict[str, float]:
    index_directory = workspace.directory / "small_index"
    tcgl_jax.build_index(workspace.copy_videos(_SMALL_INDEX_VIDEO_COUNT), index_directory)
    return _time_text_search(index_directory)


def _time_large_index_search(workspace: Workspace) -> dict[str, float]:
    index_directory = workspace.directory / "large_index"
    build_large_index(workspace.directory / "large_index_videos", index_directory)
    return _time_text_search(index_directory)


def get_benchmarks(workspace: Workspace) -> dict[str, Callable[[], dict[str, Any]]]:
    """Returns functions that each take a measurement and return its results."""
    return {
        "help": lambda: _time_command("--help"),
        "repeated text search": lambda: _time_small_index_search(workspace),
        "text search of a large index": lambda: _time_large_index_search(workspace),
        "serving": lambda: run_load_test(workspace.directory / "serving"),
    }
