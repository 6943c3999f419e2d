"""The storage of an index: a SQLite database of files, and record files with their vectors.

Records are written before the transaction that refers to them commits, so a killed update loses only uncommitted work.
"""

import bisect
import contextlib
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tcgl_jax.errors import UserError
from tcgl_jax.index import vector_records
from tcgl_jax.index.migration import migrate_format_1
from tcgl_jax.index.segment_files import CREATE_CHECKSUM_TABLE, CorruptIndexError, SegmentFiles
from tcgl_jax.index.video_rows import FileVersion, VideoRow
from tcgl_jax.utils.arrays import resample_rows
from tcgl_jax.utils.locking import LOCK_FILE_NAME, lacks_record_locks

FORMAT_VERSION = 3
DATABASE_FILE_NAME = "index.sqlite"

_LOCK_TIMEOUT_SECONDS = 120
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS settings (id INTEGER PRIMARY KEY, json TEXT)",
    # SQLite allows any number of rows to have a NULL `path`, although it is the primary key.
    "CREATE TABLE IF NOT EXISTS videos (path BLOB PRIMARY KEY, first, segments, state, digest, reading)",
    "CREATE INDEX IF NOT EXISTS places ON videos (first, segments)",
    CREATE_CHECKSUM_TABLE,
)
_SELECT_VIDEOS = "SELECT rowid, path, first, segments, state, digest, reading FROM videos"


