"""Reads the videos of an index at one point in time, while its database is open."""

import collections
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tcgl_jax.index.database import IndexDatabase
from tcgl_jax.index.file_status import FileStatusCache
from tcgl_jax.index.video_rows import FileVersion


class IndexedVideo(NamedTuple):
    """One distinct video of an index, which may be stored in several files.

    Attributes:
        digest: The digest of its content.
        path: The path of its first file, relative to the indexed directory.
        copy_paths: The relative paths of the other files with the same content.
        version: The version of the first file that was embedded.
        duration_seconds: The end of its last segment. `IndexOverview` fills it in.
        segment_indices: Its segments in an `IndexOverview`, which fills them in.
    """

    digest: str
    path: str
    copy_paths: tuple[str, ...]
    version: FileVersion
    duration_seconds: float = 0
    segment_indices: range = range(0)


class IndexSnapshot(NamedTuple):
    """The input of `IndexOverview.from_snapshot`, which is slow and so runs after the database is closed.

    Attributes:
        root: The indexed directory.
        videos: The V distinct videos whose files exist and are unchanged.
        records: The memory-mapped records of all segments in the index.
        first_records: `[V]`, the index of each video's first record.
        record_counts: `[V]`, each video's number of records.
    """

    root: Path
    videos: list[IndexedVideo]
    records: np.ndarray
    first_records: np.ndarray
    record_counts: np.ndarray


def read_snapshot(database: IndexDatabase) -> IndexSnapshot:
    """Verifies an index and lists its current videos.

    Args:
        database: The index.

    Returns:
        A snapshot that stays valid after the database is closed.

    Raises:
        CorruptIndexError: If any segment is corrupt.
    """
    database.verify_segments()
    records = database.map_segment_records()
    rows_by_digest = collections.defaultdict(list)
    for row in FileStatusCache(database).filter_current(row for row in database.list_rows() if row.segment_count):
        rows_by_digest[row.identity].append(row)

    videos, first_records, record_counts = [], [], []
    for digest, (row, *copies) in rows_by_digest.items():
        videos.append(IndexedVideo(digest, row.path or "", tuple(copy.path or "" for copy in copies), row.version))
        first_records.append(row.first_segment)
        record_counts.append(row.segment_count)
    root = Path(database.metadata["root"])
    return IndexSnapshot(root, videos, records, np.array(first_records, int), np.array(record_counts, int))
