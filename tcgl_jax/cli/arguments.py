"""Defines and parses the arguments of each `tcgl` subcommand."""

import argparse
import math
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from pathlib import Path

CONFIG_COMMANDS = ("prepare", "preview")  # These also take --config.KEY=VALUE.

_ENCODER_HELP = "a pretrained name such as siglip2, a run directory or an exported file; repeat it for an ensemble"
_DEFAULT_HELP = " (default: %(default)s)"


def _add_paths(parser: ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a video, a directory of videos, or an index")


def _add_exclude(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--exclude", action="append", metavar="PATTERN", help="skip paths that match this glob; may be repeated"
    )


def _add_output_formats(parser: ArgumentParser, *formats: str) -> None:
    group = parser.add_mutually_exclusive_group()
    for output_format in formats:
        group.add_argument(f"--{output_format}", action="store_true", help=f"print {output_format.upper()}")


def _configure_check(parser: ArgumentParser) -> None:
    _add_paths(parser)
    _add_exclude(parser)
    _add_output_formats(parser, "json", "csv")


def _configure_embed(parser: ArgumentParser) -> None:
    _add_paths(parser)
    parser.add_argument("--encoder", action="append", help=f"{_ENCODER_HELP} (default: the index's, or xclip_whole)")
    parser.add_argument("--out", required=True, type=Path, help="a .npz file for the arrays paths and embeddings")
    _add_exclude(parser)
    _add_output_formats(parser, "json")


def _configure_index(parser: ArgumentParser) -> None:
    parser.add_argument("directory", help="a directory of videos")
    parser.add_argument("--out", required=True, metavar="INDEX", help="the index directory to create or update")
    parser.add_argument(
        "--encoder", action="append", help=f"{_ENCODER_HELP} (default: the index's, or siglip2+xclip_whole)"
    )
    parser.add_argument(
        "--segment-seconds", type=float, metavar="S", help="the segment length (default: the index's, or 10)"
    )
    parser.add_argument("--prune", action="store_true", help="delete the embeddings of videos that no longer exist")
    _add_exclude(parser)
    _add_output_formats(parser, "json")


def _configure_search(parser: ArgumentParser) -> None:
    parser.add_argument("index", help="an index directory")
    parser.add_argument("video", nargs="?", help="find moments similar to this video or image")
    parser.add_argument("--text", help="find moments that match this text")
    parser.add_argument("--duplicates", action="store_true", help="list pairs of files that share footage")
    parser.add_argument("-k", type=int, help="the maximum number of results (default: 5 hits, or 1000 pairs)")
    parser.add_argument("--min-score", type=float, help="the minimum score to list; 0.5 or more is a good match")
    parser.add_argument("--one-per-file", action="store_true", help="list only each file's best moment")
    parser.add_argument("--start", type=float, default=0, help="the start of the query in the video, in seconds")
    parser.add_argument("--end", type=float, default=math.inf, help="the end of the query in the video, in seconds")
    parser.add_argument(
        "--html", nargs="?", const="search.html", metavar="FILE", help="also write a page of playable hits"
    )
    _add_output_formats(parser, "json", "csv")


def _configure_classify(parser: ArgumentParser) -> None:
    _add_paths(parser)
    class_source = parser.add_mutually_exclusive_group()
    class_source.add_argument(
        "--examples", metavar="DIRECTORY", help="a subdirectory of example videos for each class, or a labeled index"
    )
    class_source.add_argument("--labels", help='comma-separated class names, as in "archery,playing guitar"')
    model_source = parser.add_mutually_exclusive_group()
    model_source.add_argument("--model", metavar="RUN", help="a finetune, linear, few_shot or zero_shot run")
    model_source.add_argument(
        "--encoder",
        action="append",
        help=f"{_ENCODER_HELP} (default: the index's, xclip_whole for --examples, siglip2+xclip_whole for --labels)",
    )
    parser.add_argument("--segments", action="store_true", help="classify each segment of a video separately")
    parser.add_argument("--segment-seconds", type=float, metavar="S", help="implies --segments (default: 4)")
    parser.add_argument("--merge", action="store_true", help="merge consecutive segments that have the same label")
    parser.add_argument("--min-score", type=float, help="predict no label if the best score is below this")
    _add_exclude(parser)
    _add_output_formats(parser, "json", "csv")


def _configure_adapt(parser: ArgumentParser) -> None:
    parser.add_argument("directory", help="a directory of videos")
    parser.add_argument("--out", required=True, metavar="RUN", help="the run directory, which --encoder then accepts")
    parser.add_argument("--encoder", action="append", help=f"{_ENCODER_HELP} (default: siglip2+xclip_whole)")
    parser.add_argument("--motion", action="store_true", help="also pretrain a motion encoder and add it as a member")
    _add_exclude(parser)
    _add_output_formats(parser, "json")


def _configure_serve(parser: ArgumentParser) -> None:
    parser.add_argument("index", help="an index directory")
    parser.add_argument("--port", type=int, help="(default: 8765, or any free port)")
    parser.add_argument("--host", default="127.0.0.1", help="a non-loopback host requires a token" + _DEFAULT_HELP)
    parser.add_argument("--token", help="the bearer token for every request (default: TCGL_TOKEN, or a generated one)")


def _configure_explain(parser: ArgumentParser) -> None:
    parser.add_argument("video", type=Path)
    parser.add_argument("--model", required=True, help="a run directory or an exported file")
    parser.add_argument(
        "--out", required=True, type=Path, action="append", help=".mp4 for a video, .png for frames; may be repeated"
    )
    parser.add_argument("--label", help="the class to explain (default: the predicted class)")
    parser.add_argument("--start", type=float, default=0, help="the start time in seconds" + _DEFAULT_HELP)
    parser.add_argument("--seconds", type=float, default=10, help="the duration to explain" + _DEFAULT_HELP)
    _add_output_formats(parser, "json")


def _configure_preview(parser: ArgumentParser) -> None:
    parser.add_argument("--config", default="pretrain", help="a pretraining config" + _DEFAULT_HELP)
    parser.add_argument("--out", default="preview.png", type=Path, help="a .png or .jpg file" + _DEFAULT_HELP)


def _configure_prepare(parser: ArgumentParser) -> None:
    parser.add_argument("directory", help="a directory of videos")
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--config", default="pretrain", help="the config to prepare for" + _DEFAULT_HELP)
    target.add_argument("--encoder", action="append", help=f"prepare for `tcgl index` with {_ENCODER_HELP}")
    parser.add_argument("--segment-seconds", type=float, metavar="S", help="requires --encoder (default: 10)")
    parser.add_argument("--jobs", type=int, default=1, help="the number of jobs that share the work")
    parser.add_argument("--job", type=int, default=0, help="the zero-based index of this job")
    _add_exclude(parser)
    _add_output_formats(parser, "json")


def _configure_cache(parser: ArgumentParser) -> None:
    parser.add_argument("--prune", action="store_true", help="delete the cached data of videos that have changed")
    parser.add_argument(
        "--prune-missing", metavar="DIRECTORY", help="also delete the data of videos that are missing from DIRECTORY"
    )
    parser.add_argument(
        "--folder", default="", metavar="DIRECTORY", help="a run's data.cache (default: the user's cache directory)"
    )
    _add_output_formats(parser, "json", "csv")


def _configure_export(parser: ArgumentParser) -> None:
    parser.add_argument("run", help="a run directory")
    parser.add_argument("--out", required=True, help="a .safetensors file")


def _configure_import(parser: ArgumentParser) -> None:
    parser.add_argument("file", help="a PyTorch checkpoint")
    parser.add_argument("--out", required=True, help="a .safetensors file")
    parser.add_argument("--input", choices=("rgb", "motion"), help="motion for TCGL's weights, rgb for VCOP's")
    parser.add_argument("--prefix", help="the key prefix of the network to import, if the file holds several")


# Each subcommand's summary, and the function that adds its arguments.
_SUBCOMMANDS: dict[str, tuple[str, Callable[[ArgumentParser], None]]] = {
    "check": ("Decode videos completely, and report those that cannot be read.", _configure_check),
    "embed": ("Write one embedding for each video.", _configure_embed),
    "index": ("Build or update a search index. Only new and changed videos are encoded.", _configure_index),
    "search": ("Search an index by text, video or image, or list its duplicates.", _configure_search),
    "classify": ("Classify videos from examples, from class names, or with a trained run.", _configure_classify),
    "adapt": ("Adapt an encoder to a directory of videos, without labels.", _configure_adapt),
    "serve": ("Browse, search and label an index in a browser, or through a JSON API.", _configure_serve),
    "explain": ("Draw a model's class activation map over a video.", _configure_explain),
    "preview": ("Draw one pretraining example. Also takes --config.KEY=VALUE.", _configure_preview),
    "prepare": ("Fill the cache ahead of a run or an index. Also takes --config.KEY=VALUE.", _configure_prepare),
    "cache": ("Show the size of the cache, or prune it.", _configure_cache),
    "export": ("Write a run's encoder as one file.", _configure_export),
    "import": ("Convert a PyTorch checkpoint of TCGL, VCOP, torchvision or the Sports-1M C3D.", _configure_import),
}


def create_parser() -> ArgumentParser:
    """Returns the parser for `tcgl` and all of its subcommands."""
    parser = ArgumentParser("tcgl", description="Run inference with a video model. To train: python -m tcgl_jax.main")
    subparsers = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    for name, (summary, configure) in _SUBCOMMANDS.items():
        configure(subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    return parser


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parses a command line, in which options may stand between positional arguments.

    Args:
        argv: The arguments after `tcgl`, or None for `sys.argv[1:]`.

    Returns:
        The subcommand's arguments, its name as `command`, and any `--config.KEY=VALUE` flags as `overrides`.
    """
    parser = create_parser()
    args, unparsed = parser.parse_known_args(argv)
    # argparse leaves positional arguments unparsed if they follow an option.
    if not any(argument.startswith("-") for argument in unparsed):
        if hasattr(args, "paths"):
            args.paths += unparsed
            unparsed = []
        elif args.command == "search" and not args.video and len(unparsed) == 1:
            args.video = unparsed.pop()
    if unparsed and args.command not in CONFIG_COMMANDS:
        parser.error(f"unrecognized arguments: {' '.join(unparsed)}")
    args.overrides = unparsed
    return args
