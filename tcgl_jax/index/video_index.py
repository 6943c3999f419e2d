"""`Index`, the public interface for exact search over an index."""

import dataclasses
import functools
import logging
import math
import os
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tcgl_jax.data_pipelines.datasets.catalog import TimeRange
from tcgl_jax.data_pipelines.video.in_memory import VideoLike
from tcgl_jax.encoders.calibration import GOOD_MATCH_SCORE
from tcgl_jax.errors import UserError
from tcgl_jax.index.database import DATABASE_FILE_NAME, open_database
from tcgl_jax.index.file_status import FileStatusCache
from tcgl_jax.index.search import Hit, SearchQuery, find_best_moments, find_best_segments
from tcgl_jax.index.validation import validate_count, validate_min_score, validate_nonzero_query, validate_time_range
from tcgl_jax.index.vector_records import decode_vectors
from tcgl_jax.utils.arrays import l2_normalize
from tcgl_jax.utils.paths import parse_local_path

# Modules that import JAX or SciPy are imported inside the methods that need them, because that takes a second.
if TYPE_CHECKING:
    from tcgl_jax.encoders.base import Encoder

_log = logging.getLogger(__name__)

_TIME_TOLERANCE_SECONDS = 1e-3  # The times of hits are rounded to milliseconds.


