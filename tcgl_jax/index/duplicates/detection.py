"""Finds the overlaps among videos: `candidates` proposes pairs, `alignment` aligns and `copy_verification` checks."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import threadpoolctl

from tcgl_jax.data_pipelines.sampling.temporal_signatures import (
    SIGNATURE_RATE,
    SIGNATURE_SIZE,
    compute_temporal_signature,
    read_gray_frames,
)
from tcgl_jax.data_pipelines.video.decoder_migration import DECODER_VERSION, DecoderFault
from tcgl_jax.data_pipelines.video.formats import Segment
from tcgl_jax.data_pipelines.video.worker_pool import imap_ordered
from tcgl_jax.errors import UnreadableVideoError
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.features.decoder_migration import CacheMiss, migrate_entries
from tcgl_jax.index.duplicates.alignment import Overlap, VerificationWindow, align_videos
from tcgl_jax.index.duplicates.candidates import NEIGHBOR_COUNT, Candidate, VideoRecords, find_candidates
from tcgl_jax.index.duplicates.change_signals import ChangeSignal
from tcgl_jax.index.duplicates.copy_verification import MAX_MISMATCH, VERIFICATION_VERSION, compute_mismatch
from tcgl_jax.utils.progress import create_progress_bar

_log = logging.getLogger(__name__)

# A video's candidates are tried until this many have failed to align. While their similarity is tied with the best
# candidate's, up to `NEIGHBOR_COUNT` may fail.
_MAX_FAILURE_COUNT = 8
_TIE_MARGIN = 0.02
_MAX_PROBE_COUNT = 2
_MAX_SIGNALS_IN_MEMORY = 64


class _SignalLoader:
    """Loads the `ChangeSignal` of each video. Signatures are kept in the feature cache, so a file is decoded once."""

    def __init__(self, videos: Sequence[VideoRecords]) -> None:
        self._videos = videos
        self._cache = FeatureCache().get_namespace(sketch=[SIGNATURE_RATE, SIGNATURE_SIZE], decoder=DECODER_VERSION)
        self._unreadable_indices: set[int] = set()
        self.load_signal = functools.lru_cache(_MAX_SIGNALS_IN_MEMORY)(self._load_signal)

    def _read_cached_signature(self, video_index: int) -> np.ndarray | None:
        entry = self._cache.get(self._videos[video_index].digest, None)
        return entry[0].features if entry else None

    def _compute_signatures(self, video_indices: list[int]) -> Iterator[np.ndarray | None]:
        """Decodes, caches and yields each video's signature `[T, 1, pixels]`, or None if the video is unreadable."""
        jobs = [(self._videos[index].path,) for index in video_indices]
        with contextlib.closing(imap_ordered(compute_temporal_signature, jobs)) as results:
            for blocks, video_index in zip(results, video_indices, strict=True):
                try:
                    frames = np.concatenate(list(blocks)).reshape(-1, 1, SIGNATURE_SIZE**2)
                except UnreadableVideoError as error:
                    _log.warning("Skipped: %s", error)
                    self._unreadable_indices.add(video_index)
                    yield None
                    continue
                segment = Segment(segment_index=0, start=0, end=len(frames) / SIGNATURE_RATE, frame_count=len(frames))
                entry = self._cache.put(self._videos[video_index].digest, None, [(segment, {"features": frames})])
                yield entry[0].features

    def fill_cache(self, video_indices: set[int]) -> None:
        """Computes, in parallel, the signatures that are not cached and cannot be migrated from an older decoder."""
        misses = {
            index: CacheMiss(self._videos[index].path, self._videos[index].digest, entry_keys=(None,))
            for index in sorted(video_indices)
            if self._read_cached_signature(index) is None
        }
        migrated_entries = migrate_entries(self._cache, misses, DecoderFault.ALWAYS)
        missing_indices = [index for index in misses if index not in migrated_entries]
        signatures = self._compute_signatures(missing_indices)
        for _ in create_progress_bar("Computing signatures", "video", signatures, len(missing_indices)):
            pass

    def _load_signal(self, video_index: int) -> ChangeSignal | None:
        frames = self._read_cached_signature(video_index)
        if frames is None and video_index not in self._unreadable_indices:  # The cache is not writable.
            (frames,) = self._compute_signatures([video_index])
        return None if frames is None else ChangeSignal(frames.reshape(-1, SIGNATURE_SIZE, SIGNATURE_SIZE))


