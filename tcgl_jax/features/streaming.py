"""Streaming videos through networks: worker processes decode, and the local devices encode fixed-size batches."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tcgl_jax.data_pipelines.sampling.clip_assembly import SegmentClips
from tcgl_jax.data_pipelines.sampling.direct_loading import read_segment_clips
from tcgl_jax.data_pipelines.video.formats import Segment
from tcgl_jax.data_pipelines.video.worker import JobArguments
from tcgl_jax.data_pipelines.video.worker_pool import JobFinished, imap_unordered
from tcgl_jax.errors import UnreadableVideoError
from tcgl_jax.features.extractor import FeatureExtractor
from tcgl_jax.features.segment_features import EncoderOutputs
from tcgl_jax.runtime import mesh
from tcgl_jax.runtime.batching import map_concurrently

_MAX_WORKERS_PER_DEVICE = 16


class EncodedSegment(NamedTuple):
    """A segment, and the outputs of each extractor for it."""

    segment: Segment
    outputs_by_extractor: list[EncoderOutputs]


class _GroupTag(NamedTuple):
    """Identifies a group of clips: a job's segment and whether each extractor finds it blank, or the end of the job."""

    job_index: int
    event: Segment | JobFinished
    blank_flags: Sequence[bool] = ()


def encode_in_batches[Tag](
    encode: Callable[[np.ndarray], EncoderOutputs], groups: Iterable[tuple[Tag, Any]], batch_size: int
) -> Iterator[tuple[Tag, EncoderOutputs]]:
    """Encodes groups of clips in batches of one size, so that `encode` compiles once.

    A batch may contain clips of several groups. The last batch is padded with copies of its last clip.

    Args:
        encode: Maps a batch [batch_size, ...] to named arrays [batch_size, ...].
        groups: Pairs of an arbitrary tag and clips [N, ...]. N may vary, and may be 0.
        batch_size: The number of clips in every batch.

    Yields:
        Each group's tag and its named outputs [N, ...], in order. The outputs of an empty group are `{}`.
    """
    pending_groups: collections.deque[tuple[Tag, int]] = collections.deque()
    clip_outputs: list[EncoderOutputs] = []

    def generate_batches() -> Iterator[np.ndarray]:
        buffered_clips: list[np.ndarray] = []
        for tag, clips in groups:
            pending_groups.append((tag, len(clips)))
            buffered_clips.extend(clips)
            while len(buffered_clips) >= batch_size:
                yield np.stack(buffered_clips[:batch_size])
                del buffered_clips[:batch_size]
        if buffered_clips:
            padding = [buffered_clips[-1]] * (batch_size - len(buffered_clips))
            yield np.stack(buffered_clips + padding)

    def pop_complete_groups() -> Iterator[tuple[Tag, EncoderOutputs]]:
        while pending_groups:
            tag, clip_count = pending_groups[0]
            if len(clip_outputs) < clip_count:
                return
            pending_groups.popleft()
            rows = clip_outputs[:clip_count]
            del clip_outputs[:clip_count]
            output_names = rows[0] if rows else ()
            yield tag, {name: np.stack([row[name] for row in rows]) for name in output_names}

    for batch_outputs in map_concurrently(encode, generate_batches()):
        for clip_index in range(batch_size):
            clip_outputs.append({name: array[clip_index] for name, array in batch_outputs.items()})
        yield from pop_complete_groups()
    yield from pop_complete_groups()


def _split_outputs(merged_outputs: dict[Any, Any], blank_flags: Sequence[bool]) -> list[EncoderOutputs]:
    """Splits outputs keyed by (extractor index, name) by extractor, and zeroes the features where it is blank."""
    outputs_by_extractor: list[EncoderOutputs] = [{} for _ in blank_flags]
    for (extractor_index, name), array in merged_outputs.items():
        outputs_by_extractor[extractor_index][name] = array
    for outputs, is_blank in zip(outputs_by_extractor, blank_flags, strict=True):
        outputs["features"] = outputs["features"] * (not is_blank)
    return outputs_by_extractor


def encode_jobs(
    extractors: Sequence[FeatureExtractor], jobs: Sequence[JobArguments], on_segment: Callable[[Segment], object]
) -> Iterator[tuple[int, list[EncodedSegment] | UnreadableVideoError]]:
    """Decodes videos in worker processes, and encodes their clips with every extractor.

    Args:
        extractors: The networks, which share one sampling spec.
        jobs: The arguments of `read_segment_clips` for each video.
        on_segment: Called after each segment is encoded, to report progress.

    Yields:
        A job's index and its segments, or the error that made its video unreadable, in order of completion.
    """

    def encode_with_all_extractors(clips: np.ndarray) -> dict[Any, Any]:
        merged_outputs: dict[tuple[int, str], Any] = {}
        for extractor_index, extractor in enumerate(extractors):
            outputs = extractor.encode(mesh.shard_on_local_devices(clips[:, extractor.frame_slice]))
            merged_outputs |= {(extractor_index, name): array for name, array in outputs.items()}
        return merged_outputs

    def generate_groups(messages: Iterable[tuple[int, SegmentClips | JobFinished]]) -> Iterator[tuple[_GroupTag, Any]]:
        for job_index, message in messages:
            if isinstance(message, JobFinished):
                yield _GroupTag(job_index, message), ()
            else:
                segment, clips = message
                yield _GroupTag(job_index, segment, [extractor.is_blank(clips) for extractor in extractors]), clips

    segments_by_job: dict[int, list[EncodedSegment]] = collections.defaultdict(list)
    batch_size = min(extractor.batch_size for extractor in extractors)
    max_workers = _MAX_WORKERS_PER_DEVICE * jax.local_device_count()
    with contextlib.closing(imap_unordered(read_segment_clips, jobs, max_workers)) as messages:
        for tag, outputs in encode_in_batches(encode_with_all_extractors, generate_groups(messages), batch_size):
            job_segments = segments_by_job[tag.job_index]
            if isinstance(tag.event, JobFinished):
                del segments_by_job[tag.job_index]
                yield tag.job_index, tag.event.error or job_segments
            elif outputs:
                job_segments.append(EncodedSegment(tag.event, _split_outputs(outputs, tag.blank_flags)))
                on_segment(tag.event)
            else:  # A segment that looks the same as the previous one arrives without clips.
                job_segments.append(EncodedSegment(tag.event, job_segments[-1].outputs_by_extractor))
