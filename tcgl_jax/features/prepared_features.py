"""Cached embeddings of prepared videos, shared between a run's evaluation and `extraction.extract_features`.

Evaluation reads a backbone's clips from the frame cache. `extract_features` decodes the file and passes its frames
through JPEG. For a whole video, both encode the same clips, so each reuses what the other has cached:

- Evaluation takes the mean of the whole-file entry, if that has the prepared video's frame count.
- Evaluation writes its per-clip features as an *untimed* entry, because the frame cache does not store exact start and
  end times. `extract_features` decodes the file to measure those, and promotes the entry without running the network.

Evaluation also has a namespace of its own for the mean over clips. It covers what cannot be shared: time ranges,
which it selects by frame index and `extract_features` by timestamp, and the unpooled "map" feature.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from tcgl_jax.data_pipelines.datasets.catalog import WHOLE_FILE
from tcgl_jax.data_pipelines.datasets.dataset import Video
from tcgl_jax.data_pipelines.sampling.direct_loading import read_segment_clips
from tcgl_jax.data_pipelines.sampling.specs import ClipSamplingSpec, MultiClipSampler
from tcgl_jax.data_pipelines.video.decoder_migration import DecoderFault
from tcgl_jax.data_pipelines.video.formats import Segment
from tcgl_jax.data_pipelines.video.in_memory import VideoSource
from tcgl_jax.data_pipelines.video.worker_pool import imap_ordered
from tcgl_jax.errors import UnreadableVideoError
from tcgl_jax.features.cache import FeatureCache, FeatureCacheNamespace
from tcgl_jax.features.cache_keys import format_sampling_key, get_segmentation_key
from tcgl_jax.features.decoder_migration import CacheMiss, migrate_entries
from tcgl_jax.features.extractor import FeatureExtractor, get_extractor_namespace
from tcgl_jax.runtime import hosts
from tcgl_jax.runtime.batching import PaddedBatchFn, map_over_examples

_UNTIMED_ENTRY_KEY = "untimed"
_WHOLE_FILE_KEY = get_segmentation_key(WHOLE_FILE)
# Bounds the memory of per-clip features, which are held until their chunk is written to the cache.
_MAX_VIDEOS_PER_CHUNK = 4096


class VideoBatchFeatures(NamedTuple):
    """A backbone's features for a batch of videos.

    Attributes:
        embeddings: The mean over each video's clips, [videos, D].
        clip_features: [videos, clips, D], or None for a feature that `extract_features` does not compute.
    """

    embeddings: Any
    clip_features: Any


class PreparedVideoEncoder(FeatureExtractor, Protocol):
    """An encoder that can also read prepared frames. `encoders.backbone.BackboneEncoder` implements it."""

    def get_video_sampling_spec(self, max_clips: int) -> ClipSamplingSpec:
        """Returns the spec with which `extract_features` samples the same clips as evaluation."""

    def create_sharded_features_fn(self, feature: str) -> Callable[[Any], VideoBatchFeatures]:
        """Returns a function of sharded uint8 clips [videos, clips, T, H, W, 3]."""


def get_untimed_segment(namespace: FeatureCacheNamespace, digest: str) -> Segment | None:
    """Returns the segment, with approximate times, of a video's untimed entry, or None if it has none."""
    entry = namespace.get(digest, _UNTIMED_ENTRY_KEY)
    return entry[0].segment if entry else None


def promote_untimed_entries(
    namespace: FeatureCacheNamespace, sampling_spec: ClipSamplingSpec, videos_by_digest: Mapping[str, VideoSource]
) -> None:
    """Writes a whole-file entry for each video whose untimed entry covers all its frames.

    Args:
        namespace: The namespace of a backbone and `sampling_spec`.
        sampling_spec: The spec whose frame format determines a video's frame count and times.
        videos_by_digest: The videos that have an untimed entry. Unreadable ones are skipped.
    """
    if not videos_by_digest:
        return
    # Only the segment is needed, so this samples a single frame and skips the JPEG round trip.
    timing_spec = ClipSamplingSpec(sampling_spec.frame_format, sampling_spec.crop_size, MultiClipSampler(1, 1))
    jobs = [(video, timing_spec, [WHOLE_FILE]) for video in videos_by_digest.values()]
    with contextlib.closing(imap_ordered(read_segment_clips, jobs)) as job_results:
        for job_result, digest in zip(job_results, videos_by_digest, strict=True):
            with contextlib.suppress(UnreadableVideoError):
                for segment, _ in list(job_result):
                    entry = namespace.get(digest, _UNTIMED_ENTRY_KEY)
                    if entry and entry[0].segment.frame_count == segment.frame_count:
                        namespace.put(digest, _WHOLE_FILE_KEY, [(segment, entry[0].load_outputs())])


class _CacheableVideo(NamedTuple):
    """A prepared video, its file, and that file's full digest, which is "" if its features must not be cached."""

    video: Video
    path: Path
    digest: str

    @classmethod
    def from_video(cls, video: Video, root: Path, feature_cache: FeatureCache) -> "_CacheableVideo":
        path = root / video.path
        digests = feature_cache.get_digests(path)
        # If the file has changed since it was prepared, its digest does not describe the prepared frames.
        if digests and digests.short_digest in video.identifiers:
            return cls(video, path, digests.full_digest)
        return cls(video, path, "")

    @property
    def entry_key(self) -> tuple[int, int]:
        return self.video.first_frame, self.video.frame_count


