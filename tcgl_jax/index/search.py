"""Finds the segments or moments of an index that best match a query vector."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tcgl_jax.index.database import IndexDatabase
from tcgl_jax.index.file_status import FileStatusCache
from tcgl_jax.index.moment_localization import Moment, MomentLocalizer
from tcgl_jax.index.video_rows import VideoRow

if TYPE_CHECKING:
    from tcgl_jax.encoders.calibration import Calibration

# A short match has a low similarity as a whole segment, so this many moments beyond the top k are localized.
_EXTRA_MOMENT_COUNT = 30
_BACKGROUND_SAMPLE_SIZE = 4096
# In units of `Calibration.width`: the minimum distance of unrelated footage below the midpoint, and the noise in the
# similarity of a match.
_BACKGROUND_MARGIN_WIDTHS = 3
_NOISE_WIDTHS = 1
_SORT_GROWTH_FACTOR = 8


@dataclasses.dataclass(frozen=True)
class Hit:
    """A search result: a time range of a video, and how well it matches.

    Attributes:
        path: The video's absolute path.
        score: From `Index.search`, a value from 0 to 1 if the encoder is calibrated, as the default encoders are, and
            otherwise the cosine similarity. From `Index.nearest` it is always the cosine similarity, and from
            `Index.duplicates` the correlation of the two videos.
        start: The start in seconds.
        end: The end in seconds.

    Example:
        >>> hit = tcgl_jax.open_index("videos.index").search(text="a dog jumps")[0]
        >>> print(f"{hit.path} from {hit.start} s to {hit.end} s: {hit.score:.2f}")
    """

    path: str
    score: float
    start: float
    end: float


class SearchQuery(NamedTuple):
    """An embedded query.

    Attributes:
        vector: `[D]`, scaled so that its dot products with the index's vectors are cosine similarities.
        calibration: Converts a similarity to a score. With None, the score is the similarity.
    """

    vector: np.ndarray
    calibration: "Calibration | None" = None


class _Match(NamedTuple):
    row: VideoRow
    moment: Moment


def _argsort_descending_lazily(scores: np.ndarray, expected_count: int) -> Iterator[int]:
    """Yields the indices of `scores` in descending order of score, and sorts only as far as the caller reads."""
    yielded_indices: set[int] = set()
    count = expected_count
    while len(yielded_indices) < len(scores):
        count = min(len(scores), _SORT_GROWTH_FACTOR * count)
        top_indices = np.argpartition(scores, -count)[-count:]
        top_indices = top_indices[np.lexsort((top_indices, -scores[top_indices]))]
        new_indices = [index for index in top_indices.tolist() if index not in yielded_indices]
        yielded_indices.update(new_indices)
        yield from new_indices


def _select_top_k(matches: Iterable[_Match], k: int) -> list[_Match]:
    return sorted(matches, key=lambda match: (-match.moment.similarity, match.row.path, match.moment.start))[:k]


def _create_hits(file_status: FileStatusCache, matches: list[_Match], query: SearchQuery) -> list[Hit]:
    file_status.warn_if_stale()
    hits = []
    for row, moment in matches:
        score = query.calibration(moment.similarity) if query.calibration else min(1.0, moment.similarity)
        hits.append(Hit(str(file_status.get_path(row)), score, round(moment.start, 3), round(moment.end, 3)))
    return hits


def find_best_segments(database: IndexDatabase, query: SearchQuery, k: int, one_per_file: bool) -> list[Hit]:
    """Finds the whole segments that are most similar to a query.

    Args:
        database: The index.
        query: The query.
        k: The maximum number of hits.
        one_per_file: Whether to keep only the best hit of each file.

    Returns:
        The hits, best first. Files that are absent or have changed are skipped.

    Raises:
        CorruptIndexError: If a segment that is read is corrupt.
    """
    similarities = database.compute_similarities(query.vector)
    file_status = FileStatusCache(database)
    segment_times = database.map_segment_records()["times"]
    matches: dict[tuple[int, float | None], _Match] = {}
    for segment_index in _argsort_descending_lazily(similarities, k):
        database.verify_segments(segment_index, segment_index + 1)
        moment = Moment(float(similarities[segment_index]), *segment_times[segment_index].tolist())
        for row in file_status.filter_current(database.find_rows_with_segment(segment_index)):
            # The tiles of a wide video have the same start, so only the best of them is kept.
            matches.setdefault((row.row_id, None if one_per_file else moment.start), _Match(row, moment))
        if len(matches) >= k:
            break
    return _create_hits(file_status, _select_top_k(matches.values(), k), query)


def _create_localizer(
    query: SearchQuery, normalize: Callable[[np.ndarray], np.ndarray], similarities: np.ndarray
) -> MomentLocalizer:
    """Creates a localizer whose background similarity is estimated from all segments' `similarities [N]`."""
    stride = len(similarities) // _BACKGROUND_SAMPLE_SIZE + 1
    background_similarity = float(np.median(similarities[::stride]))
    min_drop = 0.0
    if calibration := query.calibration:
        max_background_similarity = calibration.midpoint - _BACKGROUND_MARGIN_WIDTHS * calibration.width
        background_similarity = min(background_similarity, max_background_similarity)
        min_drop = _NOISE_WIDTHS * calibration.width
    return MomentLocalizer(query.vector, normalize, background_similarity, min_drop)


