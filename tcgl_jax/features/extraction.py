"""Feature extraction from video files: reads the cache, encodes the misses, and writes them to the cache."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tcgl_jax.data_pipelines.datasets.catalog import WHOLE_FILE, TimeRange
from tcgl_jax.data_pipelines.sampling.direct_loading import MAX_LAST_SEGMENT_RATIO
from tcgl_jax.data_pipelines.sampling.specs import ClipSamplingSpec, JpegSamplingSpec
from tcgl_jax.data_pipelines.video.decoder_migration import DecoderFault
from tcgl_jax.data_pipelines.video.file_identity import get_file_state
from tcgl_jax.data_pipelines.video.formats import Segment
from tcgl_jax.data_pipelines.video.in_memory import Frames, VideoSource
from tcgl_jax.errors import UnreadableVideoError
from tcgl_jax.features.cache import FeatureCache, FeatureCacheNamespace
from tcgl_jax.features.cache_keys import format_sampling_key, get_segmentation_key
from tcgl_jax.features.decoder_migration import CacheMiss, migrate_entries
from tcgl_jax.features.digests import VideoDigests
from tcgl_jax.features.extractor import FeatureExtractor, get_extractor_namespace
from tcgl_jax.features.format_1_migration import read_format_1_entries
from tcgl_jax.features.prepared_features import get_untimed_segment, promote_untimed_entries
from tcgl_jax.features.segment_features import SegmentFeatures
from tcgl_jax.features.streaming import EncodedSegment, encode_jobs
from tcgl_jax.utils.files import compute_fingerprint
from tcgl_jax.utils.progress import create_progress_bar

# Files are hashed in chunks of this many, so that a large directory yields its first results early.
REQUEST_CHUNK_SIZE = 512
_HASHING_THREAD_COUNT = 8
_WHOLE_FILE_KEY = get_segmentation_key(WHOLE_FILE)


class ExtractionRequest(NamedTuple):
    """A video, and how to segment it.

    Attributes:
        video: A path, or frames in memory.
        segmentation: A time range, which gives one segment, or none if it contains no frame. Or a segment length in
            seconds, which splits the whole video.
    """

    video: VideoSource
    segmentation: TimeRange | float = WHOLE_FILE


type ExtractionResult = list[SegmentFeatures] | UnreadableVideoError
# Pairs of a request's index and its result, in any order.
type ExtractionResults = Iterator[tuple[int, ExtractionResult]]

type _Namespaces = Mapping[FeatureExtractor, FeatureCacheNamespace]
type _ResultsByExtractor = dict[FeatureExtractor, ExtractionResult]


@dataclasses.dataclass(frozen=True)
class _DecodingJob:
    """One video to decode, and the indices of the requests that each of its segmentations serves."""

    video: VideoSource
    digests: VideoDigests | None
    request_indices: dict[TimeRange | float, list[int]] = dataclasses.field(default_factory=dict)

    def get_cache_digest(self) -> str:
        """Returns the digest to cache the features under, or "" if the file has changed since it was hashed."""
        if not self.digests or not isinstance(self.video, Path):
            return ""
        is_unchanged = compute_fingerprint(get_file_state(self.video)) == self.digests.file_state
        return self.digests.full_digest if is_unchanged else ""


def _is_single_segment_video(segmentation: TimeRange | float, last_segment: Segment) -> bool:
    """Returns whether `segmentation` is a segment length that leaves the video in one piece.

    Such a video is cached under the key of `WHOLE_FILE`, so that `index` and the other commands share the entry.
    """
    return not isinstance(segmentation, TimeRange) and last_segment.end <= MAX_LAST_SEGMENT_RATIO * segmentation


def _read_entry(
    namespace: FeatureCacheNamespace, digest: str, segmentation: TimeRange | float
) -> list[SegmentFeatures] | None:
    entry = namespace.get(digest, get_segmentation_key(segmentation))
    if entry or isinstance(segmentation, TimeRange):
        return entry
    entry = namespace.get(digest, _WHOLE_FILE_KEY)
    return entry if entry and _is_single_segment_video(segmentation, entry[0].segment) else None


def _migrate_previous_decoder_entries(
    namespace: FeatureCacheNamespace, requests: Mapping[int, ExtractionRequest], digests: Mapping[int, str]
) -> dict[int, list[SegmentFeatures]]:
    """Returns the entries for those `requests` that the previous decoder version's cache can serve."""
    misses = {}
    for index, (video, segmentation) in requests.items():
        if isinstance(video, Path):
            fallback_keys = () if isinstance(segmentation, TimeRange) else (_WHOLE_FILE_KEY,)
            misses[index] = CacheMiss(video, digests[index], (get_segmentation_key(segmentation), *fallback_keys))

    entries = {}
    faults = DecoderFault.ALWAYS | DecoderFault.WITHOUT_FIRST_FRAME
    for index, entry in migrate_entries(namespace, misses, faults).items():
        segmentation = requests[index].segmentation
        is_exact_match = isinstance(segmentation, TimeRange) or len(entry) > 1
        if is_exact_match or _is_single_segment_video(segmentation, entry[0].segment):
            entries[index] = entry
    return entries


