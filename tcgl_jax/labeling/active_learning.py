"""Suggests a label for each unlabeled segment, and selects the segments that are most useful to label next."""

import bisect
import collections
import functools
import itertools
from typing import NamedTuple

import numpy as np

from tcgl_jax.labeling.facility_location import select_representatives
from tcgl_jax.labeling.index_overview import IndexOverview
from tcgl_jax.labeling.index_snapshot import IndexedVideo
from tcgl_jax.labeling.label_store import Label

NO_CLASS = -1
_MAX_INFORMATIVE_SEGMENTS = 60
_TOLERANCE_SECONDS = 1e-3  # The HTTP API rounds times to milliseconds.
# A segment gets a suggestion only if its probability of belonging to any known class is at least this.
_MIN_KNOWN_CLASS_PROBABILITY = 0.4
# Even a confident suggestion may be wrong, because the segment's class may have no label yet.
_MIN_UNCERTAINTY = 0.2


class ClassRange(NamedTuple):
    """A confirmed label of one video.

    Attributes:
        start: The start in seconds.
        end: The end in seconds.
        label: The class name.
    """

    start: float
    end: float
    label: str

    def get_overlap_seconds(self, start: float, end: float) -> float:
        """Returns the length of the overlap with the range from `start` to `end`, which is negative for a gap."""
        return min(end, self.end) - max(start, self.start)

    def overlaps_half(self, start: float, end: float) -> bool:
        """Returns whether the overlap with `start` to `end` is at least half of the shorter of the two ranges."""
        shorter_seconds = min(end - start, self.end - self.start)
        return self.get_overlap_seconds(start, end) >= shorter_seconds / 2 - _TOLERANCE_SECONDS


class LabelStatus(NamedTuple):
    """The label of a time range.

    Attributes:
        label: The confirmed or suggested class, or None.
        confirmed: Whether the user confirmed the label.
        confidence: The probability of a suggested label, or None.
    """

    label: str | None = None
    confirmed: bool = False
    confidence: float | None = None


def _get_confirmed_label(ranges: list[ClassRange], start: float, end: float) -> str | None:
    """Returns the label of the range that overlaps most, if `ranges` confirm `start` to `end`, or else None.

    They confirm it if together they cover half of it, or if half of one of them is inside it.
    """
    if not ranges:
        return None
    covered_seconds = sum(class_range.get_overlap_seconds(start, end) for class_range in ranges)
    if covered_seconds >= (end - start) / 2 or any(class_range.overlaps_half(start, end) for class_range in ranges):
        return max(ranges, key=lambda class_range: class_range.get_overlap_seconds(start, end)).label
    return None


