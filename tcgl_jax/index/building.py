"""Builds an index, and updates it incrementally."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tcgl_jax.config.keys import DEFAULT_ENCODERS
from tcgl_jax.config.validation import validate_job_index
from tcgl_jax.data_pipelines.datasets.exclusion import Patterns, is_excluded, parse_patterns
from tcgl_jax.data_pipelines.datasets.scanning import scan_videos
from tcgl_jax.data_pipelines.sampling.direct_loading import check_segment_seconds
from tcgl_jax.encoders.base import ClipSelection, Encoder
from tcgl_jax.encoders.loading import EncoderLike, load_encoder
from tcgl_jax.encoders.pinning import pin_encoder
from tcgl_jax.errors import UnreadableVideoError, UserError
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.features.extraction import ExtractionRequest
from tcgl_jax.features.segment_features import SegmentFeatures
from tcgl_jax.index import compatibility, recovery
from tcgl_jax.index.database import DATABASE_FILE_NAME, IndexDatabase, open_database
from tcgl_jax.index.reconciliation import match_files_to_rows, reuse_matched_rows
from tcgl_jax.index.segment_files import CorruptIndexError
from tcgl_jax.index.video_rows import FileVersion, VideoRow, read_file_state
from tcgl_jax.utils.locking import LockHeldError, exclusive_writer
from tcgl_jax.utils.paths import parse_local_path

_log = logging.getLogger(__name__)

DEFAULT_SEGMENT_SECONDS = 10.0
PARTS_PER_SEGMENT = 4  # Search locates the start and end of a moment to within one part.
_COMMIT_INTERVAL_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class IndexUpdate:
    """A summary of one call to `build_index`.

    Attributes:
        embedded: The number of files that were run through the encoder.
        unchanged: The number of files whose vectors were already in the index or in the feature cache.
        removed: The number of absent files that were pruned.
        segments: The number of segments that a search now covers.
        unreadable: The error message of each file or subdirectory that could not be read, by relative path.
        absent: The number of indexed files that are missing from the directory. Their vectors are kept, in case they
            are restored.

    Example:
        >>> update = tcgl_jax.build_index("videos", "videos.index")
        >>> for path, error in update.unreadable.items():
        ...     print(path, error)
    """

    embedded: int
    unchanged: int
    removed: int
    segments: int
    unreadable: dict[str, str]
    absent: int


@contextlib.contextmanager
def _open_for_update(directory: Path) -> Iterator[IndexDatabase]:
    """Creates the index directory if needed, locks it against other writers and yields its database."""
    has_other_files = directory.is_dir() and not recovery.has_index_files(directory) and any(directory.glob("[!.]*"))
    if directory.is_file() or has_other_files:
        raise UserError(f"{directory} exists and is not an index. Name a new directory for the index.")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with exclusive_writer(directory):
            recovery.remove_corrupt_database(directory)
            with open_database(directory) as database:
                yield database
    except LockHeldError:
        raise UserError(f"Another process is updating {directory}.") from None


def _read_stored_patterns(directory: Path) -> list[str]:
    """Returns the exclude patterns from the database of the index in `directory`, or else from its backup."""
    metadata = {}
    if (directory / DATABASE_FILE_NAME).is_file():
        with contextlib.suppress(CorruptIndexError), open_database(directory) as database:
            metadata = database.metadata
    return list((metadata or recovery.read_metadata_backup(directory)).get("exclude", ()))


def _match_intact_rows(
    database: IndexDatabase, directory: Path, root: Path, file_states: dict[str, str]
) -> dict[str, VideoRow]:
    """Validates `root`, removes corrupt rows, and returns the row of each file that is already indexed."""
    rows = database.list_rows()
    matches = match_files_to_rows(rows, root, file_states)
    compatibility.validate_video_root(directory, database.metadata, root, rows, has_indexed_file=bool(matches))
    if corrupt_rows := database.remove_corrupt_rows():
        _log.warning("The vectors of %d videos in %s were corrupt, and are replaced.", len(corrupt_rows), directory)
        return match_files_to_rows(database.list_rows(), root, file_states)
    return matches


def _stack_segments(segments: list[SegmentFeatures]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the times `[N, 2]` and features `[N, PARTS_PER_SEGMENT, D]` of the tiles of `segments`."""
    # A motion encoder gives zeros for a static tile, which no query can match.
    tiles = [tile for segment in segments for tile in segment.split_tiles() if tile.features.any()]
    times = np.array([(tile.segment.start, tile.segment.end) for tile in tiles])
    return times, np.array([tile.get_timeline(PARTS_PER_SEGMENT) for tile in tiles])