class _SegmentExpander:
    """Expands matching segments into moments, and remembers which segments each moment was computed from."""

    def __init__(self, database: IndexDatabase, localizer: MomentLocalizer) -> None:
        self._database = database
        self._localizer = localizer
        self._parts = database.map_part_records()
        self._part_scales = np.asarray(self._parts["factor"])
        self._segment_times = database.map_segment_records()["times"]
        self._last_read_range = (0, 0)
        # By a video's first segment, which its copies share: its moments, each with the segments that were read.
        self._read_ranges = collections.defaultdict[int, dict[Moment, tuple[int, int]]](dict)

    def _check_before_read(self, first_segment: int, start: int, stop: int) -> None:
        """Verifies a video's segments only if their scales are implausible, since checksums are slow."""
        self._last_read_range = (first_segment + start, first_segment + stop)
        scales = self._part_scales[first_segment + start : first_segment + stop]
        if not ((scales > 0) & (scales < 1)).all():
            self._database.verify_segments(*self._last_read_range)

    def expand_segment(self, row: VideoRow, segment_index: int, similarity: np.floating) -> Moment | None:
        """Returns the moment around a segment of `row`, or None if an earlier moment already contains the segment."""
        start, end = self._segment_times[segment_index].tolist()
        read_ranges = self._read_ranges[row.first_segment]
        if any(moment.start <= start and end <= moment.end for moment in read_ranges):
            return None
        on_read = functools.partial(self._check_before_read, row.first_segment)
        moment = self._localizer.find_moment(self._parts[row.segment_slice], segment_index - row.first_segment, on_read)
        segment_starts = self._segment_times[row.segment_slice, 0]
        if similarity > moment.similarity:  # The whole segment matches better than its parts.
            moment = Moment(float(similarity), min(start, moment.start), max(end, moment.end))
        elif segment_starts[0] == segment_starts[-1]:  # The best part of a one-segment video would overrate it.
            moment = moment._replace(similarity=float(similarity))
        read_ranges[moment] = self._last_read_range
        return moment

    def verify_matches(self, matches: list[_Match]) -> None:
        """Verifies the checksums of all segments from which `matches` were computed."""
        for start, stop in {self._read_ranges[row.first_segment][moment] for row, moment in matches}:
            self._database.verify_segments(start, stop)


def _merge_moment(moments: list[Moment], new_moment: Moment, one_per_file: bool) -> list[Moment]:
    """Returns a file's `moments` with `new_moment` in place of those it conflicts with, if it outscores them all."""
    conflicts = [moment for moment in moments if one_per_file or moment.overlaps_or_adjoins(new_moment)]
    if all(moment.similarity < new_moment.similarity for moment in conflicts):
        return [*(moment for moment in moments if moment not in conflicts), new_moment]
    return moments


def find_best_moments(
    database: IndexDatabase,
    query: SearchQuery,
    normalize: Callable[[np.ndarray], np.ndarray],
    k: int,
    one_per_file: bool,
) -> list[Hit]:
    """Finds the moments that are most similar to a query.

    The hits of one file never overlap or adjoin, because a weaker moment next to a stronger one is only its edge.

    Args:
        database: The index.
        query: The query.
        normalize: The `normalize_embeddings` method of the index's encoder.
        k: The maximum number of hits.
        one_per_file: Whether to keep only the best hit of each file.

    Returns:
        The hits, best first. Files that are absent or have changed are skipped.

    Raises:
        CorruptIndexError: If a segment on which a hit depends is corrupt.
    """
    similarities = database.compute_similarities(query.vector)
    file_status = FileStatusCache(database)
    expander = _SegmentExpander(database, _create_localizer(query, normalize, similarities))
    moments_by_row: dict[VideoRow, list[Moment]] = {}
    moment_count = 0
    for segment_index in _argsort_descending_lazily(similarities, k + _EXTRA_MOMENT_COUNT):
        if moment_count >= k + _EXTRA_MOMENT_COUNT:
            break
        rows = file_status.filter_current(database.find_rows_with_segment(segment_index))
        if not rows:
            continue
        new_moment = expander.expand_segment(rows[0], segment_index, similarities[segment_index])
        if new_moment is None:
            continue
        for row in rows:
            old_moments = moments_by_row.get(row, [])
            moments_by_row[row] = _merge_moment(old_moments, new_moment, one_per_file)
            moment_count += len(moments_by_row[row]) - len(old_moments)
    matches = _select_top_k((_Match(row, moment) for row, moments in moments_by_row.items() for moment in moments), k)
    expander.verify_matches(matches)
    return _create_hits(file_status, matches, query)