def _reuse_evaluation_entries(
    namespace: FeatureCacheNamespace,
    sampling_spec: ClipSamplingSpec,
    requests: Mapping[int, ExtractionRequest],
    digests: Mapping[int, str],
) -> dict[int, list[SegmentFeatures]]:
    """Returns the entries for those `requests` that cover a whole video which a run's evaluation has encoded."""
    if not isinstance(sampling_spec, JpegSamplingSpec):
        return {}
    candidates = {}
    for index, (video, segmentation) in requests.items():
        segment = get_untimed_segment(namespace, digests[index])
        if segment and (segmentation == WHOLE_FILE or _is_single_segment_video(segmentation, segment)):
            candidates[index] = video
    promote_untimed_entries(namespace, sampling_spec, {digests[index]: video for index, video in candidates.items()})
    entries = {index: _read_entry(namespace, digests[index], requests[index].segmentation) for index in candidates}
    return {index: entry for index, entry in entries.items() if entry}


def _read_cached_entries(
    extractor: FeatureExtractor,
    namespace: FeatureCacheNamespace,
    sampling_spec: ClipSamplingSpec,
    requests: Sequence[ExtractionRequest],
    digests: Mapping[int, str],
) -> dict[int, list[SegmentFeatures]]:
    """Returns the entries, by request index, that the cache has in any format for the requests in `digests`."""
    entries = {}
    for index, digest in digests.items():
        if entry := _read_entry(namespace, digest, requests[index].segmentation):
            entries[index] = entry

    def get_misses() -> dict[int, ExtractionRequest]:
        return {index: requests[index] for index in digests if index not in entries}

    entries |= _migrate_previous_decoder_entries(namespace, get_misses(), digests)
    for index, segment_outputs in read_format_1_entries(
        extractor, sampling_spec, namespace.cache_directory, get_misses()
    ):
        entry_key = get_segmentation_key(requests[index].segmentation)
        entries[index] = namespace.put(digests[index], entry_key, [segment_outputs])
    return entries | _reuse_evaluation_entries(namespace, sampling_spec, get_misses(), digests)


def _create_decoding_jobs(
    requests: Sequence[ExtractionRequest], digests: Mapping[int, VideoDigests | None]
) -> list[_DecodingJob]:
    """Groups the requests in `digests`, so that a video is decoded once for all its time ranges and all its copies."""
    jobs: dict[object, _DecodingJob] = {}
    for index, video_digests in digests.items():
        video, segmentation = requests[index]
        video_key = video_digests.full_digest if video_digests else index
        segment_seconds = None if isinstance(segmentation, TimeRange) else segmentation
        job = jobs.setdefault((video_key, segment_seconds), _DecodingJob(video, video_digests))
        job.request_indices.setdefault(segmentation, []).append(index)
    return list(jobs.values())


def _write_entries(
    namespaces: _Namespaces, digest: str, segmentation: TimeRange | float, encoded_segments: list[EncodedSegment]
) -> _ResultsByExtractor:
    """Caches the outputs of each extractor for one segmentation of a video, and returns them as the cache will."""
    if not encoded_segments:
        return {extractor: [] for extractor in namespaces}
    is_single_segment = _is_single_segment_video(segmentation, encoded_segments[-1].segment)
    entry_key = _WHOLE_FILE_KEY if is_single_segment else get_segmentation_key(segmentation)
    results: _ResultsByExtractor = {}
    for extractor_index, (extractor, namespace) in enumerate(namespaces.items()):
        segment_outputs = [(segment, outputs[extractor_index]) for segment, outputs in encoded_segments]
        entry = namespace.put(digest, entry_key, segment_outputs)
        results[extractor] = [dataclasses.replace(features, is_newly_encoded=True) for features in entry]
    return results


