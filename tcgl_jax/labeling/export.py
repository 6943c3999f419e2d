"""Exports confirmed and suggested labels as the rows of a CSV file that `data.splits` accepts."""

import itertools
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from tcgl_jax.data_pipelines.datasets.file_name_patterns import infer_group
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.labeling.active_learning import NO_CLASS, Suggestions
from tcgl_jax.labeling.index_overview import IndexOverview
from tcgl_jax.labeling.index_snapshot import IndexedVideo
from tcgl_jax.labeling.label_store import subtract_ranges


class _ExportedRange(NamedTuple):
    start: float
    end: float  # infinity for the end of the video
    label: str
    confidence: float | None = None  # None for a confirmed label


def _iterate_suggested_ranges(suggestions: Suggestions, video: IndexedVideo) -> Iterator[_ExportedRange]:
    """Yields each run of segments that have the same suggestion, without the seconds that have a confirmed label."""

    def get_suggested_class(segment_index: int) -> int:
        return NO_CLASS if suggestions.is_confirmed[segment_index] else suggestions.class_indices[segment_index]

    times = suggestions.overview.times
    for class_index, run in itertools.groupby(video.segment_indices, get_suggested_class):
        if class_index == NO_CLASS:
            continue
        segment_indices = list(run)
        start = float(times[segment_indices[0], 0])
        end = float(times[segment_indices[-1], 1])
        # The margin includes labels that overlap the run by less than the tolerance of `get_confirmed_ranges`.
        nearby_ranges = suggestions.get_confirmed_ranges(video, start - 1, end + 1)
        is_whole_video = len(segment_indices) == len(video.segment_indices)
        if is_whole_video and not suggestions.get_confirmed_ranges(video, 0, video.duration_seconds):
            start, end = 0, math.inf
        confidence = round(float(suggestions.confidences[segment_indices].mean()), 4)
        confirmed_times = [(class_range.start, class_range.end) for class_range in nearby_ranges]
        for gap_start, gap_end in subtract_ranges(start, end, confirmed_times):
            yield _ExportedRange(gap_start, gap_end, suggestions.classes[class_index], confidence)


def _get_export_paths(overview: IndexOverview, digest: str, last_path: str) -> list[str]:
    """Returns the paths that hold the video now, or else its last path, unless another video has taken that."""
    if video := overview.videos_by_digest.get(digest):
        if paths := list(overview.find_paths(video)):
            return paths
        last_path = video.path
    absolute_path = overview.root / last_path
    if not os.path.exists(absolute_path):
        return [last_path]
    digests = FeatureCache().get_digests(absolute_path)
    return [last_path] if digests is None or digests.full_digest == digest else []


def _create_row(digest: str, path: str, exported_range: _ExportedRange) -> dict[str, Any]:
    start, end, label, confidence = exported_range
    return {
        "path": path,
        "label": label,
        "start": round(start, 3) if start or end < math.inf else None,
        "end": round(end, 3) if end < math.inf else None,
        "group": infer_group(path, label) or f"video {digest[:12]}",
        "status": "confirmed" if confidence is None else "suggested",
        "confidence": confidence,
    }


def get_label_rows(suggestions: Suggestions, include_suggested: bool) -> list[dict[str, Any]]:
    """Returns the labels as table rows, in which no second of a video has two classes.

    Args:
        suggestions: The confirmed labels, and the suggestions that follow from them.
        include_suggested: Whether to add rows for the suggestions.

    Returns:
        Rows with `path`, `label`, `start`, `end`, `group`, `status` and `confidence`, in order of path and time.
        `start` and `end` are None for a whole video. Copies share a `group`, so that no split separates them.
    """
    overview = suggestions.overview
    ranges_by_digest: dict[str, list[_ExportedRange]] = {}
    last_paths = {}
    for (digest, path, start, end), label in suggestions.labels:
        video = overview.videos_by_digest.get(digest)
        if video is None or start < video.duration_seconds:
            ranges_by_digest.setdefault(digest, []).append(_ExportedRange(start, end, label))
            last_paths[digest] = path
    if include_suggested:
        for video in overview.videos:
            ranges_by_digest.setdefault(video.digest, []).extend(_iterate_suggested_ranges(suggestions, video))

    rows = []
    for digest, ranges in ranges_by_digest.items():
        for path in _get_export_paths(overview, digest, last_paths.get(digest, "")):
            rows += [_create_row(digest, path, exported_range) for exported_range in ranges]
    return sorted(rows, key=lambda row: (row["path"], row["start"] or 0))