@dataclasses.dataclass(frozen=True)
class _EmbeddingCache:
    """One encoder's cached embeddings of prepared videos.

    Attributes:
        evaluation_namespace: Holds the mean over clips, keyed by frame range.
        extraction_namespace: Holds the per-clip features of `extract_features`. None if they are not shared.
    """

    evaluation_namespace: FeatureCacheNamespace
    extraction_namespace: FeatureCacheNamespace | None

    def _read_whole_file_embedding(self, item: _CacheableVideo) -> np.ndarray | None:
        if not self.extraction_namespace or item.video.first_frame != 0:
            return None
        entry = self.extraction_namespace.get(item.digest, _WHOLE_FILE_KEY)
        return entry[0].embedding if entry and entry[0].segment.frame_count == item.video.frame_count else None

    def read_embeddings(self, items: Sequence[_CacheableVideo]) -> dict[int, np.ndarray]:
        """Returns the cached embeddings [D], by index in `items`."""
        embeddings = {}
        misses = {}
        for index, item in enumerate(items):
            if entry := self.evaluation_namespace.get(item.digest, item.entry_key):
                embeddings[index] = entry[0].embedding
            elif item.digest:
                misses[index] = CacheMiss(item.path, item.digest, (item.entry_key,))
        for index, entry in migrate_entries(self.evaluation_namespace, misses, DecoderFault.ALWAYS).items():
            embeddings[index] = entry[0].embedding
        for index in misses.keys() - embeddings.keys():
            embedding = self._read_whole_file_embedding(items[index])
            if embedding is not None:
                embeddings[index] = embedding
        return embeddings

    def write_embedding(self, item: _CacheableVideo, features: VideoBatchFeatures, row: int) -> np.ndarray:
        """Caches row `row` of `features`, and returns the embedding [D] that `read_embeddings` will."""
        video = item.video
        segment = Segment(0, 0, video.frame_count / video.frame_rate, video.frame_count)
        if self.extraction_namespace and video.first_frame == 0:
            clip_outputs = {"features": features.clip_features[row, :, None]}
            self.extraction_namespace.put(item.digest, _UNTIMED_ENTRY_KEY, [(segment, clip_outputs)])
        mean_outputs = {"features": features.embeddings[row, None, None]}
        (entry,) = self.evaluation_namespace.put(item.digest, item.entry_key, [(segment, mean_outputs)])
        return entry.embedding


def embed_prepared_videos(
    encoders: Sequence[PreparedVideoEncoder],
    videos: Sequence[Video],
    *,
    root: Path,
    feature_cache: FeatureCache,
    load_batches: Callable[[Sequence[Video]], PaddedBatchFn],
    clip_count: int,
    batch_size: int,
    feature: str = "pooled",
) -> list[np.ndarray]:
    """Embeds prepared videos with backbones, encoding only what the cache lacks. Every host must call it.

    Args:
        encoders: The encoder under evaluation, and then any baselines. They share one pass over the frames. Only the
            first shares its features with `extract_features`, since no command uses a baseline.
        videos: The prepared videos.
        root: The directory that their paths are relative to.
        feature_cache: The cache to read and write.
        load_batches: Maps videos to batches whose "clips" are uint8 [videos, clip_count, T, H, W, 3].
        clip_count: The number of evenly spaced clips of each video.
        batch_size: The number of videos in a global batch.
        feature: "pooled" for the embedding, or "map" for the flattened last feature map.

    Returns:
        An array [len(videos), D] for each encoder.
    """
    caches = []
    for encoder_index, encoder in enumerate(encoders):
        evaluation_namespace = get_extractor_namespace(feature_cache, encoder, str(("prepared", clip_count, feature)))
        extraction_namespace = None
        if encoder_index == 0 and feature == "pooled":
            sampling_key = format_sampling_key(encoder.get_video_sampling_spec(clip_count))
            extraction_namespace = get_extractor_namespace(feature_cache, encoder, sampling_key)
        caches.append(_EmbeddingCache(evaluation_namespace, extraction_namespace))

    items = [_CacheableVideo.from_video(video, root, feature_cache) for video in videos]
    embeddings = [cache.read_embeddings(items) for cache in caches]
    missing_indices = [index for index in range(len(videos)) if any(index not in hits for hits in embeddings)]
    has_misses = [len(hits) < len(videos) for hits in embeddings]
    _, host_count = hosts.get_host_index_and_count()
    if host_count > 1:  # The hosts must encode the same videos together, although their caches may differ.
        has_misses = [hosts.is_true_on_any_host(flag) for flag in has_misses]
        missing_indices = list(range(len(videos))) if any(has_misses) else []

    feature_fns = {
        encoder_index: encoder.create_sharded_features_fn(feature)
        for encoder_index, encoder in enumerate(encoders)
        if has_misses[encoder_index]
    }

    def encode_batch(batch: Mapping[str, Any]) -> dict[int, VideoBatchFeatures]:
        return {encoder_index: feature_fn(batch["clips"]) for encoder_index, feature_fn in feature_fns.items()}

    for chunk in itertools.batched(missing_indices, _MAX_VIDEOS_PER_CHUNK):  # noqa: B911
        batches = load_batches([videos[index] for index in chunk])
        for encoder_index, features in map_over_examples(encode_batch, batches, len(chunk), batch_size).items():
            for row, index in enumerate(chunk):
                embeddings[encoder_index][index] = caches[encoder_index].write_embedding(items[index], features, row)
    return [np.stack([rows[index] for index in range(len(videos))]) for rows in embeddings]
