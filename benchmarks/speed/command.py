"""Times tcgl_jax against its peers on the same work, after verifying that their outputs agree.

    python -m benchmarks                  every speed benchmark, which takes hours on 2 cores
    python -m benchmarks step clips/r3d   the benchmarks whose names have these prefixes

The groups are:

    step       the pretraining step, against PyTorch
    clips      `Encoder.embed_clips`, against PyTorch and OpenVINO
    indexing   `tcgl index`, against PyAV with PyTorch or OpenVINO
    tarn       TARN training and evaluation, against PyTorch
    search     nearest-neighbor search, against FAISS
    alone      command latency and the server under load, which have no peer

Four subcommands have their own --help:

    python -m benchmarks compile             compiles a step for a GPU, without needing one
    python -m benchmarks gpu DIRECTORY       checks numerics, speed and training on a GPU
    python -m benchmarks pretrain            times a whole `pretrain_cpu` run, against PyTorch
    python -m benchmarks accuracy DIRECTORY  measures accuracy on labeled videos
"""

import argparse
import importlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.harness import OURS, Benchmark, Measurement, run_benchmark
from benchmarks.speed.workspace import Workspace
from tcgl_jax.runtime.allocator import restart_with_huge_pages

# Each module has `get_benchmarks(workspace)`, which maps names to functions without arguments. Such a function
# returns either a `Benchmark` to run or, if there is no peer, its own results.
_GROUP_MODULES = {
    "step": "benchmarks.speed.train_step",
    "clips": "benchmarks.speed.encoders",
    "indexing": "benchmarks.speed.indexing",
    "tarn": "benchmarks.speed.tarn",
    "search": "benchmarks.speed.search",
    "alone": "benchmarks.speed.latency",
}
_COLUMNS = ("Benchmark", "Ours, per second", "Best peer", "Ours / best peer", "Peak GB", "Other peers")


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=list(_GROUP_MODULES), help="GROUP or GROUP/PREFIX (default: all)")
    parser.add_argument("--videos", type=Path, help="a directory of input videos (default: synthetic videos)")
    parser.add_argument("--rounds", type=int, default=5, help="the number of timed rounds (default: %(default)s)")
    parser.add_argument(
        "--skip", action="append", default=[], metavar="PEER", help="skip peers with this in their name, e.g. compiled"
    )
    parser.add_argument("--json", type=Path, help="a file to which one line of JSON is appended per benchmark")
    args = parser.parse_args(argv)
    for name in args.names:
        if name.partition("/")[0] not in _GROUP_MODULES:
            parser.error(f"A name must start with one of {', '.join(_GROUP_MODULES)}, got {name!r}.")
    if args.rounds < 1:
        parser.error(f"--rounds must be >= 1, got {args.rounds}.")
    return args


def _select_benchmarks(prefixes: Sequence[str], workspace: Workspace) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Yields the full name and function of each matching benchmark. It imports only the groups in `prefixes`."""
    for group in dict.fromkeys(prefix.partition("/")[0] for prefix in prefixes):
        module = importlib.import_module(_GROUP_MODULES[group])
        for name, function in module.get_benchmarks(workspace).items():
            full_name = f"{group}/{name}"
            if full_name.startswith(tuple(prefixes)):
                yield full_name, function


def _format_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _format_measurements(name: str, unit: str, measurements: dict[str, Measurement]) -> str:
    ours = measurements[OURS]
    peer_rates = {peer: measurement.per_second for peer, measurement in measurements.items() if peer != OURS}
    best_peer, *other_peers = sorted(peer_rates, key=lambda peer: peer_rates[peer], reverse=True)
    cells = (
        name,
        f"{ours.per_second:.3g} {unit}",
        f"{peer_rates[best_peer]:.3g}, {best_peer}",
        f"{ours.per_second / peer_rates[best_peer]:.2f}",
        f"{ours.peak_gb:.1f} and {measurements[best_peer].peak_gb:.1f}",
        "; ".join(f"{peer_rates[peer]:.3g}, {peer}" for peer in other_peers),
    )
    return _format_row(cells)


def main(argv: Sequence[str]) -> None:
    """Runs the benchmarks that `argv` selects, and prints a Markdown table."""
    args = _parse_arguments(argv)
    # The worker processes inherit these settings and the huge pages.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The peers need GPU memory too.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # pip has cached the peers' bytecode, so a checkout must too.
    restart_with_huge_pages()
    import jax

    print(f"{jax.devices()[0].device_kind}; jax {version('jax')}, torch {version('torch')}\n")
    print(_format_row(_COLUMNS))
    print(_format_row(["---"] * len(_COLUMNS)))
    with tempfile.TemporaryDirectory() as directory:
        for name, function in _select_benchmarks(args.names, Workspace(Path(directory), args.videos)):
            result = function()
            if isinstance(result, Benchmark):
                measurements = run_benchmark(result, args.rounds, args.skip)
                print(_format_measurements(name, result.unit, measurements), flush=True)
                record = {key: measurement._asdict() for key, measurement in measurements.items()}
            else:
                record = result
                print(f"\n{name}: {json.dumps(record)}", flush=True)
            if args.json:
                with args.json.open("a") as file:
                    print(json.dumps({name: record}), file=file)
