"""Writes `report.html`, which shows a run's scores, training curves and example videos."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tcgl_jax.evaluation.classification import compute_per_class_accuracy
from tcgl_jax.reports.html import write_page
from tcgl_jax.reports.images import plot_training_curves
from tcgl_jax.reports.scores import format_scores

_MAX_CLASSES_SHOWN = 101
_MAX_SKIPPED_VIDEOS_SHOWN = 50


class CaptionedImage(NamedTuple):
    """Frames of one video in a report.

    Attributes:
        url: The `data:` URL of the image.
        title: The first line of the caption.
        video_path: The second line of the caption.
        is_mismatch: Whether to mark the video as a neighbor whose label differs from the query's.
    """

    url: str
    title: str
    video_path: str
    is_mismatch: bool = False


@dataclasses.dataclass(frozen=True)
class Report:
    """The contents of a report. The page omits the section of each empty field.

    Attributes:
        title: The page title.
        results: The contents of `results.json`.
        config: The stored config, by dotted key.
        metrics: The rows of `metrics.jsonl`.
        neighbors: Rows of images, each with a query followed by its nearest neighbors.
        activation_maps: Images of frames with their activation maps.
        confusion: Video counts by true class and predicted class.
        prediction_description: What the columns of `confusion` are, such as "the predicted class".
        skipped_videos: The reason why each video was skipped, by path.
        run_table: For a run that consists of sub-runs, a header row and then one row for each sub-run. A row's
            first cell is the name of its subdirectory.
    """

    title: str
    results: Mapping[str, Any]
    config: Mapping[str, Any]
    metrics: Sequence[Mapping[str, float]] = ()
    neighbors: Sequence[Sequence[CaptionedImage]] = ()
    activation_maps: Sequence[CaptionedImage] = ()
    confusion: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    prediction_description: str = ""
    skipped_videos: Mapping[str, str] = dataclasses.field(default_factory=dict)
    run_table: Sequence[Sequence[str]] = ()


def write_report(report: Report, path: Path) -> None:
    """Writes `report` to `path` as one self-contained HTML file."""
    class_accuracies = compute_per_class_accuracy(report.confusion)
    least_accurate_classes = sorted(class_accuracies, key=class_accuracies.__getitem__)[:_MAX_CLASSES_SHOWN]
    write_page(
        path,
        "report.html",
        **vars(report),
        scores=format_scores(report.results),
        curves_url=plot_training_curves(report.metrics, report.results) if report.metrics else None,
        classes=sorted(least_accurate_classes, key=str.casefold),
        class_accuracies=class_accuracies,
        max_skipped_videos=_MAX_SKIPPED_VIDEOS_SHOWN,
    )
