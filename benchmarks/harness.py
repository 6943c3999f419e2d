"""Times several implementations of one workload, each in its own process, in alternating rounds."""

import contextlib
import dataclasses
import multiprocessing
import pkgutil
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# Runs the timed work once, blocks until it is complete, and returns an output to compare across implementations.
Workload = Callable[[], Any]

OURS = "ours"  # The name of tcgl_jax's implementation. The others are its peers.

_MIN_ROUND_SECONDS = 1.0
_workload: Workload  # Set in each worker process by `_initialize_worker`.


class Implementation(NamedTuple):
    """The recipe by which a worker process builds one implementation's `Workload`.

    Attributes:
        factory: The function that returns the workload, as `module:name`. Only the worker imports the module.
        arguments: The picklable arguments of `factory`.
        tolerance: The relative error to allow if it exceeds the benchmark's, as it does for 16-bit arithmetic.
    """

    factory: str
    arguments: tuple[Any, ...]
    tolerance: float = 0


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """Implementations that do the same work, and how to compare them.

    Attributes:
        item_count: The number of items that one call of a workload processes.
        unit: What the items are, such as "videos".
        implementations: The implementations by name. The first is `OURS`.
        tolerance: The maximum relative L2 error between a peer's outputs and ours.
        verified_call_count: The number of initial calls whose outputs are compared.
        is_sequential: Whether to run one implementation at a time, because together they exceed a GPU's memory.
    """

    item_count: int
    unit: str
    implementations: Mapping[str, Implementation]
    tolerance: float
    verified_call_count: int = 1
    is_sequential: bool = False


class Measurement(NamedTuple):
    """One implementation's results. The field names are the keys in `--json` output.

    Attributes:
        per_second: The median throughput over the rounds, in items per second.
        slowest_and_fastest: The minimum and maximum throughput.
        seconds_to_first_result: The time to build the workload and call it once, including compilation.
        peak_gb: The peak resident memory of the worker or of its largest subprocess.
    """

    per_second: float
    slowest_and_fastest: tuple[float, float]
    seconds_to_first_result: float
    peak_gb: float


def _initialize_worker(implementation: Implementation, call_count: int) -> tuple[np.ndarray, float]:
    """Builds the workload, and returns the outputs of `call_count` calls and the seconds to the first output."""
    global _workload
    start = time.perf_counter()
    _workload = pkgutil.resolve_name(implementation.factory)(*implementation.arguments)
    outputs = [_workload()]
    startup_seconds = time.perf_counter() - start
    outputs += [_workload() for _ in range(call_count - 1)]
    return np.array(outputs, float), startup_seconds


def _measure_calls_per_second() -> float:
    start = time.perf_counter()
    call_count = 0
    while (elapsed_seconds := time.perf_counter() - start) < _MIN_ROUND_SECONDS:
        _workload()
        call_count += 1
    return call_count / elapsed_seconds


def _get_peak_memory_gb() -> float:
    # `getrusage(RUSAGE_SELF)` would include the parent process's peak.
    process_kb = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    subprocess_kb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return max(process_kb, subprocess_kb) * 1024 / 1e9


def _verify_outputs(benchmark: Benchmark, name: str, outputs: Mapping[str, np.ndarray]) -> None:
    tolerance = max(benchmark.tolerance, benchmark.implementations[name].tolerance)
    error = np.linalg.norm(outputs[OURS] - outputs[name]) / np.linalg.norm(outputs[OURS])
    if not error <= tolerance:  # NaN fails too.
        raise AssertionError(f"{name} differs from ours by {error:.2g}, which exceeds the tolerance of {tolerance:g}.")


def _measure_interleaved(
    benchmark: Benchmark, names: Sequence[str], round_count: int, outputs: dict[str, np.ndarray]
) -> dict[str, Measurement]:
    """Verifies the implementations in `names`, adds their outputs to `outputs`, and times them in turn."""
    workers: dict[str, ProcessPoolExecutor] = {}
    startup_seconds = {}
    with contextlib.ExitStack() as stack:
        for name in names:
            worker = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            future = worker.submit(_initialize_worker, benchmark.implementations[name], benchmark.verified_call_count)
            outputs[name], startup_seconds[name] = future.result()
            # A PyTorch training step in bfloat16 can return NaN.
            if np.isfinite(outputs[OURS]).all() and not np.isfinite(outputs[name]).all():
                print(f"{name} is skipped: its output is not finite.", file=sys.stderr)
                continue
            _verify_outputs(benchmark, name, outputs)
            workers[name] = worker

        throughputs: dict[str, list[float]] = {name: [] for name in workers}
        for _ in range(round_count):
            for name, worker in workers.items():
                throughputs[name].append(benchmark.item_count * worker.submit(_measure_calls_per_second).result())
        return {
            name: Measurement(
                per_second=statistics.median(throughputs[name]),
                slowest_and_fastest=(min(throughputs[name]), max(throughputs[name])),
                seconds_to_first_result=startup_seconds[name],
                peak_gb=worker.submit(_get_peak_memory_gb).result(),
            )
            for name, worker in workers.items()
        }


def run_benchmark(benchmark: Benchmark, round_count: int, skip_patterns: Sequence[str] = ()) -> dict[str, Measurement]:
    """Verifies that the implementations agree, and measures their throughput and memory.

    Args:
        benchmark: The implementations to compare.
        round_count: The number of timed rounds. A round lasts at least one second per implementation.
        skip_patterns: Substrings of the names of peers to skip. If they match every peer, the first still runs.

    Returns:
        The measurements by implementation name, without the peers whose output is not finite.

    Raises:
        AssertionError: If a peer's output differs from ours by more than the tolerance.
    """
    names = [name for name in benchmark.implementations if not any(pattern in name for pattern in skip_patterns)]
    if len(names) < 2:
        names = list(benchmark.implementations)[:2]
    groups = [[name] for name in names] if benchmark.is_sequential else [names]
    outputs: dict[str, np.ndarray] = {}
    measurements: dict[str, Measurement] = {}
    for group in groups:
        measurements |= _measure_interleaved(benchmark, group, round_count, outputs)
    return measurements
