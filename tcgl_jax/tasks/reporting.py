"""Selects and renders the example videos of a run's report."""

import logging

import numpy as np

from tcgl_jax.config.loading import flatten_config
from tcgl_jax.data_pipelines.datasets.dataset import Video
from tcgl_jax.errors import UserError
from tcgl_jax.evaluation.classification import compute_confusion_counts, compute_per_class_accuracy
from tcgl_jax.evaluation.retrieval import NO_MATCH, find_nearest_neighbors
from tcgl_jax.inference.explanation import explain
from tcgl_jax.reports.images import frame_strip, render_explanation_strip, to_image_url
from tcgl_jax.reports.run_report import CaptionedImage, Report, write_report
from tcgl_jax.reports.scores import Results
from tcgl_jax.tasks.experiment import Experiment, Outcome
from tcgl_jax.training.metrics import read_metrics
from tcgl_jax.utils.files import write_json
from tcgl_jax.utils.paths import resolve_path

_log = logging.getLogger(__name__)

_QUERY_COUNT = 6
_NEIGHBOR_COUNT = 4
_ACTIVATION_MAP_COUNT = 3
_MAX_EXCERPT_SECONDS = 2.0
_ACTIVATION_MAP_SHORT_SIDE = 112


def _get_excerpt_times(video: Video) -> tuple[float, float]:
    """Returns the start and the duration, in seconds, of the part of `video` that the report shows."""
    return video.first_frame / video.frame_rate, min(_MAX_EXCERPT_SECONDS, video.frame_count / video.frame_rate)


def _render_thumbnail(experiment: Experiment, video: Video, query: Video) -> CaptionedImage:
    start_seconds, duration_seconds = _get_excerpt_times(video)
    pixels = np.asarray(frame_strip(experiment.dataset.root / video.path, start_seconds, duration_seconds, count=2))
    return CaptionedImage(to_image_url(pixels), video.label or "", video.path, is_mismatch=video.label != query.label)


def _render_activation_map(experiment: Experiment, outcome: Outcome, video: Video) -> CaptionedImage:
    start_seconds, duration_seconds = _get_excerpt_times(video)
    path = experiment.dataset.root / video.path
    explanation = explain(outcome.encoder, path, None, start_seconds, duration_seconds, _ACTIVATION_MAP_SHORT_SIDE)
    title = video.label or ""
    if explanation.label:
        title += f": these frames are classified as {explanation.label} ({explanation.probability:.0%})"
    return CaptionedImage(to_image_url(render_explanation_strip(explanation)), title, video.path)


def _render_examples(
    experiment: Experiment, outcome: Outcome
) -> tuple[list[list[CaptionedImage]], list[CaptionedImage]]:
    """Returns a row of nearest neighbors for each of a few evenly spaced queries, and some activation maps."""
    if outcome.embeddings is None:
        return [], []
    query_count = len(outcome.queries)
    query_indices = np.unique(np.linspace(0, query_count - 1, _QUERY_COUNT).astype(int))
    queries = [outcome.queries[index] for index in query_indices]
    neighbor_indices = find_nearest_neighbors(
        outcome.embeddings[query_indices], outcome.embeddings[query_count:], _NEIGHBOR_COUNT
    )
    neighbor_rows = []
    for query, gallery_indices in zip(queries, neighbor_indices, strict=True):
        neighbors = [outcome.gallery[index] for index in gallery_indices if index != NO_MATCH]
        neighbor_rows.append([_render_thumbnail(experiment, video, query) for video in (query, *neighbors)])
    if experiment.extracted:  # Activation maps need a backbone, and an experiment on a backbone has frames instead.
        return neighbor_rows, []
    explained_queries = queries[:: _QUERY_COUNT // _ACTIVATION_MAP_COUNT]
    return neighbor_rows, [_render_activation_map(experiment, outcome, query) for query in explained_queries]


def write_run_report(experiment: Experiment, outcome: Outcome, results: Results) -> None:
    """Writes `report.html` to the run directory, and `classes.json` if the outcome has predictions.

    Args:
        experiment: The experiment that ran.
        outcome: Its outcome.
        results: The contents of `results.json`.
    """
    workdir = experiment.workdir
    confusion = {}
    if outcome.predictions:
        true_labels = [str(video.label) for video in outcome.queries]
        confusion = compute_confusion_counts(true_labels, list(outcome.predictions))
        write_json(
            workdir / "classes.json", {"accuracy": compute_per_class_accuracy(confusion), "confusion": confusion}
        )
    try:
        neighbor_rows, activation_maps = _render_examples(experiment, outcome)
    except UserError as error:  # The images come from the original files, which may have moved during a long run.
        _log.warning("The report has no example videos. %s", error)
        neighbor_rows, activation_maps = [], []
    missing_videos = dict.fromkeys(experiment.dataset.missing, "listed, but not in the directory")
    report = Report(
        title=f"{experiment.config.task}: {resolve_path(workdir).name}",
        results=results,
        config=flatten_config(experiment.identity["config"]),
        metrics=read_metrics(workdir),
        neighbors=neighbor_rows,
        activation_maps=activation_maps,
        confusion=confusion,
        prediction_description=outcome.prediction_description,
        skipped_videos=experiment.dataset.unreadable | missing_videos,
    )
    write_report(report, workdir / "report.html")