class Suggestions:
    """The confirmed or suggested class of each of the N segments of an index.

    Attributes:
        overview: The segments.
        classes: The class names.
        labels: The confirmed labels.
        class_indices: `[N]`, each segment's index in `classes`, or `NO_CLASS`.
        is_confirmed: `[N]`, true where the class comes from a confirmed label.
        confidences: `[N]`, the probability of each segment's most likely class.
        confirmed_clips: Each class's confirmed labels, as (video, start, end). A long label is split at the starts
            of segments.
    """

    def __init__(self, overview: IndexOverview, classes: list[str], labels: list[Label]) -> None:
        self.overview = overview
        self.classes = classes
        self.labels = labels
        self.class_indices = np.full(len(overview.video_indices), NO_CLASS)
        self.confidences = np.zeros(len(overview.video_indices), np.float32)
        self.confirmed_clips: dict[str, list[tuple[IndexedVideo, float, float]]] = {name: [] for name in classes}
        self._ranges_by_digest: dict[str, list[ClassRange]] = {}
        for (digest, _, start, end), name in sorted(labels, key=lambda label: label.time_range.start):
            self._ranges_by_digest.setdefault(digest, []).append(ClassRange(start, end, name))

        index_by_class = {name: index for index, name in enumerate(classes)}
        for video in overview.videos:
            if video.digest in self._ranges_by_digest:
                self._apply_confirmed_labels(video, index_by_class)
        self.is_confirmed = self.class_indices != NO_CLASS
        self._predict_unconfirmed_segments()

    def _apply_confirmed_labels(self, video: IndexedVideo, index_by_class: dict[str, int]) -> None:
        """Fills in `class_indices` and `confirmed_clips` from the labels of `video`."""
        segment_starts = collections.defaultdict[ClassRange, list[float]](list)
        for segment_index in video.segment_indices:
            start, end = self.overview.times[segment_index].tolist()
            ranges = self.get_confirmed_ranges(video, start, end)
            label = _get_confirmed_label(ranges, start, end)
            if label is not None:
                self.class_indices[segment_index] = index_by_class[label]
            for class_range in ranges:
                if class_range.overlaps_half(start, end):
                    segment_starts[class_range].append(start)
        for class_range in self.get_confirmed_ranges(video, 0, video.duration_seconds):
            boundaries = class_range.start, *segment_starts[class_range][1:], class_range.end
            for start, end in itertools.pairwise(boundaries):
                self.confirmed_clips[class_range.label].append((video, start, end))

    def _predict_unconfirmed_segments(self) -> None:
        """Fills in `confidences`, and `class_indices` where no label is confirmed."""
        classifier = self.overview.classifier
        labeled_classes, support_labels = np.unique(self.class_indices[self.is_confirmed], return_inverse=True)
        # Without a calibration the probabilities sum to 1, so a single class would be suggested for every segment.
        min_class_count = 1 if classifier.calibration else 2
        if len(labeled_classes) < min_class_count:
            return
        probabilities = classifier.predict_probabilities(np.flatnonzero(self.is_confirmed), support_labels)
        is_unknown = probabilities.sum(1) < _MIN_KNOWN_CLASS_PROBABILITY
        predictions = np.where(is_unknown, NO_CLASS, labeled_classes[probabilities.argmax(1)])
        self.class_indices = np.where(self.is_confirmed, self.class_indices, predictions)
        self.confidences = probabilities.max(1)

    def get_confirmed_ranges(self, video: IndexedVideo, start: float, end: float) -> list[ClassRange]:
        """Returns the labels that overlap `start` to `end`, in order of time, clipped only to the video's length."""
        ranges = self._ranges_by_digest.get(video.digest, [])
        first = bisect.bisect_right(ranges, start + _TOLERANCE_SECONDS, key=lambda class_range: class_range.end)
        stop = bisect.bisect_left(ranges, end - _TOLERANCE_SECONDS, key=lambda class_range: class_range.start)
        return [
            class_range._replace(end=min(class_range.end, video.duration_seconds)) for class_range in ranges[first:stop]
        ]

    def get_label_status(self, video: IndexedVideo, start: float, end: float) -> LabelStatus:
        """Returns the confirmed label of `start` to `end`, or else the most confident suggestion for its segments."""
        label = _get_confirmed_label(self.get_confirmed_ranges(video, start, end), start, end)
        if label is not None:
            return LabelStatus(label, confirmed=True)
        suggested_indices = [
            index
            for index in self.overview.find_segments(video.digest, start, end)
            if self.class_indices[index] != NO_CLASS and not self.is_confirmed[index]
        ]
        if not suggested_indices:
            return LabelStatus()
        best_index = max(suggested_indices, key=lambda index: self.confidences[index])
        return LabelStatus(self.classes[self.class_indices[best_index]], confidence=float(self.confidences[best_index]))

    def get_suggested_segments(self, name: str) -> np.ndarray:
        """Returns the indices of the segments for which the class `name` is suggested, by descending confidence."""
        indices = np.flatnonzero((self.class_indices == self.classes.index(name)) & ~self.is_confirmed)
        return indices[np.argsort(-self.confidences[indices], kind="stable")]

    @functools.cached_property
    def most_informative_segments(self) -> list[int]:
        """The indices of the unconfirmed segments to label next, best first.

        Each represents many uncertain segments that resemble neither a confirmed segment nor an earlier entry. The
        least confident segments fill the rest of the list.
        """
        sample = self.overview.sample
        if len(sample.indices) == 0:
            return []
        embeddings = self.overview.classifier.smoothed_embeddings
        confirmed_indices = np.flatnonzero(self.is_confirmed)
        confirmed_sample = confirmed_indices[:: len(confirmed_indices) // len(sample.indices) + 1]
        coverage = (embeddings[sample.indices] @ embeddings[confirmed_sample].T).max(1, initial=0)
        uncertainties = 1 + _MIN_UNCERTAINTY - self.confidences[sample.indices]
        weights = np.where(self.is_confirmed[sample.indices], 0, uncertainties)
        representatives = select_representatives(sample.similarities, coverage, weights, _MAX_INFORMATIVE_SEGMENTS)

        unconfirmed_indices = np.flatnonzero(~self.is_confirmed)
        order = np.argsort(self.confidences[unconfirmed_indices], kind="stable")
        least_confident_indices = unconfirmed_indices[order[:_MAX_INFORMATIVE_SEGMENTS]]
        ranked_indices = dict.fromkeys(sample.indices[representatives].tolist() + least_confident_indices.tolist())
        return [index for index in ranked_indices if not self.is_confirmed[index]][:_MAX_INFORMATIVE_SEGMENTS]
