"""The server's thread-safe view of one index, which tracks updates to the index and to its labels."""

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path

from tcgl_jax.errors import UserError
from tcgl_jax.index.database import open_database
from tcgl_jax.index.file_links import get_inode_key
from tcgl_jax.index.search import Hit, SearchQuery
from tcgl_jax.index.video_index import Index
from tcgl_jax.labeling.active_learning import Suggestions
from tcgl_jax.labeling.index_overview import IndexOverview
from tcgl_jax.labeling.index_snapshot import IndexedVideo, read_snapshot
from tcgl_jax.labeling.label_store import LabelStore, TimeRange
from tcgl_jax.runtime.allocator import release_freed_memory
from tcgl_jax.server import schemas
from tcgl_jax.server.background import CachedJob, run_in_background

_log = logging.getLogger(__name__)

# While the index is being updated, reloading it takes at most about this fraction of the time.
_MAX_RELOAD_TIME_FRACTION = 0.1
# The API rounds times to milliseconds.
_TIME_DECIMALS = 3
_TIME_TOLERANCE_SECONDS = 1e-3

# A video, and a start and an end in seconds.
_Clip = tuple[IndexedVideo, float, float]


class NotFoundError(UserError):
    """The requested video, file, class or cluster does not exist."""


class ConflictError(UserError):
    """The request was made for an earlier revision of the labels."""


def format_path(path: str | Path) -> str:
    """Returns `path` as text that JSON can encode, with U+FFFD in place of bytes that are not UTF-8."""
    return os.fsencode(path).decode(errors="replace")


def _log_reload_failure(future: Future[None]) -> None:
    if error := future.exception():
        _log.warning("Cannot read the updated index, so the page shows its previous state: %s", error)


