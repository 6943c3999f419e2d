import math
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tcgl_jax.classification.transductive import TransductiveClassifier
from tcgl_jax.index.video_rows import FileVersion
from tcgl_jax.labeling.active_learning import LabelStatus, Suggestions
from tcgl_jax.labeling.export import get_label_rows
from tcgl_jax.labeling.index_overview import IndexOverview
from tcgl_jax.labeling.index_snapshot import IndexedVideo
from tcgl_jax.labeling.label_store import LabelStore, TimeRange
from tcgl_jax.utils.arrays import l2_normalize

LONG_VIDEO_SECONDS = 44
# Each label is a start and a length in seconds, and a class name.
LABELS = st.tuples(st.integers(0, LONG_VIDEO_SECONDS - 1), st.integers(1, 15), st.sampled_from(["a", "b", "c"]))


def create_overview(root, seed):
    """Returns an overview with random embeddings: the video "long" has four segments, and "x" and "y" one each."""
    times = np.array([(0, 10), (10, 20), (20, 30), (30, LONG_VIDEO_SECONDS), (0, 5), (0, 5)], float)
    segments_by_video = {"long": range(4), "x": range(4, 5), "y": range(5, 6)}
    videos = [
        IndexedVideo(name, name, (), FileVersion("", ""), times[segment_indices[-1], 1], segment_indices)
        for name, segment_indices in segments_by_video.items()
    ]
    embeddings = l2_normalize(np.random.default_rng(seed).standard_normal((6, 4), np.float32))
    classifier = TransductiveClassifier.from_embeddings(embeddings, calibration=None)
    return IndexOverview(root, videos, np.array([0, 0, 0, 0, 1, 2]), times, classifier)


def covers_second(row, second):
    return (row["start"] or 0) <= second < (row["end"] or math.inf)


@given(labels=st.lists(LABELS, max_size=6), seed=st.integers(0, 9))
def test_each_confirmed_second_is_listed_and_exported_with_one_class(labels, seed):
    expected_label_by_second = [None] * LONG_VIDEO_SECONDS
    with tempfile.TemporaryDirectory() as directory:
        overview = create_overview(Path(directory), seed)
        store = LabelStore(Path(directory))
        store.set_labels([(TimeRange("x", "x"), "a"), (TimeRange("y", "y"), "b")])
        for start, length, name in labels:
            end = min(start + length, LONG_VIDEO_SECONDS)
            store.set_labels([(TimeRange("long", "long", start, end), name)])
            expected_label_by_second[start:end] = [name] * (end - start)
        suggestions = Suggestions(overview, *store.read_labels())
        rows = [row for row in get_label_rows(suggestions, include_suggested=True) if row["path"] == "long"]

    long_video = overview.videos[0]
    confirmed_clips = []
    for name, clips in suggestions.confirmed_clips.items():
        confirmed_clips += [(start, end, name) for video, start, end in clips if video == long_video]
    for start, end, name in confirmed_clips:
        assert suggestions.get_label_status(long_video, start, end) == LabelStatus(name, confirmed=True)

    for second, expected_label in enumerate(expected_label_by_second):
        listed_labels = [name for start, end, name in confirmed_clips if start <= second < end]
        exported_labels = [(row["label"], row["status"]) for row in rows if covers_second(row, second)]
        if expected_label:
            assert listed_labels == [expected_label]
            assert exported_labels == [(expected_label, "confirmed")]
        else:
            segment_status = suggestions.get_label_status(long_video, *overview.times[min(second // 10, 3)])
            assert listed_labels == []
            assert exported_labels == ([] if segment_status.confirmed else [(segment_status.label, "suggested")])
