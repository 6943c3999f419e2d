"""Times a whole `pretrain_cpu` run, from process start to recall at 1, against the same recipe in PyTorch.

    python -m benchmarks pretrain --config.data.path=DIRECTORY [--config.KEY=VALUE ...]

DIRECTORY has one subdirectory of videos per class. Each implementation runs once with empty caches, and prints one
line of JSON. Both train only the network, since the histogram view has no peer.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.harness import OURS
from benchmarks.peer_options import PeerOptions, list_peer_options
from tcgl_jax.runtime.allocator import restart_with_huge_pages
from tcgl_jax.utils.files import read_json

_CACHE_ENV_VARS = ("XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
_NETWORK_ONLY_FLAGS = ("--config.model.histogram_features=0", "--config.sampling.neighbor_rate=0")


def _run_module(module: str, arguments: Sequence[str], cache_directory: Path) -> str:
    """Runs `python -m module` and returns its standard output. If it fails, this process exits with its status."""
    environment = os.environ | dict.fromkeys(_CACHE_ENV_VARS, str(cache_directory))
    command = [sys.executable, "-m", module, *arguments]
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment)
    if process.returncode:
        sys.exit(process.returncode)
    return process.stdout


def _pretrain_with_jax(override_flags: Sequence[str], directory: Path) -> float:
    workdir = directory / "run"
    _run_module("tcgl_jax.main", ["--config=pretrain_cpu", f"--workdir={workdir}", *override_flags], directory)
    return read_json(workdir / "results.json")["recall_at_1"]


def _pretrain_with_torch(options: PeerOptions, override_flags: Sequence[str], directory: Path) -> float:
    arguments = [options.mode, *override_flags]
    if options.use_bfloat16:
        arguments.append("--bfloat16")
    return float(_run_module("benchmarks.peers.pretraining_run", arguments, directory))


def _time_run(name: str, pretrain: Callable[[Path], float]) -> None:
    """Calls `pretrain` with a temporary directory, and prints its duration and the recall at 1 that it returns."""
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        recall_at_1 = pretrain(Path(directory))
        seconds = time.perf_counter() - start
    print(json.dumps({"side": name, "seconds": round(seconds), "recall_at_1": round(recall_at_1, 3)}), flush=True)


def main(argv: Sequence[str]) -> None:
    """Times each implementation with the config overrides in `argv`."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks pretrain", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    _, override_flags = parser.parse_known_args(argv)
    override_flags += _NETWORK_ONLY_FLAGS
    restart_with_huge_pages()  # The peer inherits the setting.

    _time_run(OURS, functools.partial(_pretrain_with_jax, override_flags))
    for options in list_peer_options("compiled"):
        _time_run(options.name, functools.partial(_pretrain_with_torch, options, override_flags))