class IndexDatabase:
    """The tables and record files of one index. Use `open_database` to get one.

    Attributes:
        metadata: The JSON object in the `settings` table, with the indexed directory, the encoder and the layout of
            the records. It is empty for a new index.
    """

    def __init__(self, directory: Path, connection: sqlite3.Connection) -> None:
        self._directory = directory
        self._connection = connection
        self.metadata = self._read_metadata()
        format_version = self.metadata.get("format_version", 0)
        if format_version > FORMAT_VERSION:
            raise UserError(
                f"The index {directory} was written in a newer format ({format_version}). Upgrade tcgl_jax to open it."
            )

    @property
    def _segment_files(self) -> SegmentFiles:
        return SegmentFiles(self._directory, self._connection, self.metadata)

    def _read_metadata(self) -> dict[str, Any]:
        if not self._connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'settings'").fetchone():
            return {}
        row = self._connection.execute("SELECT json FROM settings").fetchone()
        try:
            return json.loads(row[0]) if row else {}
        except (ValueError, TypeError) as error:
            cause = f"the settings table of {DATABASE_FILE_NAME} is not valid JSON"
            raise CorruptIndexError(self._directory, cause) from error

    def update_metadata(self, **values: Any) -> None:
        """Merges `values` into `metadata`, after creating any missing tables and migrating format 2."""
        for statement in _SCHEMA:
            self._connection.execute(statement)
        if self.metadata.get("format_version") == 2:
            self._segment_files.add_checksums(self.count_segments())
        self.metadata |= values | {"format_version": FORMAT_VERSION}
        self._connection.execute("REPLACE INTO settings VALUES (1, ?)", [json.dumps(self.metadata)])

    def _select_rows(self, clause: str, *parameters: int | bytes) -> list[VideoRow]:
        cursor = self._connection.execute(f"{_SELECT_VIDEOS} {clause}", parameters)
        return [
            VideoRow(
                row_id=row_id,
                path=None if path is None else os.fsdecode(path),
                first_segment=first_segment,
                segment_count=segment_count,
                version=FileVersion(state, digest, decoder_version),
            )
            for row_id, path, first_segment, segment_count, state, digest, decoder_version in cursor
        ]

    def list_rows(self) -> list[VideoRow]:
        """Returns all rows in order of path, including those that have no path."""
        return self._select_rows("ORDER BY path")

    def get_row(self, path: str) -> VideoRow | None:
        """Returns the row of `path`, which is relative to the indexed directory, or None if there is none."""
        rows = self._select_rows("WHERE path = ?", os.fsencode(path))
        return rows[0] if rows else None

    def find_rows_with_segment(self, segment_index: int) -> list[VideoRow]:
        """Returns the rows that have a path and contain the segment. There are several if a file has copies."""
        first_segment = "SELECT first FROM videos WHERE first <= ? AND segments > 0 ORDER BY first DESC LIMIT 1"
        clause = f"WHERE first = ({first_segment}) AND segments > 0 AND path IS NOT NULL ORDER BY path"
        return self._select_rows(clause, segment_index)

    def count_segments(self) -> int:
        """Returns the number of segments in the record files."""
        last_rows = self._select_rows("ORDER BY first DESC, segments DESC LIMIT 1")
        return last_rows[0].segment_slice.stop if last_rows else 0

    def map_segment_records(self) -> np.ndarray:
        """Memory-maps the records `[N]` of all N segments. Call `verify_segments` to verify their checksums."""
        return self._segment_files.map_records(self._segment_files.files[0], self.count_segments())[:, 0]

    def map_part_records(self) -> np.ndarray:
        """Memory-maps the records `[N, P]` of the P equally long parts of each segment, without verifying them.

        P is 1 for an index that was created in format 1.
        """
        return self._segment_files.map_records(self._segment_files.files[-1], self.count_segments())

    def compute_similarities(self, query: np.ndarray) -> np.ndarray:
        """Returns the cosine similarity `[N]` of every segment with `query [D]`."""
        return self._segment_files.compute_similarities(self.count_segments(), query)

    def verify_segments(self, start: int = 0, stop: int | None = None) -> None:
        """Raises `CorruptIndexError` if a segment in `range(start, stop)` is corrupt. By default it verifies all."""
        self._segment_files.verify_segments(start, self.count_segments() if stop is None else stop)

    def verify_tables(self) -> None:
        """Raises `CorruptIndexError` if the database fails SQLite's integrity check."""
        if self._connection.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
            raise CorruptIndexError(self._directory, f"{DATABASE_FILE_NAME} fails SQLite's integrity check")

    def remove_corrupt_rows(self) -> list[VideoRow]:
        """Deletes and returns the rows that have a corrupt segment. If there are any, it compacts and commits."""
        corrupt_indices = list(self._segment_files.find_corrupt_segments(0, self.count_segments()))
        if not corrupt_indices:
            return []

        def has_corrupt_segment(row: VideoRow) -> bool:
            start, stop = row.segment_slice.start, row.segment_slice.stop
            return bisect.bisect_left(corrupt_indices, start) < bisect.bisect_left(corrupt_indices, stop)

        corrupt_rows = list(filter(has_corrupt_segment, self.list_rows()))
        self.delete_rows(row.row_id for row in corrupt_rows)
        self.compact_records()
        return corrupt_rows

    def clear_path(self, path: str) -> None:
        """Removes `path` from its row. The row keeps its segments until the index is pruned."""
        self._connection.execute("UPDATE videos SET path = NULL WHERE path = ?", [os.fsencode(path)])

    def insert_row(self, path: str, version: FileVersion, first_segment: int, segment_count: int) -> None:
        """Inserts a row for segments that are already in the record files.

        A row that had `path` is kept without a path, because its file may be restored later.

        Args:
            path: The path relative to the indexed directory.
            version: The content of the file.
            first_segment: The index of the file's first segment.
            segment_count: The number of segments.
        """
        self.clear_path(path)
        self._connection.execute(
            "INSERT INTO videos (path, first, segments, state, digest, reading) VALUES (?, ?, ?, ?, ?, ?)",
            (os.fsencode(path), first_segment, segment_count, version.state, version.digest, version.decoder_version),
        )

    def add_video(self, path: str, version: FileVersion, times: np.ndarray, features: np.ndarray) -> None:
        """Appends a video's segments to the record files and inserts its row.

        Args:
            path: The path relative to the indexed directory.
            version: The content of the file.
            times: `[N, 2]`, the start and end of each segment in seconds. N may be 0.
            features: `[N, T, D]`, features at T evenly spaced times in each segment. Their mean is its embedding.
        """
        first_segment = self.count_segments()
        if len(times):
            if "dimensions" not in self.metadata:
                self.update_metadata(dimensions=features.shape[-1])
            block = []
            for _, records_per_segment in self._segment_files.files:
                boundaries = np.linspace(times[:, 0], times[:, 1], records_per_segment + 1, axis=1)
                record_times = np.stack([boundaries[:, :-1], boundaries[:, 1:]], -1).reshape(-1, 2)
                records = vector_records.encode_records(record_times, resample_rows(features, records_per_segment))
                block.append(records.reshape(-1, records_per_segment))
            self._segment_files.write_block(first_segment, block)
        self.insert_row(path, version, first_segment, len(times))

    def delete_rows(self, row_ids: Iterable[int]) -> None:
        """Deletes rows. Call `compact_records` afterward, unless other rows share their segments."""
        self._connection.executemany("DELETE FROM videos WHERE rowid = ?", ([row_id] for row_id in row_ids))

    def compact_records(self) -> None:
        """Copies the segments that rows still refer to into new record files, commits, and deletes the old files."""
        rows = self._select_rows("ORDER BY first")
        old_files = self._segment_files
        self.update_metadata(edition=self.metadata.get("edition", 0) + 1)
        new_files = self._segment_files
        self._connection.execute("DELETE FROM checksums")

        new_starts: dict[tuple[int, int], int] = {}
        copied_count = 0
        for row in rows:
            old_range = row.segment_slice.start, row.segment_slice.stop
            if old_range not in new_starts:
                for block_start, block in old_files.read_blocks(*old_range):
                    new_files.write_block(copied_count + block_start - row.first_segment, block)
                new_starts[old_range] = copied_count
                copied_count += row.segment_count
            self._connection.execute("UPDATE videos SET first = ? WHERE rowid = ?", (new_starts[old_range], row.row_id))
        self.commit()
        for file in old_files.files:
            file.path.unlink(missing_ok=True)

    def commit(self) -> None:
        """Flushes the record files to disk, and then commits the transaction."""
        for file in self._segment_files.files:
            vector_records.sync_to_disk(file.path)
        self._connection.commit()


