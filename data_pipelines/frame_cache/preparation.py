"""Builds the frame cache for a video collection, and the dataset on which a backbone trains."""

from collections.abc import Mapping

from tcgl_jax.data_pipelines.datasets.catalog import EMPTY_TIME_RANGE_REASON, WHOLE_FILE, Catalog, CatalogEntry
from tcgl_jax.data_pipelines.datasets.collection import VideoCollection
from tcgl_jax.data_pipelines.datasets.dataset import Dataset, Video, build_dataset, get_video_identifiers
from tcgl_jax.data_pipelines.frame_cache.reader import FrameCacheReader, PreparedVideo
from tcgl_jax.data_pipelines.frame_cache.shards import build_frame_cache
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.data_pipelines.video.time_index import find_frame_range


def resolve_entry(entry: CatalogEntry, prepared_video: PreparedVideo) -> Video | str:
    """Maps a catalog entry to its range of prepared frames.

    Args:
        entry: A video file, with its label and optional time range.
        prepared_video: The manifest row of that file.

    Returns:
        The video, or the reason why it has no frames.
    """
    if prepared_video.error:
        return prepared_video.error
    frame_rate, frame_count = prepared_video.frame_rate, prepared_video.frame_count
    start, end, _ = (entry.time_range or WHOLE_FILE).resolve_for_duration(frame_count / frame_rate)
    frame_range = find_frame_range(start, end, prepared_video.time_anchors, frame_rate, frame_count)
    if not frame_range:
        return EMPTY_TIME_RANGE_REASON
    return Video(
        path=entry.path,
        first_frame=frame_range.start,
        frame_count=len(frame_range),
        height=prepared_video.height,
        width=prepared_video.width,
        label=entry.label,
        identifiers=get_video_identifiers(prepared_video.digest, entry),
        frame_rate=frame_rate,
        group=entry.group,
    )


def prepare_job_shards(
    collection: VideoCollection, frame_format: FrameFormat, job_index: int, job_count: int
) -> dict[str, PreparedVideo]:
    """Builds the shards that are assigned to one job, for every split of a collection.

    Args:
        collection: The videos.
        frame_format: The frame rate and size to store.
        job_index: This job, from 0 to `job_count - 1`.
        job_count: The number of jobs that divide the work.

    Returns:
        The videos in those shards, by path.
    """
    videos: dict[str, PreparedVideo] = {}
    for split_number in collection.get_split_numbers():
        paths = [entry.path for entry in collection.get_catalog(split_number).entries]
        reader = build_frame_cache(
            collection.root, paths, frame_format, collection.cache_directory, job_index, job_count
        )
        videos |= reader.videos
    return videos


def load_prepared_dataset(
    collection: VideoCollection, catalog: Catalog, frame_format: FrameFormat, excluded: Mapping[str, str] | None = None
) -> tuple[Dataset, FrameCacheReader]:
    """Prepares the videos of a catalog, unless they are already cached.

    Args:
        collection: Provides the video directory and the cache directory.
        catalog: The videos, with their labels and splits.
        frame_format: The frame rate and size to store.
        excluded: The `Dataset.unreadable` of an earlier call. These videos stay excluded even if they are now readable.

    Returns:
        The dataset and a reader for its frames.
    """
    paths = [entry.path for entry in catalog.entries]
    reader = build_frame_cache(collection.root, paths, frame_format, collection.cache_directory)
    dataset = build_dataset(
        collection.root, catalog, lambda entry: resolve_entry(entry, reader.videos[entry.path]), excluded
    )
    return dataset, reader
