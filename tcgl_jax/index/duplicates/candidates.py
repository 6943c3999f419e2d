"""Proposes pairs of videos that may share footage, from the similarity of their indexed vectors."""

import collections
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tcgl_jax.index.vector_records import decode_vectors
from tcgl_jax.neighbors.search import compute_principal_directions, find_cross_group_neighbors
from tcgl_jax.utils.arrays import l2_normalize

NEIGHBOR_COUNT = 32
_MIN_SIMILARITY = 0.6
_PROJECTED_DIMENSIONS = 256


class VideoRecords(NamedTuple):
    """An indexed video and its records.

    Attributes:
        path: The video's absolute path.
        digest: The SHA-256 of its content. It may be empty in an index that was created in format 1.
        segments: The records `[N]` of its segments.
        parts: The records `[N, P]` of their parts.
    """

    path: Path
    digest: str
    segments: np.ndarray
    parts: np.ndarray


class Candidate(NamedTuple):
    """Another video that resembles a query video.

    Attributes:
        video_index: The other video's index.
        similarity: The highest cosine similarity of one of its parts with a segment of the query video.
        segment_indices: The segments of the query video that resemble it, most similar first.
    """

    video_index: int
    similarity: float
    segment_indices: list[int]


def _group_by_video(neighbor_videos: np.ndarray, similarities: np.ndarray) -> list[Candidate]:
    """Returns one video's candidates, best first, from the K neighbors `[N, K]` of each of its N segments."""
    neighbors_per_segment = similarities.shape[1]
    video_indices = neighbor_videos.ravel().tolist()
    similarities = similarities.ravel()
    similar_count = np.count_nonzero(similarities >= _MIN_SIMILARITY)
    # For each other video, the best similarity of each segment. Both dicts are filled in descending order.
    matches = collections.defaultdict[int, dict[int, float]](dict)
    for index in np.argsort(-similarities, kind="stable")[:similar_count].tolist():
        matches[video_indices[index]].setdefault(index // neighbors_per_segment, float(similarities[index]))
    return [
        Candidate(video_index, max(similarity_by_segment.values()), list(similarity_by_segment))
        for video_index, similarity_by_segment in matches.items()
    ]


def find_candidates(videos: Sequence[VideoRecords]) -> list[list[Candidate]]:
    """Returns, for each of `videos`, the other videos that resemble it, most similar first."""
    segment_counts = [len(video.segments) for video in videos]
    video_indices = np.arange(len(videos)).repeat(segment_counts)
    projection = compute_principal_directions(
        decode_vectors(np.concatenate([video.segments for video in videos])), _PROJECTED_DIMENSIONS
    )
    segments = np.concatenate([decode_vectors(video.segments) @ projection for video in videos])
    # Segments are compared with parts, because a short copy may fill one part of a segment but little of the whole.
    parts = np.concatenate([l2_normalize(decode_vectors(video.parts.ravel())) @ projection for video in videos])
    parts_per_segment = len(parts) // len(segments)
    neighbor_parts, similarities = find_cross_group_neighbors(
        l2_normalize(segments), video_indices, parts_per_segment * NEIGHBOR_COUNT, l2_normalize(parts)
    )
    return [
        _group_by_video(video_indices[neighbor_parts[start:stop] // parts_per_segment], similarities[start:stop])
        for start, stop in itertools.pairwise(np.cumsum([0, *segment_counts]))
    ]