@dataclasses.dataclass(frozen=True, eq=False)
class Index:
    """A searchable index of videos. Use `open_index` to get one.

    It holds no vectors in memory. Each query reads the index from disk, so it sees later updates, and skips files
    that are absent or have changed since they were indexed.

    Attributes:
        directory: The index directory.

    Example:
        >>> index = tcgl_jax.open_index("videos.index")
        >>> for hit in index.search("query.mp4", k=3):
        ...     print(hit.path, hit.start, hit.end, hit.score)
    """

    directory: Path
    _metadata: dict[str, Any] = dataclasses.field(repr=False)
    # This reference keeps the temporary copy of a read-only index from being deleted.
    _temporary_directory: tempfile.TemporaryDirectory[str] | None = dataclasses.field(default=None, repr=False)

    @functools.cached_property
    def encoder(self) -> "Encoder":
        """The encoder that built the index, which embeds all queries. It is loaded on first use."""
        from tcgl_jax.encoders.pinning import load_pinned_encoder

        record = self._metadata["encoder"]
        try:
            return load_pinned_encoder(self.directory, record, self._metadata.get("dtype", "auto"))
        except UserError as error:
            has_encoder_copy = any("file" in member for member in record.get("members", [record]))
            if not has_encoder_copy:
                raise
            raise UserError(f"{error}\nRun `tcgl index` to repair the index's copy of its encoder.") from error

    @property
    def segment_seconds(self) -> float:
        """The length of the segments into which the videos were cut."""
        return float(self._metadata["segment_seconds"])

    @property
    def database_path(self) -> Path:
        """The index's SQLite file, whose modification time changes with every update."""
        return self.directory / DATABASE_FILE_NAME

    @property
    def is_temporary(self) -> bool:
        """Whether `directory` is a temporary copy, made to migrate a read-only index."""
        return self._temporary_directory is not None

    def search(
        self,
        video: VideoLike | None = None,
        text: str | None = None,
        k: int = 5,
        one_per_file: bool = False,
        start: float = 0,
        end: float = math.inf,
    ) -> list[Hit]:
        """Finds the moments that best match a video, an image or a text.

        A moment extends from a matching segment for as long as the match lasts, so it may be shorter or longer than a
        segment. If the encoder is calibrated and no score reaches 0.5, a warning is logged.

        Args:
            video: A video file, an image file, a directory of frames, or uint8 RGB frames `[T, H, W, 3]`.
            text: A description. Pass exactly one of `video` and `text`.
            k: The maximum number of hits.
            one_per_file: Whether to keep only the best hit of each file.
            start: The start, in seconds, of the part of `video` to search for.
            end: The end of that part, in seconds.

        Returns:
            The hits, best first. The hits of one file never overlap.

        Raises:
            UserError: If an argument is invalid, `video` cannot be read, the encoder does not support text, or the
                index is corrupt.

        Example:
            >>> hits = index.search(text="a dog jumps", k=10, one_per_file=True)
            >>> hits = index.search("match.mp4", start=60, end=65)
        """
        query = self.create_query(video, text, start, end)
        hits = self.search_moments(query, k, one_per_file)
        if query.calibration and hits and hits[0].score < GOOD_MATCH_SCORE:
            _log.warning("Nothing matches well: every score is under %g.", GOOD_MATCH_SCORE)
        return hits

    def nearest(self, vector: np.ndarray, k: int = 5, one_per_file: bool = False) -> list[Hit]:
        """Finds the whole segments that have the highest cosine similarity with an embedding.

        Args:
            vector: An embedding `[D]` from the index's encoder or, if that is an ensemble, from one of its members.
                The member is identified by D.
            k: The maximum number of hits.
            one_per_file: Whether to keep only the best hit of each file.

        Returns:
            The hits, best first. Each score is a cosine similarity.

        Raises:
            UserError: If `vector` has the wrong shape, is not finite or is zero, `k` < 1, or the index is corrupt.

        Example:
            >>> (embedding,) = index.encoder.embed_videos(["query.mp4"])
            >>> hits = index.nearest(embedding, k=10)
        """
        vector = np.asarray(vector, np.float32)
        if not np.isfinite(vector).all():
            raise UserError("vector must have only finite values, got NaN or infinity.")
        member = None if vector.shape == (self._metadata["dimensions"],) else self._find_member(vector.shape)
        validate_nonzero_query(vector)
        k = validate_count("k", k)
        if member is None:
            query = SearchQuery(l2_normalize(vector))
        else:
            from tcgl_jax.encoders.routing import route_to_member

            query = SearchQuery(route_to_member(self.encoder, member).to_query_vector(vector))
        with open_database(self.directory) as database:
            return find_best_segments(database, query, k, one_per_file)

    def _find_member(self, embedding_shape: tuple[int, ...]) -> "Encoder":
        """Returns the only member of the index's ensemble whose embeddings have `embedding_shape`."""
        members = [member for member in self.encoder.members if embedding_shape == (member.dimensions,)]
        if len(members) != 1:
            raise UserError(
                f"vector must have the shape [{self._metadata['dimensions']}], got {list(embedding_shape)}."
            )
        return members[0]

    def duplicates(self, min_score: float | None = None, k: int = 1000) -> list[tuple[Hit, Hit]]:
        """Finds pairs of files that share footage.

        It finds copies that were re-encoded, resized, trimmed, mirrored, cropped or inserted into a longer video. The
        first call decodes the candidate files, and caches the results. A file is never paired with a link to itself.

        Args:
            min_score: The minimum correlation of a pair, from -1 to 1. Byte-identical files score 1.
            k: The maximum number of pairs.

        Returns:
            The pairs, best first. Each has the time range of one overlap in both files, which are in order of path.

        Raises:
            UserError: If an argument is invalid or the index is corrupt.

        Example:
            >>> for hit, other_hit in index.duplicates(min_score=0.9):
            ...     print(hit.path, hit.start, other_hit.path, other_hit.start)
        """
        from tcgl_jax.index.duplicates.pairs import find_duplicate_pairs

        k = validate_count("k", k)
        validate_min_score(min_score)
        return find_duplicate_pairs(self.directory, min_score or 0, k)

    def list_videos(self) -> list[Path]:
        """Returns the absolute paths of the indexed videos that still exist."""
        with open_database(self.directory) as database:
            file_status = FileStatusCache(database)
            rows = database.list_rows()
        paths = (file_status.get_path(row) for row in rows if row.path is not None)
        return [path for path in paths if os.path.exists(path)]

    def create_query(
        self,
        video: VideoLike | None = None,
        text: str | None = None,
        start: float = 0,
        end: float = math.inf,
        write_cache: bool = True,
    ) -> SearchQuery:
        """Embeds a query for `search_moments`. This is the first half of `search`.

        Args:
            video: A video file, an image file, a directory of frames, or uint8 RGB frames `[T, H, W, 3]`.
            text: A description. Pass exactly one of `video` and `text`.
            start: The start, in seconds, of the part of `video` to embed.
            end: The end of that part, in seconds.
            write_cache: Whether to add the features of `video` to the feature cache.

        Returns:
            The query's vector and calibration.

        Raises:
            UserError: If an argument is invalid, `video` cannot be read, or the encoder does not support text.
        """
        from tcgl_jax.index.queries import create_text_query, create_video_query

        if (video is None) == (text is None):
            raise UserError("Pass exactly one of video and text.")
        if video is not None:
            validate_time_range(start, end)
            return create_video_query(self.encoder, video, TimeRange(start, end), write_cache)
        if not isinstance(text, str) or not text.strip():
            raise UserError(f"text must be a string that is not empty, got {text!r}.")
        if not self.encoder.supports_text:
            raise UserError(f"Search by text needs an index made with siglip2 or xclip, unlike {self.directory}.")
        return create_text_query(self.encoder, text)

    def create_query_from_index(self, path: str, start: float = 0, end: float = math.inf) -> SearchQuery:
        """Creates a query for `search_moments` from the stored vectors of an indexed video, without decoding it.

        Args:
            path: The video's path, relative to the indexed directory.
            start: The start of the query in that video, in seconds.
            end: The end of the query, in seconds.

        Returns:
            The query's vector and calibration.

        Raises:
            UserError: If the index has no vectors for that path and time range, or is corrupt.
        """
        from tcgl_jax.index.queries import create_stored_vector_query

        with open_database(self.directory) as database:
            row = database.get_row(path)
            segments = row.segment_slice if row else slice(0, 0)
            database.verify_segments(segments.start, segments.stop)
            parts = database.map_part_records()[segments]
        starts_before_end = parts["times"][..., 0] < end - _TIME_TOLERANCE_SECONDS
        ends_after_start = parts["times"][..., 1] > start + _TIME_TOLERANCE_SECONDS
        parts = parts[starts_before_end & ends_after_start]
        if not len(parts):
            raise UserError(f"The index has no vectors for {path} from start={start:g} to end={end:g}.")
        return create_stored_vector_query(self.encoder, decode_vectors(parts))

    def search_moments(self, query: SearchQuery, k: int = 5, one_per_file: bool = False) -> list[Hit]:
        """Finds the moments that best match an embedded query. This is the second half of `search`.

        Args:
            query: The result of `create_query` or `create_query_from_index`.
            k: The maximum number of hits.
            one_per_file: Whether to keep only the best hit of each file.

        Returns:
            The hits, best first.

        Raises:
            UserError: If `k` < 1 or the index is corrupt.
        """
        k = validate_count("k", k)
        with open_database(self.directory) as database:
            return find_best_moments(database, query, self.encoder.normalize_embeddings, k, one_per_file)

    def snapshot_encoder(self) -> None:
        """Copies a local hub model's files to temporary files, so that a long-lived process survives an overwrite."""
        from tcgl_jax.encoders.pretrained.hub import snapshot_local_models

        snapshot_local_models(self.encoder)


