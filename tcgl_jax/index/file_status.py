"""Checks whether indexed files still exist and still match their stored vectors."""

import logging
from collections.abc import Iterable
from pathlib import Path

from tcgl_jax.data_pipelines.video.decoder_migration import DECODER_VERSION, find_decoder_faults
from tcgl_jax.index.database import IndexDatabase
from tcgl_jax.index.video_rows import VideoRow

_log = logging.getLogger(__name__)


def find_misdecoded_files(root: Path, decoder_versions: dict[str, int]) -> set[str]:
    """Finds the files whose vectors are wrong because of a bug in an earlier version of the decoder.

    Args:
        root: The indexed directory.
        decoder_versions: For each path relative to `root`, the decoder version with which it was embedded.

    Returns:
        The relative paths of the files that must be embedded again.
    """
    old_versions = {path: version for path, version in decoder_versions.items() if version != DECODER_VERSION}
    paths = [root / path for path in old_versions]
    faults = find_decoder_faults(paths, check_timestamps=False, decoder_versions=list(old_versions.values()))
    return {path for path, fault in zip(old_versions, faults, strict=True) if fault}


class FileStatusCache:
    """Checks the files of an index's rows, each at most once.

    A row is current if its file has the content that was embedded, and no decoder bug has affected its vectors.
    Otherwise it is stale.
    """

    def __init__(self, database: IndexDatabase) -> None:
        self._root = Path(database.metadata["root"])
        self._is_current: dict[VideoRow, bool] = {}

    def get_path(self, row: VideoRow) -> Path:
        """Returns the absolute path of the row's file."""
        return self._root / (row.path or "")

    def filter_current(self, rows: Iterable[VideoRow]) -> list[VideoRow]:
        """Returns the rows that have a path and are current, in their original order."""
        rows = [row for row in rows if row.path is not None]
        is_unchanged = {row: row.version.matches(self.get_path(row)) for row in rows if row not in self._is_current}
        decoder_versions = {str(row.path): row.version.decoder_version for row in is_unchanged if is_unchanged[row]}
        misdecoded_paths = find_misdecoded_files(self._root, decoder_versions)
        for row in is_unchanged:
            self._is_current[row] = is_unchanged[row] and row.path not in misdecoded_paths
        return [row for row in rows if self._is_current[row]]

    def warn_if_stale(self) -> None:
        """Logs one warning if any row that was checked is stale."""
        stale_paths = [row.path for row, is_current in self._is_current.items() if not is_current]
        if stale_paths:
            _log.warning(
                "Skipped %d files that are absent or need embedding again, such as %r. "
                "Run `tcgl index`, with --prune to remove the absent ones.",
                len(stale_paths),
                stale_paths[0],
            )
