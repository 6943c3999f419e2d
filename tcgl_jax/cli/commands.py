"""Implements each `tcgl` subcommand: one call into the public API, and the printing of its result.

Imports inside functions keep the start-up of the other subcommands fast.
"""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import tcgl_jax
from tcgl_jax.cli import output_rows
from tcgl_jax.cli.console import format_results
from tcgl_jax.errors import UserError
from tcgl_jax.reports.tables import Rows, escape_control_characters, format_csv, format_table
from tcgl_jax.utils.files import get_cache_directory, validate_output_path
from tcgl_jax.utils.paths import expand_user_path, parse_local_path

if TYPE_CHECKING:
    from ml_collections import ConfigDict

_DEFAULT_CLASSIFY_SEGMENT_SECONDS = 4.0


def _print_rows(args: Namespace, rows: Rows) -> None:
    if args.json:
        print(json.dumps(rows))
    elif args.csv:
        print(format_csv(rows))
    else:
        print(format_table(rows))


def _print_summary(args: Namespace, text: str, counts: Mapping[str, Any], unreadable: Mapping[str, str]) -> None:
    """Prints `counts` with `--json`, and otherwise `text`. `unreadable` maps each failed path to its reason."""
    if args.json:
        print(json.dumps({**counts, "unreadable": unreadable}))
        return
    print(text)
    for path, reason in unreadable.items():
        print(f"Cannot read {escape_control_characters(path)}: {reason}")


def _exit_if_unreadable(args: Namespace, unreadable_paths: set[str], readable_count: int) -> None:
    """Exits with status 1 if most videos are unreadable, or if one that is named on the command line is.

    Call it after writing the output, so that the results of the readable videos are kept.
    """
    explicit_paths = {str(expand_user_path(path)) for path in getattr(args, "paths", ())}
    unreadable_count = len(unreadable_paths)
    if unreadable_count > readable_count or unreadable_paths & explicit_paths:
        sys.exit(f"error: {unreadable_count} of the {unreadable_count + readable_count} videos cannot be read.")


def _load_config(args: Namespace, defaults: dict[str, Any]) -> "ConfigDict":
    """Returns `--config` with `defaults` applied, and then the `--config.KEY=VALUE` flags."""
    from tcgl_jax.config.loading import parse_overrides

    return tcgl_jax.load_config(args.config, defaults | parse_overrides(args.overrides))


def _run_check(args: Namespace) -> None:
    checked_videos = tcgl_jax.check(args.paths, args.exclude or ())
    _print_rows(args, [output_rows.serialize_checked(video) for video in checked_videos])


def _run_embed(args: Namespace) -> None:
    from tcgl_jax.inference.embedding import validate_embeddings_output

    validate_embeddings_output(validate_output_path(args.out, ".npz"))
    result = tcgl_jax.embed(args.paths, args.encoder, args.exclude or ())
    result.save(args.out)
    video_count = sum(path not in result.unreadable for path in result.paths)
    dimensions = result.embeddings.shape[1]
    text = f"Embedded {video_count} videos as {dimensions} values each, in {args.out}."
    _print_summary(args, text, {"videos": video_count, "dimensions": dimensions}, result.unreadable)
    _exit_if_unreadable(args, set(result.unreadable), video_count)


def _run_index(args: Namespace) -> None:
    update = tcgl_jax.build_index(
        args.directory, args.out, args.encoder, args.segment_seconds, args.prune, args.exclude
    )
    text = f"{update.embedded} videos embedded and {update.unchanged} unchanged, with {update.segments} segments."
    if update.absent:
        text += f" {update.absent} absent videos are excluded from results; --prune deletes their embeddings."
    if args.prune:
        text += f" {update.removed} were pruned."
    _print_summary(args, text, output_rows.serialize_index_update(update), update.unreadable)
    _exit_if_unreadable(args, set(update.unreadable), update.embedded + update.unchanged)


def _run_search(args: Namespace) -> None:
    from tcgl_jax.index.validation import validate_min_score

    query_count = sum([args.video is not None, args.text is not None, args.duplicates])
    if query_count != 1:
        raise UserError(f'search takes exactly one of a video, --text "WORDS" and --duplicates, got {query_count}.')
    if args.html is not None:
        validate_output_path(args.html, ".html", ".htm")
    validate_min_score(args.min_score)
    index = tcgl_jax.open_index(args.index)
    k_option = {} if args.k is None else {"k": args.k}
    if args.duplicates:
        pairs = index.duplicates(args.min_score, **k_option)
        hits = [hit for pair in pairs for hit in pair]
        rows = [output_rows.serialize_duplicate_pair(*pair) for pair in pairs]
        title = "Duplicates"
    else:
        hits = index.search(
            args.video, args.text, one_per_file=args.one_per_file, start=args.start, end=args.end, **k_option
        )
        if args.min_score is not None:
            hits = [hit for hit in hits if hit.score >= args.min_score]
        rows = [output_rows.serialize_hit(hit) for hit in hits]
        title = args.text or f"Videos like {args.video}"
    _print_rows(args, rows)
    if args.html:
        tcgl_jax.save_search_page(hits, args.html, title, columns=2 if args.duplicates else 0)
        print(f"Wrote {args.html}.", file=sys.stderr)


