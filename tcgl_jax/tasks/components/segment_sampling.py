"""Samples a bounded number of a collection's segments while their features stream from the encoder."""

import heapq
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tcgl_jax.data_pipelines.datasets.catalog import CatalogEntry, TimeRange
from tcgl_jax.data_pipelines.datasets.collection import VideoCollection
from tcgl_jax.encoders.base import ClipSelection, Encoder
from tcgl_jax.features.extraction import ExtractionRequest
from tcgl_jax.features.segment_features import SegmentFeatures
from tcgl_jax.index.building import DEFAULT_SEGMENT_SECONDS, PARTS_PER_SEGMENT
from tcgl_jax.tasks.data_sources import FeatureSource
from tcgl_jax.utils.files import compute_fingerprint

# Blocks of this many consecutive segments are sampled together, which preserves the temporal edges among them.
_BLOCK_SEGMENT_COUNT = 8


class SegmentSample(NamedTuple):
    """N sampled segments, ordered by video, tile and time.

    Attributes:
        timelines: [N, P, D], the features of P equal parts of each segment.
        video_ids: [N], the index of each segment's video, in ascending order.
        is_consecutive: bool [N - 1], whether segment i + 1 directly follows segment i in the same video and tile.
    """

    timelines: np.ndarray
    video_ids: np.ndarray
    is_consecutive: np.ndarray


class _SegmentId(NamedTuple):
    """Identifies a segment by the contents of its video, so that all copies of a file share it."""

    video_key: str
    tile_index: int
    segment_index: int


def _format_video_key(full_digest: str, segmentation: TimeRange | float) -> str:
    """Returns the string that seeds a video's priorities. Changing its format would change a resumed run's sample."""
    if isinstance(segmentation, TimeRange):
        start, end, may_be_trimmed = segmentation
        return f"{full_digest} Span(start={start!r}, end={end!r}, maybe_cut={may_be_trimmed!r})"
    return f"{full_digest} {segmentation}"


class SegmentSource(FeatureSource):
    """A feature source that keeps a sample of segments, and otherwise only the mean embedding of each video.

    It segments videos as an index does, so the two share cached features. The sample consists of the segments with
    the highest content hashes, so it does not depend on the order of the videos or on duplicate files.

    Args:
        collection: The videos and their splits.
        encoder: The encoder that computes the features.
        workdir: The run directory.
        max_segments: The maximum size of the sample.
    """

    def __init__(self, collection: VideoCollection, encoder: Encoder, workdir: Path, max_segments: int) -> None:
        super().__init__(collection, encoder, ClipSelection(), workdir)
        self._max_segments = max_segments
        self._candidate_requests: set[ExtractionRequest] = set()
        self._priority_heap: list[tuple[int, _SegmentId]] = []
        self._timelines: dict[_SegmentId, np.ndarray] = {}

    def set_candidates(self, entries: Iterable[CatalogEntry]) -> None:
        """Selects the `entries` to sample from. Call it before `open_experiment`."""
        self._candidate_requests = set(map(self._create_request, entries))

    def _create_request(self, entry: CatalogEntry) -> ExtractionRequest:
        return ExtractionRequest(Path(self.collection.root, entry.path), entry.time_range or DEFAULT_SEGMENT_SECONDS)

    def _add_to_sample(self, video_key: str, segments: list[SegmentFeatures]) -> None:
        """Adds each nonzero tile of a video's `segments`, and evicts the lowest priorities beyond the size limit."""
        for segment_index, segment in enumerate(segments):
            priority = int(compute_fingerprint([video_key, segment_index // _BLOCK_SEGMENT_COUNT]), 16)
            for tile_index, tile in enumerate(segment.split_tiles()):
                segment_id = _SegmentId(video_key, tile_index, segment_index)
                if segment_id in self._timelines or not tile.features.any():
                    continue
                self._timelines[segment_id] = tile.get_timeline(PARTS_PER_SEGMENT)
                heapq.heappush(self._priority_heap, (priority, segment_id))
                if len(self._priority_heap) > self._max_segments:
                    _, evicted_id = heapq.heappop(self._priority_heap)
                    del self._timelines[evicted_id]

    def _reduce_segments(
        self, request: ExtractionRequest, segments: list[SegmentFeatures], full_digest: str
    ) -> SegmentFeatures:
        """Samples from a video's `segments`, and returns their mean as a single segment that spans them all."""
        if request in self._candidate_requests:
            self._add_to_sample(_format_video_key(full_digest, request.segmentation), segments)
        mean_features = np.mean([features.embedding for features in segments], 0)[None, None]
        whole_video = segments[0].segment._replace(
            end=segments[-1].segment.end,
            frame_count=sum(features.segment.frame_count for features in segments),
            tile_count=1,
        )
        return SegmentFeatures(whole_video, mean_features, lambda: {"features": mean_features})

    def pop_sample(self) -> SegmentSample:
        """Returns the sample that `open_experiment` collected, and releases this source's copy of it."""
        segment_ids = sorted(self._timelines)
        is_consecutive = [
            next_id == previous_id._replace(segment_index=previous_id.segment_index + 1)
            for previous_id, next_id in itertools.pairwise(segment_ids)
        ]
        _, video_ids = np.unique([segment_id.video_key for segment_id in segment_ids], return_inverse=True)
        timelines = np.array([self._timelines.pop(segment_id) for segment_id in segment_ids])
        return SegmentSample(timelines, video_ids, np.array(is_consecutive))
