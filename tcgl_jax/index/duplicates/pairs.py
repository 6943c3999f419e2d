"""Lists the pairs of files in an index that are byte-identical or share footage."""

import collections
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

from tcgl_jax.index.database import open_database
from tcgl_jax.index.duplicates.alignment import Overlap
from tcgl_jax.index.duplicates.candidates import VideoRecords
from tcgl_jax.index.duplicates.detection import find_overlaps
from tcgl_jax.index.file_links import drop_links
from tcgl_jax.index.file_status import FileStatusCache
from tcgl_jax.index.search import Hit

_FULL_OVERLAP = Overlap(score=1.0, start=0.0, other_start=0.0, duration_seconds=math.inf)


def _read_groups_of_copies(directory: Path) -> list[list[VideoRecords]]:
    """Returns the current files of the index in `directory`, grouped by content, without links to the same file."""
    with open_database(directory) as database:
        database.verify_segments()
        file_status = FileStatusCache(database)
        rows = database.list_rows()
        segments = database.map_segment_records()
        parts = database.map_part_records()
    current_rows = file_status.filter_current(row for row in rows if row.segment_count)
    groups = collections.defaultdict[str, list[VideoRecords]](list)
    for row in drop_links(current_rows, file_status.get_path):
        path = file_status.get_path(row)
        video = VideoRecords(path, row.version.digest, segments[row.segment_slice], parts[row.segment_slice])
        groups[row.identity].append(video)
    file_status.warn_if_stale()
    return list(groups.values())


def _create_hit(video: VideoRecords, start: float, overlap: Overlap) -> Hit:
    end = min(start + overlap.duration_seconds, float(video.segments["times"][-1, 1]))
    return Hit(str(video.path), overlap.score, round(start, 3), round(end, 3))


def _create_hit_pair(video: VideoRecords, other: VideoRecords, overlap: Overlap) -> tuple[Hit, Hit]:
    """Returns the hits of both videos, in order of path."""
    hit = _create_hit(video, overlap.start, overlap)
    other_hit = _create_hit(other, overlap.other_start, overlap)
    return (hit, other_hit) if hit.path < other_hit.path else (other_hit, hit)


def _iterate_pairs(
    groups: list[list[VideoRecords]], overlaps: dict[tuple[int, int], Overlap], min_score: float
) -> Iterator[tuple[Hit, Hit]]:
    """Yields the pairs within each group, and then the pairs between overlapping groups by descending score."""
    for group in groups:
        for video, other in itertools.combinations(group, 2):
            yield _create_hit_pair(video, other, _FULL_OVERLAP)
    for group_index, other_group_index in sorted(overlaps, key=lambda pair: -overlaps[pair].score):
        overlap = overlaps[group_index, other_group_index]
        if overlap.score >= min_score:
            for video, other in itertools.product(groups[group_index], groups[other_group_index]):
                yield _create_hit_pair(video, other, overlap)


def find_duplicate_pairs(directory: Path, min_score: float, k: int) -> list[tuple[Hit, Hit]]:
    """Finds the pairs of files in an index that share footage.

    Args:
        directory: The index directory.
        min_score: The minimum `Overlap.score` of a pair.
        k: The maximum number of pairs.

    Returns:
        The byte-identical pairs, followed by the others by descending score.

    Raises:
        CorruptIndexError: If any segment of the index is corrupt.
    """
    groups = _read_groups_of_copies(directory)
    overlaps = find_overlaps([group[0] for group in groups]) if len(groups) > 1 else {}
    return list(itertools.islice(_iterate_pairs(groups, overlaps, min_score), k))