def _run_classify(args: Namespace) -> None:
    segment_seconds = args.segment_seconds
    if segment_seconds is None and (args.segments or args.merge):
        segment_seconds = _DEFAULT_CLASSIFY_SEGMENT_SECONDS
    predictions = tcgl_jax.classify(
        args.paths,
        args.model or args.encoder,
        args.examples,
        args.labels,
        segment_seconds,
        args.min_score,
        args.merge,
        args.exclude or (),
    )
    include_times = bool(segment_seconds)
    _print_rows(args, [output_rows.serialize_prediction(prediction, include_times) for prediction in predictions])
    unreadable_paths = {prediction.path for prediction in predictions if prediction.end is None}
    readable_paths = {prediction.path for prediction in predictions} - unreadable_paths
    _exit_if_unreadable(args, unreadable_paths, len(readable_paths))


def _run_adapt(args: Namespace) -> None:
    results = tcgl_jax.adapt(args.directory, args.out, args.encoder, args.motion, args.exclude or ())
    print(json.dumps(results) if args.json else format_results(results))


def _run_serve(args: Namespace) -> None:
    token = args.token or os.environ.get("TCGL_TOKEN") or None
    tcgl_jax.serve(args.index, args.port, args.host, token)


def _run_explain(args: Namespace) -> None:
    for output_path in args.out:
        local_path = parse_local_path(output_path)
        if local_path.exists() and local_path.resolve() == expand_user_path(args.video).resolve():
            raise UserError(f"--out={output_path} would overwrite the input video.")
        validate_output_path(output_path, ".mp4", ".png", ".jpg")
    explanation = tcgl_jax.explain(args.model, args.video, args.label, args.start, args.seconds)
    for output_path in args.out:
        tcgl_jax.save_explanation(explanation, output_path)
    if args.json:
        print(json.dumps({"path": str(args.video), "label": explanation.label, "score": explanation.probability}))
    elif explanation.label:
        print(f"{escape_control_characters(explanation.label)} ({explanation.probability:.0%})")


def _run_preview(args: Namespace) -> None:
    from tcgl_jax.reports.images import save_image

    output_path = validate_output_path(args.out, ".png", ".jpg")
    save_image(tcgl_jax.preview(_load_config(args, {})), output_path)
    print(f"Wrote {args.out}.")


def _run_prepare(args: Namespace) -> None:
    if args.encoder:
        if args.overrides:
            raise UserError(f"--config.KEY=VALUE cannot be combined with --encoder, got {' '.join(args.overrides)}.")
        errors = tcgl_jax.encode_for_index(
            args.directory, args.encoder, args.segment_seconds, args.job, args.jobs, args.exclude or ()
        )
    else:
        if args.segment_seconds is not None:
            raise UserError("--segment-seconds requires --encoder.")
        data_config = {"data.path": args.directory}
        if args.exclude:
            data_config["data.exclude"] = ",".join(args.exclude)
        prepared_videos = tcgl_jax.prepare(_load_config(args, data_config), args.job, args.jobs)
        errors = {path: video.error for path, video in prepared_videos.items()}
    unreadable = {path: error for path, error in errors.items() if error}
    video_count = len(errors) - len(unreadable)
    _print_summary(args, f"Prepared {video_count} videos.", {"videos": video_count}, unreadable)


def _run_cache(args: Namespace) -> None:
    rows = [output_rows.serialize_cached(row) for row in tcgl_jax.cache(args.prune, args.folder, args.prune_missing)]
    if not (args.json or args.csv):
        print(get_cache_directory(args.folder))
        if not (args.prune or args.prune_missing):
            rows = [row | {"pruned_bytes": None} for row in rows]  # The table omits an empty column.
    _print_rows(args, rows)


def _run_export(args: Namespace) -> None:
    tcgl_jax.export_encoder(args.run, args.out)


def _run_import(args: Namespace) -> None:
    encoder = tcgl_jax.import_encoder(args.file, args.input, args.prefix)
    tcgl_jax.export_encoder(encoder, args.out)
    print(f"Imported {encoder}.")


COMMANDS: dict[str, Callable[[Namespace], None]] = {
    "check": _run_check,
    "embed": _run_embed,
    "index": _run_index,
    "search": _run_search,
    "classify": _run_classify,
    "adapt": _run_adapt,
    "serve": _run_serve,
    "explain": _run_explain,
    "preview": _run_preview,
    "prepare": _run_prepare,
    "cache": _run_cache,
    "export": _run_export,
    "import": _run_import,
}
