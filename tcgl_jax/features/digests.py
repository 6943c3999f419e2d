"""The cache of video digests, so that a file is hashed once for each change of its state."""

import contextlib
import functools
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tcgl_jax.data_pipelines.video.file_identity import compute_full_digest, compute_partial_digest, get_file_state
from tcgl_jax.utils.files import compute_fingerprint, read_json, write_json

_log = logging.getLogger(__name__)

DIGESTS_DIRECTORY_NAME = "digests"
# Upper bounds on a file system's clock tick, for timestamps with and without fractions of a second.
_FINE_TICK_SECONDS = 0.02
_COARSE_TICK_SECONDS = 2.0


class VideoDigests(NamedTuple):
    """The digests of a video file.

    Attributes:
        full_digest: The digest of all its bytes, which keys the feature cache.
        short_digest: The digest of a sample of its bytes, by which runs identify it.
        file_state: The fingerprint of its size and timestamps at the time of hashing.
    """

    full_digest: str
    short_digest: str
    file_state: str


class DigestRecord(NamedTuple):
    """One entry of the digest cache.

    Attributes:
        path: The absolute path at which the video was last read.
        digests: The video's digests.
        directory_inode: The inode of the directory that contained the video when it was hashed or moved, if recorded.
            It distinguishes a changed video from one with the same path on another drive or host.
        is_reliable: False if the file could have been modified again within one clock tick of its recorded state.
    """

    path: str
    digests: VideoDigests
    directory_inode: int | None
    is_reliable: bool = True


# The records that could not be written to the cache, by record path.
_unsaved_records: dict[Path, DigestRecord] = {}


@functools.cache
def _warn_once(cache_directory: Path, reason: str | None) -> None:
    _log.warning("Cannot write to the cache %s (%s), so features are not saved.", cache_directory, reason)


@contextlib.contextmanager
def warn_if_unwritable(cache_directory: Path) -> Iterator[None]:
    """Suppresses an `OSError`, and logs one warning for each `cache_directory` and cause."""
    try:
        yield
    except OSError as error:
        _warn_once(cache_directory, error.strerror)


def read_digest_record(record_path: Path) -> DigestRecord | None:
    """Returns the record at `record_path`, or None if that file is missing or corrupt."""
    try:
        fields = read_json(record_path)
        digests = VideoDigests(*fields["content"])
        return DigestRecord(fields["path"], digests, fields.get("directory_inode"), is_reliable=fields["settled"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _write_digest_record(cache_directory: Path, record_path: Path, record: DigestRecord) -> None:
    _unsaved_records[record_path] = record
    fields = {
        "path": record.path,
        "content": [record.digests.full_digest, record.digests.short_digest, record.digests.file_state],
        "settled": True,
        "directory_inode": record.directory_inode,
    }
    with warn_if_unwritable(cache_directory):
        write_json(record_path, fields)
        _unsaved_records.pop(record_path, None)


def _wait_for_next_tick(stat: os.stat_result) -> None:
    """Waits until another write to the file would change its timestamps. Only then does its state identify it."""
    has_subsecond_timestamps = stat.st_ctime_ns % 10**9 != 0
    tick_seconds = _FINE_TICK_SECONDS if has_subsecond_timestamps else _COARSE_TICK_SECONDS
    age_seconds = time.time() - stat.st_ctime
    if abs(age_seconds) < tick_seconds:
        time.sleep(tick_seconds - age_seconds)


def get_video_digests(cache_directory: Path, path: Path) -> VideoDigests | None:
    """Returns a video's digests, hashing it only on a cache miss.

    Records are keyed by the file's inode and state, so they survive a move of its directory.

    Args:
        cache_directory: The root of the cache.
        path: A video file or a directory of frames.

    Returns:
        The digests, or None if the video cannot be read.
    """
    try:
        file_state = compute_fingerprint(get_file_state(path))
        stat = path.stat()
        key = compute_fingerprint([stat.st_ino, file_state])
        record_path = cache_directory / DIGESTS_DIRECTORY_NAME / key[:2] / key
        record = _unsaved_records.get(record_path) or read_digest_record(record_path)
        if record and record.is_reliable:
            if record.path == os.path.abspath(path):
                return record.digests
            digests = record.digests
        else:
            _wait_for_next_tick(stat)
            full_digest = compute_full_digest(path)
            if not full_digest:
                return None
            digests = VideoDigests(full_digest, compute_partial_digest(path), file_state)
        directory_inode = path.resolve().parent.stat().st_ino
    except (OSError, ValueError):
        return None
    _write_digest_record(cache_directory, record_path, DigestRecord(os.path.abspath(path), digests, directory_inode))
    return digests