def _encode_misses(
    namespaces: _Namespaces,
    sampling_spec: ClipSamplingSpec,
    requests: Sequence[ExtractionRequest],
    digests: Mapping[int, VideoDigests | None],
    on_segment: Callable[[Segment], object],
) -> Iterator[tuple[int, _ResultsByExtractor]]:
    """Encodes the requests in `digests` with every extractor in `namespaces`, and caches the results."""
    jobs = _create_decoding_jobs(requests, digests)
    job_arguments = [(job.video, sampling_spec, list(job.request_indices)) for job in jobs]
    for job_index, job_result in encode_jobs(list(namespaces), job_arguments, on_segment):
        job = jobs[job_index]
        digest = job.get_cache_digest()
        for segmentation_index, (segmentation, indices) in enumerate(job.request_indices.items()):
            if isinstance(job_result, UnreadableVideoError):
                for index in indices:
                    error = UnreadableVideoError(requests[index].video, job_result.reason)
                    yield index, dict.fromkeys(namespaces, error)
                continue
            encoded_segments = job_result
            if isinstance(segmentation, TimeRange):  # A segment has the index of its time range in the job.
                encoded_segments = [item for item in job_result if item.segment.segment_index == segmentation_index]
            results = _write_entries(namespaces, digest, segmentation, encoded_segments)
            for index in indices:
                yield index, results


def _extract_chunk(
    namespaces: _Namespaces,
    sampling_spec: ClipSamplingSpec,
    requests: Sequence[ExtractionRequest],
    digests: Mapping[int, VideoDigests | None],
    on_segment: Callable[[Segment], object],
) -> Iterator[tuple[int, _ResultsByExtractor]]:
    """Yields the results of the requests in `digests`: first the cache hits, and then the misses."""
    full_digests = {index: video_digests.full_digest for index, video_digests in digests.items() if video_digests}
    cache_hits: dict[int, _ResultsByExtractor] = {index: {} for index in digests}
    for extractor, namespace in namespaces.items():
        for index, entry in _read_cached_entries(extractor, namespace, sampling_spec, requests, full_digests).items():
            cache_hits[index][extractor] = entry

    # The requests that miss for the same extractors are encoded together.
    miss_groups: dict[tuple[FeatureExtractor, ...], dict[int, VideoDigests | None]] = collections.defaultdict(dict)
    for index, video_digests in digests.items():
        missing_extractors = tuple(extractor for extractor in namespaces if extractor not in cache_hits[index])
        if missing_extractors:
            miss_groups[missing_extractors][index] = video_digests
        else:
            yield index, cache_hits.pop(index)

    for extractors, group_digests in miss_groups.items():
        group_namespaces = {extractor: namespaces[extractor] for extractor in extractors}
        for index, results in _encode_misses(group_namespaces, sampling_spec, requests, group_digests, on_segment):
            yield index, cache_hits.pop(index) | results


def extract_features(
    extractors: Sequence[FeatureExtractor],
    sampling_spec: ClipSamplingSpec,
    requests: Sequence[ExtractionRequest],
    feature_cache: FeatureCache,
) -> Iterator[tuple[int, list[ExtractionResult]]]:
    """Extracts features from videos, encoding only what the cache lacks.

    Args:
        extractors: The networks. Each video is decoded once for all of them.
        sampling_spec: The clips to take from each segment.
        requests: The videos and their segmentations.
        feature_cache: The cache to read and write.

    Yields:
        A request's index and one result for each extractor, in order of completion. The result for an unreadable
        video is its error, which is not raised.
    """
    sampling_key = format_sampling_key(sampling_spec)
    namespaces = {
        extractor: get_extractor_namespace(feature_cache, extractor, sampling_key) for extractor in extractors
    }

    def get_digests(index: int) -> VideoDigests | None:
        video = requests[index].video
        return None if isinstance(video, Frames) else feature_cache.get_digests(video)

    def report_segment(segment: Segment) -> None:
        progress_bar.set_postfix_str(f"at {segment.end:.0f} s" if segment.segment_index else "", refresh=False)
        progress_bar.update(0)

    with (
        ThreadPoolExecutor(_HASHING_THREAD_COUNT) as executor,
        create_progress_bar("Embedding", "video", total=len(requests)) as progress_bar,
    ):
        for chunk_start in range(0, len(requests), REQUEST_CHUNK_SIZE):
            indices = range(chunk_start, min(chunk_start + REQUEST_CHUNK_SIZE, len(requests)))
            digests = dict(zip(indices, executor.map(get_digests, indices), strict=True))
            for index, results in _extract_chunk(namespaces, sampling_spec, requests, digests, report_segment):
                progress_bar.update()
                yield index, [results[extractor] for extractor in extractors]