def is_index(path: Path) -> bool:
    """Returns whether `path` is a directory with an index database."""
    return os.path.isfile(path / DATABASE_FILE_NAME)


def _copy_if_read_only_format_1(directory: Path) -> tempfile.TemporaryDirectory[str] | None:
    """Returns a temporary copy of an index that must be migrated as it opens but is read-only, or else None."""
    if any(directory.glob("segments-*")) or os.access(directory, os.W_OK):  # Format 1 has no record files.
        return None
    temporary_directory = tempfile.TemporaryDirectory()
    for path in directory.glob("[!.]*"):
        shutil.copyfile(path, Path(temporary_directory.name, path.name))
    return temporary_directory


def open_index(path: str | Path) -> Index:
    """Opens an index that `build_index` created.

    Args:
        path: The index directory.

    Returns:
        The index. Its encoder is not loaded until a query needs it.

    Raises:
        UserError: If `path` is not an index, the index is empty or corrupt, or the indexed directory is missing.

    Example:
        >>> index = tcgl_jax.open_index("videos.index")
        >>> hits = index.search(text="a dog jumps")
    """
    directory = parse_local_path(path)
    if not is_index(directory):
        raise UserError(f"{directory} is not an index. Create one with: tcgl index DIRECTORY --out INDEX")
    temporary_directory = _copy_if_read_only_format_1(directory)
    opened_directory = Path(temporary_directory.name) if temporary_directory else directory.absolute()
    with open_database(opened_directory) as database:
        metadata = database.metadata
        if not metadata or not database.count_segments():
            raise UserError(f"{directory} holds no videos yet. Run `tcgl index` again.")
    if not Path(metadata["root"]).is_dir():
        raise UserError(f"The videos at {metadata['root']} are gone. If they moved, run `tcgl index` on them again.")
    return Index(opened_directory, metadata, temporary_directory)
