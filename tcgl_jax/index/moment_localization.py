"""Expands a matching segment into a moment: the time range over which a video matches a query."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tcgl_jax.index.vector_records import decode_vectors
from tcgl_jax.utils.arrays import find_max_sum_slice

# A moment ends where the similarity has dropped by this fraction of its distance to the background similarity.
_DROP_FRACTION = 0.45
# The search window starts with this many segments on each side, and grows until it contains the moment.
_INITIAL_WINDOW_RADIUS = 8
_WINDOW_GROWTH_FACTOR = 4
# The first pass estimates the moment's similarity from one part, which is noisy. The second uses the whole moment.
_PASS_COUNT = 2
_MAX_GAP_SECONDS = 1e-3


class Moment(NamedTuple):
    """A time range of a video that matches a query.

    Attributes:
        similarity: The cosine similarity of the range with the query.
        start: The start in seconds.
        end: The end in seconds.
    """

    similarity: float
    start: float
    end: float

    def overlaps_or_adjoins(self, other: "Moment") -> bool:
        """Returns whether there is no gap between this moment and `other`."""
        return self.start <= other.end + _MAX_GAP_SECONDS and other.start <= self.end + _MAX_GAP_SECONDS


class MomentLocalizer(NamedTuple):
    """Finds the start and end of moments for one query.

    Attributes:
        query: `[D]`, scaled so that its dot products with normalized embeddings are cosine similarities.
        normalize: The encoder's `normalize_embeddings`.
        background_similarity: The query's typical similarity with unrelated footage.
        min_drop: The smallest drop in similarity that ends a moment. A smaller drop is noise.
    """

    query: np.ndarray
    normalize: Callable[[np.ndarray], np.ndarray]
    background_similarity: float
    min_drop: float

    def find_moment(self, parts: np.ndarray, segment_index: int, on_read: Callable[[int, int], None]) -> Moment:
        """Finds the moment that contains the best part of a segment.

        Args:
            parts: The part records `[N, P]` of one video's N segments.
            segment_index: The matching segment, in `range(N)`.
            on_read: Called with the start and stop index of each range of segments before it is read.

        Returns:
            The moment, which may extend over many segments.
        """
        radius = _INITIAL_WINDOW_RADIUS
        while True:
            start = max(0, segment_index - radius)
            stop = min(len(parts), segment_index + radius + 1)
            on_read(start, stop)
            moment = self._find_in_window(np.asarray(parts[start:stop]), segment_index - start)
            may_start_earlier = start > 0 and moment.start <= parts[start, 0]["times"][0]
            may_end_later = stop < len(parts) and moment.end >= parts[stop - 1, -1]["times"][1]
            if not may_start_earlier and not may_end_later:
                return moment
            radius *= _WINDOW_GROWTH_FACTOR

    def _find_in_window(self, parts: np.ndarray, segment_index: int) -> Moment:
        """Returns the moment around `segment_index`, limited to the records `parts [N, P]`."""
        vectors = decode_vectors(parts.ravel())
        similarities = self.normalize(vectors) @ self.query
        times = parts["times"].reshape(-1, 2)
        parts_per_segment = parts.shape[1]
        segment_parts = slice(segment_index * parts_per_segment, (segment_index + 1) * parts_per_segment)
        peak_time = times[segment_parts][similarities[segment_parts].argmax(), 0]

        # The tiles of a wide video have the same times. Keep the best tile at each time, in order of time.
        order = np.lexsort((-similarities, times[:, 0]))
        _, first_at_each_time = np.unique(times[order, 0], return_index=True)
        order = order[first_at_each_time]
        vectors = vectors[order]
        similarities = similarities[order]
        starts, ends = times[order].T
        durations = ends - starts

        # Static segments are not indexed, and a moment must not cross the gaps that they leave.
        peak_index = int(np.searchsorted(starts, peak_time))
        gaps_before = np.cumsum(np.append(0, starts[1:] > ends[:-1] + _MAX_GAP_SECONDS))
        is_contiguous_with_peak = gaps_before == gaps_before[peak_index]

        moment_parts = slice(peak_index, peak_index + 1)
        for _ in range(_PASS_COUNT):
            mean_similarity = similarities[moment_parts].mean()
            allowed_drop = max(_DROP_FRACTION * (mean_similarity - self.background_similarity), self.min_drop)
            gains = (similarities - mean_similarity + allowed_drop) * durations
            moment_parts = find_max_sum_slice(np.where(is_contiguous_with_peak, gains, -np.inf), peak_index)
        similarity = self.normalize(durations[moment_parts].astype(np.float32) @ vectors[moment_parts]) @ self.query
        return Moment(float(similarity), float(starts[moment_parts.start]), float(ends[moment_parts.stop - 1]))
