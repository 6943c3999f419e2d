"""Validates a GPU: compares its outputs with the CPU's, times the step against PyTorch, and pretrains and resumes.

    python -m benchmarks gpu DIRECTORY

DIRECTORY has one subdirectory of videos per class. This requires PyTorch and OpenCV, but neither TensorFlow nor PyAV.
Each part prints one line of JSON. The exit status is 1 if a part fails or times out, but not if it only misses its
speed target.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import pkgutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from unittest import mock

from tcgl_jax.cli.console import console_context
from tcgl_jax.config.loading import load_config, parse_overrides
from tcgl_jax.errors import UserError

# Each function maps a config to its results. The slowest part is last, so that a timeout loses only that one.
_PART_FUNCTIONS = {
    "values": "benchmarks.gpu.numerics:compare_with_cpu",
    "race": "benchmarks.gpu.step_speed:compare_with_eager_torch",
    "pretrain": "benchmarks.gpu.pretraining:check_pretraining",
    "compiled": "benchmarks.gpu.step_speed:compare_with_compiled_torch",
}
_PRETRAINING_STEP_COUNT = 300
_PYAV_MODULES = ("av", "av.filter", "av.stream", "av.sidedata.sidedata", "av.video.reformatter")


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks gpu",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("directory")
    parser.add_argument("--config", default="pretrain", help="override its keys with --config.KEY=VALUE")
    parser.add_argument("--only", action="append", choices=_PART_FUNCTIONS, help="run this part; may be repeated")
    parser.add_argument("--minutes", type=float, default=9.5, help="the total timeout (default: %(default)s)")
    parser.add_argument("--part", choices=_PART_FUNCTIONS, help=argparse.SUPPRESS)  # Set in each subprocess.
    return parser


def stub_missing_pyav() -> None:
    """Replaces PyAV with a mock if it is not installed. tcgl_jax's video modules import it, but no part calls them."""
    if not importlib.util.find_spec("av"):
        sys.modules.update(dict.fromkeys(_PYAV_MODULES, mock.MagicMock()))


def _run_part(args: argparse.Namespace, override_flags: Sequence[str]) -> bool:
    """Runs `args.part` in this process, prints its results, and returns whether it passed."""
    stub_missing_pyav()
    from tcgl_jax.runtime import devices
    from tcgl_jax.tasks.sizing import resolve_network_size

    overrides = {
        "data.path": args.directory,
        "train.steps": _PRETRAINING_STEP_COUNT,
        "train.checkpoint_every": _PRETRAINING_STEP_COUNT,
    }
    config = load_config(args.config, overrides | parse_overrides(override_flags))
    start = time.monotonic()
    config = resolve_network_size(config, video_count=sys.maxsize)  # Selects the default recipe's largest network.
    results = pkgutil.resolve_name(_PART_FUNCTIONS[args.part])(config)
    record = {
        "part": args.part,
        "device": devices.get_devices()[0].device_kind,
        **results,
        "seconds": round(time.monotonic() - start),
    }
    print(json.dumps(record), flush=True)
    return results.get("passed", True)


def _run_part_in_subprocess(part: str, argv: Sequence[str], deadline: float) -> bool:
    """Returns whether `part` passed. A new process starts with free GPU memory, and isolates any crash."""
    command = [sys.executable, "-m", "benchmarks", "gpu", *argv, f"--part={part}"]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            return process.wait(timeout=max(0, deadline - time.monotonic())) == 0
        except subprocess.TimeoutExpired:
            print(json.dumps({"part": part, "error": f"timed out: rerun it with --only={part}"}), flush=True)
            return False
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _check_prerequisites(video_directory: str) -> None:
    """Raises a `UserError` unless PyTorch, OpenCV, the videos and a GPU are all available."""
    missing_modules = [name for name in ("torch", "cv2") if not importlib.util.find_spec(name)]
    if missing_modules:
        raise UserError(f"Cannot import {' or '.join(missing_modules)}. Install the `reference` extra.")
    from tcgl_jax.data_pipelines.datasets.scanning import scan_videos
    from tcgl_jax.runtime import devices
    from tcgl_jax.utils.paths import parse_local_path

    scan_videos(parse_local_path(video_directory))
    if devices.is_cpu_path_enabled():
        raise UserError(
            f"JAX found no GPU. To run this on a CPU, set {devices.ACCELERATOR_PATH_ENV_VAR}=1 and use a small config."
        )


def main(argv: Sequence[str]) -> None:
    """Runs each part that `argv` selects in its own subprocess, and exits with status 1 if any fails."""
    args, override_flags = _create_parser().parse_known_args(argv)
    with console_context():
        if args.part:
            sys.exit(0 if _run_part(args, override_flags) else 1)
        deadline = time.monotonic() + 60 * args.minutes
        load_config(args.config, parse_overrides(override_flags))  # Rejects invalid flags before any part starts.
        _check_prerequisites(args.directory)
        parts = args.only or _PART_FUNCTIONS
        failed_parts = [part for part in parts if not _run_part_in_subprocess(part, argv, deadline)]
        if failed_parts:
            raise UserError(f"These parts failed: {', '.join(failed_parts)}.")