def _migrate_if_format_1(directory: Path, connection: sqlite3.Connection) -> None:
    if IndexDatabase(directory, connection).metadata.get("format_version") != 1:
        return
    connection.execute("BEGIN IMMEDIATE")
    database = IndexDatabase(directory, connection)
    if database.metadata["format_version"] == 1:  # Another process may have migrated it before the lock was taken.
        migrate_format_1(database, connection)
    connection.commit()


@contextlib.contextmanager
def open_database(directory: Path) -> Iterator[IndexDatabase]:
    """Opens an index's database within a transaction, so a reader sees a consistent state during an update.

    Args:
        directory: The index directory. The database is created if it is missing, and migrated if it has format 1.

    Yields:
        The database. Changes are discarded unless `commit` is called.

    Raises:
        CorruptIndexError: If the database is corrupt.
        UserError: If the file system has no locks, the format is too new, or SQLite reports another error.
    """
    if lacks_record_locks(directory / LOCK_FILE_NAME):
        raise UserError(
            f"The file system of {directory} has no locks, which SQLite needs. Keep the index on another file system."
        )
    try:
        connection = sqlite3.connect(directory / DATABASE_FILE_NAME, timeout=_LOCK_TIMEOUT_SECONDS)
        with contextlib.closing(connection):
            _migrate_if_format_1(directory, connection)
            connection.execute("BEGIN")
            yield IndexDatabase(directory, connection)
    except sqlite3.Error as error:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if primary_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise CorruptIndexError(directory, f"{DATABASE_FILE_NAME} cannot be read ({error})") from error
        raise UserError(f"Cannot use the index {directory}: {error}.") from error