def _embed_files(
    database: IndexDatabase, encoder: Encoder, root: Path, file_states: dict[str, str], segment_seconds: float
) -> tuple[int, dict[str, str]]:
    """Adds the files in `file_states` to the index, committing about once a second.

    Returns:
        The number of files that were not in the feature cache, and the error message of each unreadable file.
    """
    paths = list(file_states)
    requests = [ExtractionRequest(root / path, segment_seconds) for path in paths]
    feature_cache = FeatureCache()
    errors = {}
    embedded_count = 0
    last_commit_time = 0.0
    for request_index, result in encoder.extract(requests, ClipSelection(), feature_cache):
        path = paths[request_index]
        if isinstance(result, UnreadableVideoError):
            errors[path] = result.reason
        else:
            digests = feature_cache.get_digests(root / path)
            if digests and read_file_state(root / path) == file_states[path]:
                database.add_video(path, FileVersion(file_states[path], digests.full_digest), *_stack_segments(result))
                embedded_count += result[0].is_newly_encoded
            else:
                errors[path] = "it changed while it was being read"
        if time.monotonic() - last_commit_time > _COMMIT_INTERVAL_SECONDS:
            database.commit()
            last_commit_time = time.monotonic()
    return embedded_count, dict(sorted(errors.items()))


def _prune_rows(database: IndexDatabase, absent_rows: list[VideoRow], unreadable_paths: Iterable[str]) -> int:
    """Removes the rows that have no path, and the `absent_rows` that are not at or under one of `unreadable_paths`.

    Returns:
        The number of `absent_rows` that were removed.
    """
    unreadable_prefixes = tuple(f"{path}/" for path in unreadable_paths)
    pruned_rows = [row for row in absent_rows if not f"{row.path}/".startswith(unreadable_prefixes)]
    pathless_rows = [row for row in database.list_rows() if row.path is None]
    database.delete_rows(row.row_id for row in pruned_rows + pathless_rows)
    database.compact_records()
    return len(pruned_rows)


def encode_for_index(
    folder: str | Path,
    encoder: EncoderLike,
    segment_seconds: float | None = None,
    job: int = 0,
    jobs: int = 1,
    exclude: Patterns = (),
) -> dict[str, str]:
    """Encodes one shard of a directory of videos into the feature cache.

    Run it as several jobs that share a cache. `build_index` then finds every video's features there.

    Args:
        folder: The directory of videos, which is scanned recursively.
        encoder: The index's encoder, as anything that `load_encoder` accepts.
        segment_seconds: The index's segment length, from 0.5 to 60. The default is 10.
        job: The index of this job, in `range(jobs)`.
        jobs: The number of jobs.
        exclude: Glob patterns of paths to skip.

    Returns:
        For each of this job's videos, by relative path, its error message, or "" if it was encoded.

    Raises:
        UserError: If an argument is invalid, `folder` has no videos, or the encoder cannot be loaded.

    Example:
        >>> errors = tcgl_jax.encode_for_index("videos", "siglip2", job=0, jobs=4)
    """
    validate_job_index(job, jobs)
    if segment_seconds is None:
        segment_seconds = DEFAULT_SEGMENT_SECONDS
    check_segment_seconds(segment_seconds)
    root = parse_local_path(folder)
    paths = ["/".join(components) for components in scan_videos(root, exclude).videos[job::jobs]]
    requests = [ExtractionRequest(root / path, segment_seconds) for path in paths]
    errors = {}
    for request_index, result in load_encoder(encoder).extract(requests, ClipSelection(), FeatureCache()):
        errors[paths[request_index]] = result.reason if isinstance(result, UnreadableVideoError) else ""
    return errors


