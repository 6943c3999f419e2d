"""Matches the files in a directory, by content, to the vectors that an index already has."""

from pathlib import Path

from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.index.database import IndexDatabase
from tcgl_jax.index.file_status import find_misdecoded_files
from tcgl_jax.index.video_rows import FileVersion, VideoRow, parse_file_size


def match_files_to_rows(rows: list[VideoRow], root: Path, file_states: dict[str, str]) -> dict[str, VideoRow]:
    """Finds the row with each file's content, even if the file was renamed, copied, touched or temporarily absent.

    Args:
        rows: The rows of the index.
        root: The indexed directory.
        file_states: The result of `read_file_state` for each path relative to `root`.

    Returns:
        The row of each relative path that has one.
    """
    rows_by_path = {row.path: row for row in rows}
    # Among rows with the same digest, the one with the latest decoder version is kept.
    rows_by_digest = {row.version.digest: row for row in sorted(rows, key=lambda row: row.version.decoder_version)}
    indexed_sizes = {parse_file_size(row.version.state) for row in rows}
    matches = {}
    for path, state in file_states.items():
        if path in rows_by_path and rows_by_path[path].version.state == state:
            matches[path] = rows_by_path[path]
        elif parse_file_size(state) in indexed_sizes:  # A file of any other size need not be hashed.
            digests = FeatureCache().get_digests(root / path)
            if digests and digests.full_digest in rows_by_digest:
                matches[path] = rows_by_digest[digests.full_digest]
    return matches


def reuse_matched_rows(
    database: IndexDatabase, root: Path, file_states: dict[str, str], matches: dict[str, VideoRow]
) -> set[str]:
    """Points the files' current paths at the segments of their matching rows. No vectors are removed.

    Args:
        database: The index to update.
        root: The indexed directory.
        file_states: The result of `read_file_state` for each path relative to `root`.
        matches: The result of `match_files_to_rows`.

    Returns:
        The relative paths that need no embedding.
    """
    decoder_versions = {path: row.version.decoder_version for path, row in matches.items()}
    reused_paths = matches.keys() - find_misdecoded_files(root, decoder_versions)
    unchanged_row_ids = set()
    replaced_row_ids = set()
    for path in sorted(reused_paths):
        row = matches[path]
        version = FileVersion(file_states[path], row.version.digest)
        if row.path == path and row.version == version:
            unchanged_row_ids.add(row.row_id)
        else:
            database.insert_row(path, version, row.first_segment, row.segment_count)
            replaced_row_ids.add(row.row_id)
    database.delete_rows(replaced_row_ids - unchanged_row_ids)
    return reused_paths
