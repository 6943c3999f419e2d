"""Append-only files of fixed-size records, each of which holds one quantized embedding.

A record has three fields: `times` (start and end in seconds), `values` (int16 `[D]`) and `factor` (the float32 scale
that converts `values` back to an embedding).
"""

import contextlib
import mmap
import os
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import loky
import numpy as np

from tcgl_jax.utils.arrays import is_valid_quantization, normalize_by_mean_norm, quantize_int16

_BYTES_PER_BLOCK = 16 << 20


def _get_record_dtype(dimensions: int) -> np.dtype:
    return np.dtype([("times", "<f8", 2), ("factor", "<f4"), ("values", "<i2", dimensions)])


def encode_records(times: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Quantizes vectors into records, after scaling them so that each segment's mean vector has unit norm.

    Args:
        times: `[N * P, 2]`, the start and end of each vector in seconds.
        vectors: `[N, P, D]`, the P vectors of each of N segments.

    Returns:
        Records `[N * P]`.
    """
    values, scales = quantize_int16(normalize_by_mean_norm(vectors).reshape(len(times), -1))
    records = np.empty(len(times), _get_record_dtype(vectors.shape[-1]))
    records["times"] = times
    records["factor"] = scales[:, 0]
    records["values"] = values
    return records


def decode_vectors(records: np.ndarray) -> np.ndarray:
    """Returns the float32 vectors `[N, D]` of `records [N]`."""
    return np.asarray(records["values"] * records["factor"][:, None])


def write_records(path: Path, start: int, records: np.ndarray) -> None:
    """Writes `records` from the record index `start`, overwriting uncommitted ones that a killed update left."""
    path.touch()
    with path.open("r+b") as file:
        file.seek(start * records.itemsize)
        file.write(records.tobytes())


def sync_to_disk(path: Path) -> None:
    """Calls `fsync` on the record file `path`, and creates it if it is missing."""
    with path.open("ab") as file:
        os.fsync(file.fileno())


def count_records(path: Path, dimensions: int) -> int:
    """Returns the number of complete records in the file `path`, or 0 if it is missing."""
    try:
        return path.stat().st_size // _get_record_dtype(dimensions).itemsize
    except FileNotFoundError:
        return 0


def read_records(path: Path, dimensions: int, start: int, count: int) -> np.ndarray:
    """Reads `count` records from the record index `start`. Records that the file lacks are filled with zeros."""
    records = np.zeros(count, _get_record_dtype(dimensions))
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(start * records.itemsize)
        file.readinto(records.view(np.uint8).data)
    return records


def map_records(path: Path, dimensions: int, start: int, count: int) -> np.ndarray:
    """Memory-maps `count` records from the record index `start`, read-only."""
    dtype = _get_record_dtype(dimensions)
    if count == 0:
        return np.empty(0, dtype)
    return np.memmap(path, dtype, mode="r", offset=start * dtype.itemsize, shape=count)


def compute_checksums(block: Sequence[np.ndarray]) -> list[int]:
    """Computes one CRC-32 for each segment, over its records in all record files.

    Args:
        block: For each record file, the records `[N, records_per_segment]` of the same N segments.

    Returns:
        N checksums.
    """
    checksums = [0] * len(block[0])
    for records in block:
        checksums = list(map(zlib.crc32, np.ascontiguousarray(records).view(np.uint8), checksums))
    return checksums


def is_well_formed(records: np.ndarray) -> np.ndarray:
    """Returns whether `encode_records` could have produced each record. This detects zeroing without a checksum."""
    return is_valid_quantization(records["values"], records["factor"]) & (records["times"][..., 1] > 0)


def compute_similarities(path: Path, record_count: int, query: np.ndarray) -> np.ndarray:
    """Computes the dot product of a query with every record of a file.

    Each block of records is mapped only while a thread reads it, so memory use does not grow with the file.

    Args:
        path: The record file.
        record_count: The number of records to read.
        query: A nonzero vector `[D]`.

    Returns:
        Float32 `[record_count]`.
    """
    # A query for one member of an ensemble is zero in the columns of the other members.
    nonzero_columns = np.flatnonzero(query)
    columns = slice(nonzero_columns[0], nonzero_columns[-1] + 1)
    block_size = max(_BYTES_PER_BLOCK // _get_record_dtype(len(query)).itemsize, mmap.PAGESIZE)

    def score_block(start: int) -> np.ndarray:
        records = map_records(path, len(query), start, min(block_size, record_count - start))
        return np.asarray(np.einsum("ij,j->i", records["values"][:, columns], query[columns]) * records["factor"])

    with ThreadPoolExecutor(loky.cpu_count()) as executor:
        blocks = executor.map(score_block, range(0, record_count, block_size))
        return np.concatenate([np.empty(0, np.float32), *blocks])