def build_index(
    folder: str | Path,
    out: str | Path,
    encoder: EncoderLike | None = None,
    segment_seconds: float | None = None,
    prune: bool = False,
    exclude: Patterns | None = None,
) -> IndexUpdate:
    """Creates or updates a search index of the videos in a directory.

    An update embeds only new and changed files, and recognizes renamed and copied files by their content. It also
    verifies the index's own files and repairs any that are corrupt.

    Args:
        folder: The directory of videos, which is scanned recursively.
        out: The index directory. It must be new, empty or an existing index.
        encoder: Anything that `load_encoder` accepts. By default a new index uses an ensemble of SigLIP 2 and X-CLIP,
            and an existing index uses the encoder that built it.
        segment_seconds: The length of the segments into which videos are cut, from 0.5 to 60. By default a new index
            uses 10, and an existing index keeps its length.
        prune: Whether to delete the vectors of files that are no longer in `folder`. Files under a subdirectory that
            cannot be read are never pruned.
        exclude: Glob patterns of paths to skip. The index stores them, and None reuses the stored patterns.

    Returns:
        The counts of files and segments, and the files that could not be read.

    Raises:
        UserError: If an argument is invalid or conflicts with the existing index, if `folder` has no videos, or if
            another process is updating the index.

    Example:
        >>> update = tcgl_jax.build_index("videos", "videos.index", exclude="*_proxy.*")
        >>> hits = tcgl_jax.open_index("videos.index").search(text="a dog jumps")
    """
    root = parse_local_path(folder).resolve()
    directory = parse_local_path(out)
    if segment_seconds is not None:
        check_segment_seconds(segment_seconds)
    patterns = _read_stored_patterns(directory) if exclude is None else parse_patterns(exclude)
    scan = scan_videos(root, patterns)
    file_states = {"/".join(components): read_file_state(root.joinpath(*components)) for components in scan.videos}
    scan_errors = {"/".join(components): reason for components, reason in scan.unreadable.items()}
    model = None if encoder is None else load_encoder(encoder)

    with _open_for_update(directory) as database:
        is_new_index = False
        if not database.metadata:
            backup = recovery.prepare_rebuild(directory, has_encoder=model is not None)
            database.update_metadata(**backup, parts=PARTS_PER_SEGMENT)
            is_new_index = not backup
        if is_new_index:
            model = model or load_encoder(DEFAULT_ENCODERS["search"])
            segment_seconds = segment_seconds or DEFAULT_SEGMENT_SECONDS
            matches, earlier_roots = {}, []
        else:
            model = compatibility.resolve_index_encoder(directory, database.metadata, model, segment_seconds)
            segment_seconds = database.metadata["segment_seconds"]
            matches = _match_intact_rows(database, directory, root, file_states)
            earlier_roots = sorted(set(compatibility.list_indexed_roots(database.metadata)) - {str(root)})

        database.update_metadata(
            root=str(root),
            earlier_roots=earlier_roots,
            segment_seconds=segment_seconds,
            exclude=patterns,
            encoder=pin_encoder(model, directory, directory),
            dtype=model.compute_dtype.name,
        )
        if encoder is not None and (sources := recovery.resolve_encoder_sources(encoder)):
            database.update_metadata(encoder_sources=sources)
        reused_paths = reuse_matched_rows(database, root, file_states, matches)
        for row in database.list_rows():
            if row.path is not None and row.path not in file_states and is_excluded(row.path, patterns):
                database.clear_path(row.path)
        database.commit()
        recovery.write_metadata_backup(directory, database.metadata)

        new_file_states = {path: state for path, state in file_states.items() if path not in reused_paths}
        embedded_count, errors = _embed_files(database, model, root, new_file_states, segment_seconds)

        rows = database.list_rows()
        absent_rows = [row for row in rows if row.path is not None and row.path not in file_states]
        pruned_count = _prune_rows(database, absent_rows, scan_errors) if prune else 0
        database.commit()

    return IndexUpdate(
        embedded=embedded_count,
        unchanged=len(file_states) - len(errors) - embedded_count,
        removed=pruned_count,
        segments=sum(row.segment_count for row in rows if row.path in file_states and row.path not in errors),
        unreadable=errors | scan_errors,
        absent=len(absent_rows) - pruned_count,
    )