def _get_mtime_ns(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0


class IndexService:
    """The state that all routes share.

    Args:
        index: The index to serve.

    Attributes:
        index: The index.
        label_store: Its labels. Modify them only through `edit_labels`.
    """

    def __init__(self, index: Index) -> None:
        self.index = index
        self.label_store = LabelStore(index.directory)
        # Serializes database reads, because continuously overlapping readers would block `tcgl index` from committing.
        self._database_lock = threading.Lock()
        self._cache_lock = threading.Lock()  # Guards `_reload_future` and `_cached_suggestions`.
        self._edit_lock = threading.Lock()
        self._reload_future: Future[None] | None = None
        self._cached_suggestions: Suggestions | None = None
        self._suggestions_key: tuple[IndexOverview, str] | None = None
        self._duplicates_job = CachedJob(index.duplicates)
        self._edit_count = 0
        index.snapshot_encoder()
        self._load_overview()

    def _load_overview(self) -> None:
        start_time = time.monotonic()
        mtime_ns = _get_mtime_ns(self.index.database_path)
        with self._database_lock, open_database(self.index.directory) as database:
            snapshot = read_snapshot(database)
        overview = IndexOverview.from_snapshot(self.index, snapshot)
        overview.clusters  # noqa: B018  Computes the cached property before any request needs it.
        self._overview = overview
        # The videos that a search has returned, but that were indexed after the overview was read.
        self._new_videos_by_digest: dict[str, IndexedVideo] = {}
        self._loaded_mtime_ns = mtime_ns
        load_seconds = time.monotonic() - start_time
        self._next_reload_time = time.monotonic() + load_seconds / _MAX_RELOAD_TIME_FRACTION
        release_freed_memory()

    def get_overview(self) -> IndexOverview:
        """Returns the latest loaded overview. If the index has changed since, this starts a background reload."""
        with self._cache_lock:
            is_idle = not self._reload_future or self._reload_future.done()
            is_stale = is_idle and _get_mtime_ns(self.index.database_path) != self._loaded_mtime_ns
            if is_stale and time.monotonic() > self._next_reload_time:
                self._reload_future = run_in_background(self._load_overview)
                self._reload_future.add_done_callback(_log_reload_failure)
        return self._overview

    def get_suggestions(self) -> Suggestions:
        """Returns the confirmed and suggested labels. They are recomputed only if the overview or a label changes."""
        overview = self.get_overview()
        with self._cache_lock:
            key = (overview, self.get_revision())
            if self._cached_suggestions is None or self._suggestions_key != key:
                self._cached_suggestions = Suggestions(overview, *self.label_store.read_labels())
                self._suggestions_key = key
            return self._cached_suggestions

    def get_revision(self) -> str:
        """Returns a value that changes whenever the labels do, even if another process changes them."""
        return f"{_get_mtime_ns(self.label_store.path)}-{self._edit_count}"

    def get_history(self) -> schemas.History:
        """Returns the current revision, and the changes that an undo and a redo would apply."""
        with self._edit_lock:
            return schemas.History(revision=self.get_revision(), **self.label_store.read_history()._asdict())

    @contextlib.contextmanager
    def edit_labels(self, expected_revision: str | None = None) -> Iterator[LabelStore]:
        """Gives exclusive access to the label store, for one edit.

        Args:
            expected_revision: The `get_revision` that the client last saw, or None to skip the check.

        Yields:
            The label store.

        Raises:
            ConflictError: If `expected_revision` is not the current revision.
            UserError: If the index directory is read-only.
        """
        if self.index.is_temporary:
            raise UserError("Labels are stored in the index directory, which is not writable.")
        with self._edit_lock:
            if expected_revision not in (None, self.get_revision()):
                raise ConflictError("The labels were changed elsewhere, so nothing was done. Review the change first.")
            yield self.label_store
            self._edit_count += 1

    def get_video(self, digest: str) -> IndexedVideo:
        """Returns the video whose ID is `digest`. Raises `NotFoundError` if there is none."""
        video = self._new_videos_by_digest.get(digest) or self.get_overview().videos_by_digest.get(digest)
        if not video:
            raise NotFoundError(f"No indexed video has the ID {digest!r}.")
        return video

    def get_video_path(self, digest: str) -> Path:
        """Returns a file that still has the indexed content of the video `digest`, or raises `NotFoundError`."""
        video = self.get_video(digest)
        path = next(self._overview.find_paths(video), None)
        if path is None:
            raise NotFoundError(f"{video.path} has moved or changed. Run `tcgl index` again.")
        return self._overview.root / path

    def resolve_time_range(self, requested_range: schemas.TimeRange) -> TimeRange:
        """Validates a time range from a request, and converts it to the label store's form.

        Args:
            requested_range: The time range to convert.

        Returns:
            The range. Its start is 0 if it includes the first frame, and its end is infinite if it includes the last.

        Raises:
            UserError: If the video does not exist, or if the range is empty.
        """
        video = self.get_video(requested_range.video)
        start = requested_range.start
        end = math.inf if requested_range.end is None else requested_range.end
        effective_end = min(end, video.duration_seconds)
        if start >= effective_end:
            raise UserError(f"start must be before end and the end of the video ({effective_end:g} s), got {start:g}.")
        first_segment_start = self._overview.times[video.segment_indices[0], 0] if video.segment_indices else 0
        # If the first segment starts later, static segments precede it. They are not indexed, but can have labels.
        is_indexed_from_start = first_segment_start < self.index.segment_seconds
        if is_indexed_from_start and start <= first_segment_start + _TIME_TOLERANCE_SECONDS:
            start = 0
        if end >= video.duration_seconds - _TIME_TOLERANCE_SECONDS:
            end = math.inf
        return TimeRange(video.digest, video.path, start, end)

    def _create_item(self, suggestions: Suggestions, clip: _Clip, score: float | None = None) -> schemas.Item:
        video, start, end = clip
        confirmed_ranges = [
            schemas.ConfirmedRange(
                start=round(confirmed.start, _TIME_DECIMALS),
                end=round(confirmed.end, _TIME_DECIMALS),
                label=confirmed.label,
            )
            for confirmed in suggestions.get_confirmed_ranges(video, start, end)
        ]
        return schemas.Item(
            video=video.digest,
            path=format_path(next(self._overview.find_paths(video), video.path)),  # Prefers a copy that still exists.
            start=round(start, _TIME_DECIMALS),
            end=round(end, _TIME_DECIMALS),
            seconds=round(video.duration_seconds, _TIME_DECIMALS),
            score=score,
            ranges=confirmed_ranges,
            **suggestions.get_label_status(video, start, end)._asdict(),
        )

    def look_up_items(self, time_ranges: Iterable[schemas.TimeRange]) -> list[schemas.Item]:
        """Returns an item with the current labels of each time range. Raises `NotFoundError` for an unknown video."""
        clips = []
        for time_range in time_ranges:
            video = self.get_video(time_range.video)
            clips.append((video, time_range.start, time_range.end or video.duration_seconds))
        suggestions = self.get_suggestions()
        return [self._create_item(suggestions, clip) for clip in clips]

    def get_clip_items(self, clips: Iterable[_Clip]) -> list[schemas.Item]:
        """Returns an item for each (video, start, end), omitting videos whose files were deleted or changed."""
        suggestions = self.get_suggestions()
        return [
            self._create_item(suggestions, (video, start, end))
            for video, start, end in clips
            if any(self._overview.find_paths(video))
        ]

    def get_segment_items(self, overview: IndexOverview, segment_indices: Iterable[int]) -> list[schemas.Item]:
        """Returns `get_clip_items` for the segments of `overview` at `segment_indices`."""
        clips = []
        for segment_index in segment_indices:
            start, end = overview.times[segment_index].tolist()
            clips.append((overview.videos[overview.video_indices[segment_index]], start, end))
        return self.get_clip_items(clips)

    def _find_videos(self, hits: Iterable[Hit]) -> dict[str, IndexedVideo]:
        """Maps each hit's path to its video, unless it was pruned. The database may be newer than the overview."""
        videos_by_path = {}
        with self._database_lock, open_database(self.index.directory) as database:
            records = database.map_segment_records()
            for path in {hit.path for hit in hits}:
                row = database.get_row(os.path.relpath(path, database.metadata["root"]))
                if not row:
                    continue
                _, last_segment_end = records[row.first_segment + row.segment_count - 1]["times"]
                video = IndexedVideo(row.identity, row.path or "", (), row.version, float(last_segment_end))
                videos_by_path[path] = video
                if row.identity not in self._overview.videos_by_digest:
                    self._new_videos_by_digest[row.identity] = video
        return videos_by_path

    def _create_hit_items(self, hits: Iterable[Hit], videos_by_path: dict[str, IndexedVideo]) -> list[schemas.Item]:
        suggestions = self.get_suggestions()
        return [
            self._create_item(suggestions, (videos_by_path[hit.path], hit.start, hit.end), hit.score)
            for hit in hits
            if hit.path in videos_by_path
        ]

    def create_query_from_index(self, time_range: TimeRange) -> SearchQuery:
        """Returns a query for the moments that are similar to `time_range` of an indexed video."""
        with self._database_lock:
            return self.index.create_query_from_index(time_range.path, time_range.start, time_range.end)

    def search_moments(self, query: SearchQuery, k: int, one_per_file: bool) -> list[schemas.Item]:
        """Returns the `k` best matches of `query`, with at most one in each file if `one_per_file` is true."""
        with self._database_lock:
            hits = self.index.search_moments(query, k, one_per_file)
        return self._create_hit_items(hits, self._find_videos(hits))

    def get_duplicates(self) -> list[tuple[schemas.Item, schemas.Item]] | None:
        """Returns None while the search runs, and then the pairs that are still two separate, unchanged files."""
        pairs = self._duplicates_job.poll_result(_get_mtime_ns(self.index.database_path))
        if pairs is None:
            return None
        videos_by_path = self._find_videos(hit for pair in pairs for hit in pair)
        inodes = {
            path: get_inode_key(Path(path))
            for path, video in videos_by_path.items()
            if video.version.matches(Path(path))
        }
        hits = []
        for first, second in pairs:
            if first.path in inodes and second.path in inodes and inodes[first.path] != inodes[second.path]:
                hits += [first, second]
        items = self._create_hit_items(hits, videos_by_path)
        return list(zip(items[::2], items[1::2], strict=True))
