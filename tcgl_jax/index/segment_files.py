"""The record files of an index, and the SQLite table with a checksum of each segment's records."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tcgl_jax.errors import UserError
from tcgl_jax.index import vector_records

CREATE_CHECKSUM_TABLE = "CREATE TABLE IF NOT EXISTS checksums (segment INTEGER PRIMARY KEY, crc32 INTEGER)"
_FIRST_VERSION_WITH_CHECKSUMS = 3
_SEGMENTS_PER_BLOCK = 1024


class CorruptIndexError(UserError):
    """A file of an index is missing, truncated or altered. `build_index` repairs it.

    Attributes:
        directory: The index directory.
        cause: Which file is corrupt, and how.
    """

    def __init__(self, directory: Path, cause: str) -> None:
        super().__init__(directory, cause)
        self.directory = directory
        self.cause = cause

    def __str__(self) -> str:
        return f"The index {self.directory} is corrupt: {self.cause}. Run `tcgl index` to repair it. Labels are kept."


class RecordFile(NamedTuple):
    """A file in the format of `vector_records`.

    Attributes:
        path: The file's path.
        records_per_segment: The number of consecutive records that belong to one segment.
    """

    path: Path
    records_per_segment: int


class SegmentFiles:
    """Reads, writes and verifies the record files of an index.

    Segments are transferred in blocks. A block is a list with one array `[N, records_per_segment]` for each file.

    Args:
        directory: The index directory.
        connection: A connection to the index's database, which holds the checksums.
        metadata: The index's metadata.

    Attributes:
        files: The file with one record for each segment, followed by the file with one record for each part of a
            segment. An index that was created in format 1 has only the first.
    """

    def __init__(self, directory: Path, connection: sqlite3.Connection, metadata: Mapping[str, Any]) -> None:
        self._directory = directory
        self._connection = connection
        self._dimensions = metadata.get("dimensions", 1)
        self._has_checksums = metadata.get("format_version", 0) >= _FIRST_VERSION_WITH_CHECKSUMS
        generation = metadata.get("edition", 0)  # Each compaction writes a new generation of files.
        self.files = [RecordFile(directory / f"segments-{generation}.bin", 1)]
        if metadata.get("parts"):
            self.files.append(RecordFile(directory / f"parts-{generation}.bin", metadata["parts"]))

    def map_records(self, file: RecordFile, segment_count: int) -> np.ndarray:
        """Memory-maps a record file, without verifying its checksums.

        Args:
            file: One of `files`.
            segment_count: The number of segments in the index.

        Returns:
            Records `[segment_count, file.records_per_segment]`.

        Raises:
            CorruptIndexError: If the file is missing or too short.
        """
        record_count = segment_count * file.records_per_segment
        if vector_records.count_records(file.path, self._dimensions) < record_count:
            raise CorruptIndexError(self._directory, f"{file.path.name} is missing or truncated")
        records = vector_records.map_records(file.path, self._dimensions, 0, record_count)
        return records.reshape(segment_count, file.records_per_segment)

    def read_blocks(self, start: int, stop: int) -> Iterator[tuple[int, list[np.ndarray]]]:
        """Yields the segments in `range(start, stop)` as pairs of a block's first segment index and the block."""
        for block_start in range(start, stop, _SEGMENTS_PER_BLOCK):
            segment_count = min(_SEGMENTS_PER_BLOCK, stop - block_start)
            block = []
            for path, records_per_segment in self.files:
                records = vector_records.read_records(
                    path, self._dimensions, block_start * records_per_segment, segment_count * records_per_segment
                )
                block.append(records.reshape(segment_count, -1))
            yield block_start, block

    def write_block(self, start: int, block: Sequence[np.ndarray]) -> None:
        """Writes `block` and its checksums, from the segment index `start`."""
        for file, records in zip(self.files, block, strict=True):
            vector_records.write_records(file.path, start * file.records_per_segment, records)
        self._write_checksums(list(enumerate(vector_records.compute_checksums(block), start)))

    def _write_checksums(self, rows: list[tuple[int, int]]) -> None:
        self._connection.executemany("REPLACE INTO checksums (segment, crc32) VALUES (?, ?)", rows)

    def add_checksums(self, segment_count: int) -> None:
        """Adds the checksums that format 2 lacks. A malformed segment gets none, so it still counts as corrupt."""
        for start, block in self.read_blocks(0, segment_count):
            rows = enumerate(vector_records.compute_checksums(block), start)
            intact_flags = self._check_block(start, block)
            self._write_checksums([row for row, is_intact in zip(rows, intact_flags, strict=True) if is_intact])

    def _check_block(self, start: int, block: Sequence[np.ndarray]) -> list[bool]:
        """Returns whether each segment of `block` matches its checksum or, in format 2, is well formed."""
        if not self._has_checksums:
            return list(np.hstack([vector_records.is_well_formed(records) for records in block]).all(1))
        checksums = vector_records.compute_checksums(block)
        query = "SELECT segment, crc32 FROM checksums WHERE segment >= ? AND segment < ?"
        stored_checksums = dict(self._connection.execute(query, (start, start + len(checksums))).fetchall())
        return [stored_checksums.get(index) == checksum for index, checksum in enumerate(checksums, start)]

    def find_corrupt_segments(self, start: int, stop: int) -> Iterator[int]:
        """Yields the indices of the corrupt segments in `range(start, stop)`, in ascending order."""
        for block_start, block in self.read_blocks(start, stop):
            for segment_index, is_intact in enumerate(self._check_block(block_start, block), block_start):
                if not is_intact:
                    yield segment_index

    def verify_segments(self, start: int, stop: int) -> None:
        """Raises `CorruptIndexError` if any segment in `range(start, stop)` is corrupt."""
        for segment_index in self.find_corrupt_segments(start, stop):
            file_names = " or ".join(file.path.name for file in self.files)
            raise CorruptIndexError(self._directory, f"segment {segment_index} of {file_names} fails verification")

    def compute_similarities(self, segment_count: int, query: np.ndarray) -> np.ndarray:
        """Computes the cosine similarity of every segment with a query.

        Verifying every checksum would slow a query severalfold, so only the segments whose similarity is zero or far
        out of range are verified.

        Args:
            segment_count: The number of segments in the index.
            query: `[D]`, scaled so that its dot products with the records are cosine similarities.

        Returns:
            Float32 `[segment_count]`.

        Raises:
            CorruptIndexError: If the segment file is too short, or a verified segment is corrupt.
        """
        self.map_records(self.files[0], segment_count)  # Checks the file's length.
        similarities = vector_records.compute_similarities(self.files[0].path, segment_count, query)
        magnitudes = np.abs(similarities)
        suspect_indices = np.flatnonzero(~((magnitudes > 0) & (magnitudes < 2)))
        if len(suspect_indices):
            run_starts = np.flatnonzero(np.diff(suspect_indices) > 1) + 1
            for consecutive_indices in np.split(suspect_indices, run_starts):
                self.verify_segments(int(consecutive_indices[0]), int(consecutive_indices[-1]) + 1)
        return similarities
