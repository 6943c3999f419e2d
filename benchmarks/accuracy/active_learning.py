"""Counts the labels that a simulated user needs, in the order that the server proposes and in random order."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.accuracy.ucf101 import get_class_name
from benchmarks.accuracy.video_files import index_videos
from tcgl_jax.index.database import open_database
from tcgl_jax.labeling.active_learning import Suggestions
from tcgl_jax.labeling.index_overview import IndexOverview
from tcgl_jax.labeling.index_snapshot import read_snapshot
from tcgl_jax.labeling.label_store import Label, TimeRange

_TARGET_ACCURACY = 0.9
_PAGE_SIZE = 24
_RANDOM_ORDER_COUNT = 15


def _simulate_labeling(overview: IndexOverview, select_segments: Callable[[Suggestions], Sequence[int]]) -> int:
    """Labels the videos of the segments that `select_segments` returns, and counts the labels to the target."""
    segment_videos = [overview.videos[video_index] for video_index in overview.video_indices]
    true_labels = [get_class_name(video.path) for video in segment_videos]
    class_names, true_class_indices = np.unique(true_labels, return_inverse=True)
    labels: list[Label] = []
    suggestions = Suggestions(overview, class_names.tolist(), labels)
    while True:
        for segment_index in select_segments(suggestions):
            video = segment_videos[segment_index]
            labels.append(Label(TimeRange(video.digest, video.path), true_labels[segment_index]))
            suggestions = Suggestions(overview, class_names.tolist(), labels)
            if np.mean(suggestions.class_indices == true_class_indices) >= _TARGET_ACCURACY:
                return len(labels)


def count_required_labels(paths: list[Path], output_directory: Path, encoder_name: str | None) -> dict[str, int]:
    """Labels videos until 90% of the segments have the correct confirmed or suggested label.

    Args:
        paths: Videos with UCF101's file names.
        output_directory: Where to write the index.
        encoder_name: The encoder, or None for the default.

    Returns:
        The number of labels under each strategy. For random order, it is the median over 15 permutations.
    """
    index = index_videos(paths, output_directory / "all", encoder_name)
    with open_database(index.directory) as database:
        overview = IndexOverview.from_snapshot(index, read_snapshot(database))

    def count_in_proposed_order(batch_size: int) -> int:
        return _simulate_labeling(overview, lambda suggestions: suggestions.most_informative_segments[:batch_size])

    def count_in_random_order(seed: int) -> int:
        permutation = np.random.default_rng(seed).permutation(len(overview.video_indices)).tolist()
        return _simulate_labeling(overview, lambda _: permutation)

    return {
        "in the proposed order, one at a time": count_in_proposed_order(batch_size=1),
        "in the proposed order, a page at a time": count_in_proposed_order(batch_size=_PAGE_SIZE),
        "in random order": int(np.median([count_in_random_order(seed) for seed in range(_RANDOM_ORDER_COUNT)])),
    }
