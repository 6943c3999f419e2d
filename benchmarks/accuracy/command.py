"""Measures accuracy on a directory of labeled videos.

    python -m benchmarks accuracy DIRECTORY [PART ...] [--config.KEY=VALUE ...]

These parts take any directory with a `list.csv` of path, label and group, and accept --direction and --seeds:

    pretraining   retrieval with the encoder that the default recipe learns
    recognition   a linear probe and fine-tuning from that encoder

These parts take videos with UCF101's file names, and accept --groups and --encoder:

    text          search by text, and classification by class name
    examples      search by example
    copies        duplicate detection
    few-shot      classification from a few examples, and its calibration
    weights       fits the open-set calibration weights
    labelling     the number of labels that active learning needs
    adapt         retrieval before and after `adapt`
"""

import argparse
import dataclasses
import logging
import pkgutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.accuracy.pretraining import CollectionBenchmark, score_pretraining, score_recognition
from benchmarks.accuracy.ucf101 import get_group_number
from tcgl_jax.cli.console import console_context
from tcgl_jax.config.loading import parse_overrides

_COLLECTION_PARTS = {"pretraining": score_pretraining, "recognition": score_recognition}
# Each function takes the video paths, an output directory and an encoder name or None, and returns results by name.
_UCF101_PARTS = {
    "text": "benchmarks.accuracy.search:score_text_search",
    "examples": "benchmarks.accuracy.search:score_example_search",
    "copies": "benchmarks.accuracy.duplicates:score_duplicate_detection",
    "few-shot": "benchmarks.accuracy.few_shot:score_few_shot_classification",
    "weights": "benchmarks.accuracy.calibration_weights:fit_calibration_weights",
    "labelling": "benchmarks.accuracy.active_learning:count_required_labels",
    "adapt": "benchmarks.accuracy.adaptation:score_adaptation",
}


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks accuracy", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument(
        "parts", nargs="*", choices=[*_COLLECTION_PARTS, *_UCF101_PARTS], metavar="PART", help="(default: pretraining)"
    )
    parser.add_argument("--direction", action="store_true", help="use mirrored and reversed excerpts of the videos")
    parser.add_argument("--seeds", type=int, nargs="+", default=(0, 1), help="the seeds with which to pretrain")
    parser.add_argument(
        "--groups", type=int, nargs=2, default=(8, 11), metavar=("FIRST", "LAST"), help="the UCF101 groups to use"
    )
    parser.add_argument("--encoder", help="(default: each command's default encoder)")
    parser.add_argument("--keep", type=Path, help="a directory for generated videos and runs (default: temporary)")
    return parser


def _run_part(part: str, args: argparse.Namespace, benchmark: CollectionBenchmark) -> Iterable[tuple[str, Any]]:
    """Returns the names and values of a part's results."""
    if part in _COLLECTION_PARTS:
        if args.direction:
            from benchmarks.accuracy.direction_set import make_direction_set  # Only this requires OpenCV.

            benchmark = dataclasses.replace(benchmark, directory=make_direction_set(benchmark))
        return _COLLECTION_PARTS[part](benchmark)
    first_group, last_group = args.groups
    paths = sorted(args.directory.rglob("v_*"))
    paths = [path for path in paths if first_group <= get_group_number(path) <= last_group]
    part_function = pkgutil.resolve_name(_UCF101_PARTS[part])
    return part_function(paths, benchmark.output_directory, args.encoder).items()


def main(argv: Sequence[str]) -> None:
    """Runs the parts that `argv` names, and prints one line per result. Floats are printed as percentages."""
    override_flags = [argument for argument in argv if argument.startswith("--config.")]
    args = _create_parser().parse_args([argument for argument in argv if argument not in override_flags])
    with console_context(), tempfile.TemporaryDirectory() as temporary_directory:
        logging.getLogger("tcgl_jax").setLevel(logging.ERROR)
        benchmark = CollectionBenchmark(
            directory=args.directory.resolve(),
            output_directory=args.keep or Path(temporary_directory),
            seeds=tuple(args.seeds),
            overrides=parse_overrides(override_flags),
        )
        for part in args.parts or ["pretraining"]:
            for name, value in _run_part(part, args, benchmark):
                text = f"{value:.1%}" if isinstance(value, float) else value
                print(f"{part}, {name}: {text}", flush=True)
