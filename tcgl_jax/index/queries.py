"""Embeds a text, an image or a video as a query for an index."""

from pathlib import Path

import numpy as np

from tcgl_jax.data_pipelines.datasets.catalog import EMPTY_TIME_RANGE_REASON, TimeRange
from tcgl_jax.data_pipelines.video.frame_directories import list_frame_files
from tcgl_jax.data_pipelines.video.in_memory import VideoLike, is_still_image, to_video_source
from tcgl_jax.encoders.base import ClipSelection, Encoder
from tcgl_jax.encoders.calibration import QueryKind
from tcgl_jax.encoders.routing import get_calibration, route_query
from tcgl_jax.encoders.text import require_text_encoder
from tcgl_jax.errors import UnreadableVideoError, UserError
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.features.extraction import ExtractionRequest
from tcgl_jax.index.search import SearchQuery
from tcgl_jax.index.validation import validate_nonzero_query


def create_text_query(encoder: Encoder, text: str) -> SearchQuery:
    """Embeds `text` as a query for an index that was built with `encoder`, which must support text."""
    route = route_query(encoder, "text")
    (embedding,) = require_text_encoder(route.encoder).embed_texts([text])
    return SearchQuery(route.to_query_vector(embedding), get_calibration(route.encoder, "text"))


def create_video_query(encoder: Encoder, video: VideoLike, time_range: TimeRange, write_cache: bool) -> SearchQuery:
    """Embeds a video or an image as a query.

    Args:
        encoder: The index's encoder.
        video: A video file, an image file, a directory of frames or frames in memory.
        time_range: The part of the video to embed.
        write_cache: Whether to add the video's features to the feature cache.

    Returns:
        The query.

    Raises:
        UnreadableVideoError: If the video cannot be decoded, or has no frames in `time_range`.
        UserError: If `video` is a directory without frames, or is static while the encoder uses only motion.
    """
    source = to_video_source(video)
    if isinstance(source, Path) and source.is_dir() and not list_frame_files(source):
        raise UserError(f"video must be one video, image or directory of frames, got {str(video)!r}.")
    query_kind: QueryKind = "image" if is_still_image(source) else "video"
    route = route_query(encoder, query_kind)
    requests = [ExtractionRequest(source, time_range)]
    ((_, result),) = route.encoder.extract(requests, ClipSelection(), FeatureCache(is_enabled=write_cache))
    if isinstance(result, UnreadableVideoError):
        raise result
    if not result:
        raise UnreadableVideoError(source, EMPTY_TIME_RANGE_REASON)
    validate_nonzero_query(result[0].features)
    return SearchQuery(route.to_query_vector(result[0].embedding), get_calibration(route.encoder, query_kind))


def create_stored_vector_query(encoder: Encoder, vectors: np.ndarray) -> SearchQuery:
    """Returns a video query for the mean of `vectors [N, D]` from an index that was built with `encoder`."""
    route = route_query(encoder, "video")
    embedding = encoder.normalize_embeddings(vectors.mean(0))
    return SearchQuery(route.to_query_vector(embedding[route.columns]), get_calibration(route.encoder, "video"))
