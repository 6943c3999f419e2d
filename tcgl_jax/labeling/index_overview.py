"""The segments of an index in memory, with the embeddings and clusters that browsing and labeling need."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from tcgl_jax.classification.transductive import TransductiveClassifier
from tcgl_jax.encoders.routing import get_calibration, route_query
from tcgl_jax.index.video_index import Index
from tcgl_jax.labeling.facility_location import select_representatives
from tcgl_jax.labeling.index_snapshot import IndexedVideo, IndexSnapshot
from tcgl_jax.utils.arrays import l2_normalize

_MAX_SAMPLE_SIZE = 2000
_MAX_CLUSTER_COUNT = 30
_RECORDS_PER_BLOCK = 8192


class SegmentSample(NamedTuple):
    """An evenly spaced sample of S segments.

    Attributes:
        indices: `[S]`, the segments' indices.
        similarities: `[S, S]`, their pairwise cosine similarities.
    """

    indices: np.ndarray
    similarities: np.ndarray


def _pool_tiles(
    records: np.ndarray, record_indices: np.ndarray, is_first_tile: np.ndarray, columns: slice
) -> np.ndarray:
    """Combines the tiles of each segment into one embedding.

    Args:
        records: All records of the index.
        record_indices: `[R]`, the records to use. The tiles of a segment are consecutive.
        is_first_tile: `[R]`, true for the first record of each of N segments.
        columns: The D columns of the records to use.

    Returns:
        Unit vectors `[N, D]`.
    """
    segment_indices = np.cumsum(is_first_tile) - 1
    embeddings = np.zeros((is_first_tile.sum(), columns.stop - columns.start), np.float32)
    for start in range(0, len(record_indices), _RECORDS_PER_BLOCK):
        block = slice(start, start + _RECORDS_PER_BLOCK)
        tiles = l2_normalize(records["values"][record_indices[block], columns].astype(np.float32))
        block_segments, first_tiles = np.unique(segment_indices[block], return_index=True)
        embeddings[block_segments] = l2_normalize(embeddings[block_segments] + np.add.reduceat(tiles, first_tiles))
    return embeddings


@dataclasses.dataclass(frozen=True, eq=False)
class IndexOverview:
    """The N segments of an index, in order of video and time. The tiles of a wide video count as one segment.

    Attributes:
        root: The indexed directory.
        videos: The distinct videos.
        video_indices: `[N]`, each segment's index in `videos`.
        times: `[N, 2]`, each segment's start and end in seconds.
        classifier: Holds the segments' embeddings, and predicts their classes from a few labels.
    """

    root: Path
    videos: list[IndexedVideo]
    video_indices: np.ndarray
    times: np.ndarray
    classifier: TransductiveClassifier

    @classmethod
    def from_snapshot(cls, index: Index, snapshot: IndexSnapshot) -> Self:
        """Loads the embeddings of `snapshot`, using the part of `index.encoder` that answers video queries."""
        record_counts = snapshot.record_counts
        video_indices = np.arange(len(record_counts)).repeat(record_counts)
        record_offsets = snapshot.first_records - (np.cumsum(record_counts) - record_counts)
        record_indices = record_offsets[video_indices] + np.arange(len(video_indices))
        times = np.asarray(snapshot.records["times"][record_indices])
        is_first_tile = np.ones(len(video_indices), bool)
        is_first_tile[1:] = (np.diff(video_indices) > 0) | (np.diff(times[:, 0]) > 0)

        route = route_query(index.encoder, "video")
        embeddings = _pool_tiles(snapshot.records, record_indices, is_first_tile, route.columns)
        classifier = TransductiveClassifier.from_embeddings(embeddings, get_calibration(route.encoder, "example"))

        video_indices = video_indices[is_first_tile]
        times = times[is_first_tile]
        boundaries = np.searchsorted(video_indices, np.arange(len(snapshot.videos) + 1)).tolist()
        videos = [
            video._replace(duration_seconds=float(times[stop - 1, 1]), segment_indices=range(start, stop))
            for video, (start, stop) in zip(snapshot.videos, itertools.pairwise(boundaries), strict=True)
        ]
        return cls(snapshot.root, videos, video_indices, times, classifier)

    @functools.cached_property
    def videos_by_digest(self) -> dict[str, IndexedVideo]:
        """Each of `videos`, by the digest of its content."""
        return {video.digest: video for video in self.videos}

    def find_paths(self, video: IndexedVideo) -> Iterator[str]:
        """Yields the relative paths of `video` and its copies at which a file with its content exists now."""
        return (path for path in (video.path, *video.copy_paths) if video.version.matches(self.root / path))

    def find_segments(self, digest: str, start: float, end: float) -> list[int]:
        """Finds the segments that a time range of a video covers.

        Args:
            digest: The video's digest.
            start: The start of the range in seconds.
            end: The end of the range in seconds.

        Returns:
            The indices of the segments of which the range covers at least half, or else of the segment of which it
            covers the largest fraction. The list is empty if the range overlaps none, or the video is unknown.
        """
        video = self.videos_by_digest.get(digest)
        if video is None:
            return []
        if start <= 0 and end >= video.duration_seconds:
            return list(video.segment_indices)
        first_index = video.segment_indices.start
        starts, ends = self.times[first_index : video.segment_indices.stop].T
        fractions = (np.minimum(ends, end) - np.maximum(starts, start)) / (ends - starts)
        min_fraction = np.clip(fractions.max(), 1e-6, 0.5)
        return list((first_index + np.flatnonzero(fractions >= min_fraction)).tolist())

    @functools.cached_property
    def sample(self) -> SegmentSample:
        """A sample that is small enough for algorithms that compare every pair of segments."""
        indices = np.arange(0, len(self.video_indices), len(self.video_indices) // _MAX_SAMPLE_SIZE + 1)
        embeddings = self.classifier.smoothed_embeddings
        return SegmentSample(indices, embeddings[indices] @ embeddings[indices].T)

    @functools.cached_property
    def clusters(self) -> list[np.ndarray]:
        """The segment indices of each cluster, largest cluster first, by descending similarity with its center."""
        sample_size = len(self.sample.indices)
        if sample_size == 0:
            return []
        cluster_count = int(np.clip(sample_size**0.5 / 1.4, 1, _MAX_CLUSTER_COUNT))  # about sqrt(n / 2)
        representatives = select_representatives(
            self.sample.similarities,
            coverage=np.zeros(sample_size, np.float32),
            weights=np.ones(sample_size, np.float32),
            max_count=cluster_count,
        )
        center_indices = self.sample.indices[representatives or [0]]
        embeddings = self.classifier.smoothed_embeddings
        similarities = embeddings @ embeddings[center_indices].T
        order = np.argsort(-similarities.max(1), kind="stable")
        assignments = similarities.argmax(1)[order]
        return sorted((order[assignments == cluster] for cluster in np.unique(assignments)), key=len, reverse=True)