def _measure_mismatch(video: VideoRecords, other: VideoRecords, window: VerificationWindow) -> float:
    """Decodes `window` of both videos, and returns the mismatch of the two clips."""
    jobs = [
        (video.path, window.start, window.duration_seconds),
        (other.path, window.other_start, window.duration_seconds),
    ]
    with contextlib.closing(imap_ordered(read_gray_frames, jobs)) as results:
        clips = list(itertools.chain.from_iterable(results))
    if len(clips) < len(jobs):  # One video has no frames at that time.
        return 2 * MAX_MISMATCH
    clip, other_clip = clips
    if window.is_mirrored:
        clip = clip._replace(pixels=clip.pixels[:, :, ::-1])
    return compute_mismatch(clip, window.box, other_clip, window.other_box)


class _CopyVerifier:
    """Decides whether aligned windows are copies. Each mismatch is kept in the feature cache."""

    def __init__(self) -> None:
        self._cache = FeatureCache().get_namespace(copy_verification=VERIFICATION_VERSION, decoder=DECODER_VERSION)
        self._rejected_alignments: set[tuple[Path, Path, int]] = set()

    def is_copy(self, video: VideoRecords, other: VideoRecords, window: VerificationWindow) -> bool:
        """Returns whether `window` shows the same recording in both videos."""
        shift = round(SIGNATURE_RATE * (window.other_start - window.start))
        if (other.path, video.path, -shift) in self._rejected_alignments:  # It was proposed from the other video.
            return False
        # An index of format 1 may lack a digest, and nothing is cached under an empty one.
        digest = video.digest if other.digest else ""
        key = [other.digest, *window]
        entry = self._cache.get(digest, key)
        if not entry:
            try:
                mismatch = _measure_mismatch(video, other, window)
            except UnreadableVideoError as error:
                _log.warning("Skipped: %s", error)
                return False
            segment = Segment(segment_index=0, start=0, end=window.duration_seconds, frame_count=1)
            entry = self._cache.put(digest, key, [(segment, {"features": np.full((1, 1, 1), mismatch, np.float32)})])
        if entry[0].features.item() > MAX_MISMATCH:
            self._rejected_alignments.add((video.path, other.path, shift))
            return False
        return True


def _iterate_probes(video: VideoRecords, signal: ChangeSignal, candidate: Candidate) -> Iterator[slice]:
    """Yields the signature frames of each segment of `video` that resembles `candidate` and has motion."""
    for segment_index in candidate.segment_indices:
        start, end = video.segments["times"][segment_index].tolist()
        probe = slice(round(SIGNATURE_RATE * start), round(SIGNATURE_RATE * end))
        if signal.has_motion(probe):
            yield probe


def _find_first_overlap(
    signal: ChangeSignal, probes: Iterator[slice], other: ChangeSignal, verify: Callable[[VerificationWindow], bool]
) -> Overlap | None:
    for probe in itertools.islice(probes, _MAX_PROBE_COUNT):
        if overlap := align_videos(signal, probe, other, verify):
            return overlap
    return None


def find_overlaps(videos: Sequence[VideoRecords]) -> dict[tuple[int, int], Overlap]:
    """Finds the pairs of videos that share footage.

    Args:
        videos: At least two videos, of which no two have the same bytes.

    Returns:
        One overlap for each pair of indices into `videos`. A pair is listed in only one order.
    """
    candidates_by_video = find_candidates(videos)
    paired_indices = set()
    for video_index, candidates in enumerate(candidates_by_video):
        for candidate in candidates:
            paired_indices |= {video_index, candidate.video_index}
    loader = _SignalLoader(videos)
    loader.fill_cache(paired_indices)
    verifier = _CopyVerifier()

    overlaps: dict[tuple[int, int], Overlap] = {}
    with threadpoolctl.threadpool_limits(1):  # The matrix products are too small to gain from threads.
        for video_index, candidates in enumerate(create_progress_bar("Aligning", "video", candidates_by_video)):
            video = videos[video_index]
            failure_count = 0
            for candidate in candidates:
                is_tied = candidate.similarity >= candidates[0].similarity - _TIE_MARGIN
                if failure_count >= _MAX_FAILURE_COUNT and (not is_tied or failure_count >= NEIGHBOR_COUNT):
                    break
                if (candidate.video_index, video_index) in overlaps:
                    continue
                signal = loader.load_signal(video_index)
                other_signal = loader.load_signal(candidate.video_index) if signal else None
                if signal is None or other_signal is None:
                    continue
                probes = _iterate_probes(video, signal, candidate)
                verify = functools.partial(verifier.is_copy, video, videos[candidate.video_index])
                if overlap := _find_first_overlap(signal, probes, other_signal, verify):
                    overlaps[video_index, candidate.video_index] = overlap
                else:
                    failure_count += 1
    return overlaps
