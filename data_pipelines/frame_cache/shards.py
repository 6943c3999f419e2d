"""Assigns videos to the shards of the frame cache, and builds those that are missing or stale.

Any number of processes, on any number of hosts, can build the same cache concurrently.
"""

import collections
import contextlib
import dataclasses
import io
import logging
import os
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tcgl_jax.data_pipelines.frame_cache.reader import (
    BUILDER_NAME,
    BUILDER_VERSION,
    FRAME_CACHE_DIRECTORY_NAME,
    MANIFEST_FILE_NAME,
    FrameCacheReader,
    compute_shard_name,
    is_shard_intact,
)
from tcgl_jax.data_pipelines.video.decoder_migration import DECODER_VERSION, DecoderFault, find_decoder_faults
from tcgl_jax.data_pipelines.video.decoding import CORRUPTION_WARNING
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.data_pipelines.video.validation import check_videos
from tcgl_jax.utils.files import create_directory_atomically, is_being_created, read_json
from tcgl_jax.utils.locking import LockHeldError, advisory_lock
from tcgl_jax.utils.progress import create_progress_bar

_logger = logging.getLogger(__name__)

_VIDEOS_PER_SHARD = 256


@dataclasses.dataclass(frozen=True)
class _Shard:
    """One revision of a shard, which may not be built yet.

    Attributes:
        root: The directory that contains the videos.
        paths: The shard's videos, relative to `root`.
        frame_format: The frame rate and size to store.
        base_directory: The TFDS data directory of revision 0.
        revision: A built shard is immutable, because a run may be reading it. A rebuild gets the next revision.
    """

    root: Path
    paths: list[str]
    frame_format: FrameFormat
    base_directory: Path
    revision: int = 0

    @classmethod
    def find_latest(cls, root: Path, paths: list[str], frame_format: FrameFormat, cache_directory: Path) -> "_Shard":
        """Returns the newest built revision, or revision 0 if there is none."""
        base_directory = cache_directory / FRAME_CACHE_DIRECTORY_NAME / compute_shard_name(root, paths, frame_format)
        shard = cls(root, paths, frame_format, base_directory)
        while shard.next_revision.is_built:
            shard = shard.next_revision
        return shard

    @property
    def data_directory(self) -> Path:
        return Path(f"{self.base_directory}-{self.revision}") if self.revision else self.base_directory

    @property
    def directory(self) -> Path:
        return self.data_directory / BUILDER_NAME / BUILDER_VERSION

    @property
    def is_built(self) -> bool:
        return self.directory.exists()

    @property
    def next_revision(self) -> "_Shard":
        return dataclasses.replace(self, revision=self.revision + 1)

    def try_build(self, update_progress: Callable[..., object], blocking: bool) -> bool:
        """Builds the shard if necessary. Returns False if another process is building it and `blocking` is False."""
        import tensorflow_datasets as tfds  # Imported lazily: it takes seconds, and a warm cache does not need it.

        from tcgl_jax.data_pipelines.frame_cache.builder import VideoFolder

        def write_shard(output_directory: Path) -> None:
            tfds_directory = output_directory.with_name("tfds")
            with contextlib.redirect_stdout(io.StringIO()):  # TFDS prints a download notice, but downloads nothing.
                builder = VideoFolder(self.root, self.paths, self.frame_format, tfds_directory, update_progress)
                builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
            Path(builder.data_dir).rename(output_directory)

        if not blocking and is_being_created(self.directory):  # A lock on another host may not be visible here.
            return False
        try:
            with advisory_lock(self.data_directory.with_suffix(".lock"), blocking=blocking):
                if self.is_built:
                    update_progress(len(self.paths))
                else:
                    create_directory_atomically(self.directory, write_shard)
        except LockHeldError:
            return False
        return True


def _has_decoder_faults(shard: _Shard, manifest: dict[str, Any]) -> bool:
    """Returns whether an earlier decoder version wrote wrong frames. A marker file caches a negative result."""
    decoder_version = manifest.get("reading", 1)
    marker_path = shard.data_directory / f"fits-reading-{DECODER_VERSION}"
    if decoder_version == DECODER_VERSION or marker_path.exists():
        return False
    paths = [shard.root / row["path"] for row in manifest["videos"] if not row["error"]]
    faults_per_file = find_decoder_faults(paths, decoder_versions=[decoder_version] * len(paths))
    if any(faults & (DecoderFault.ALWAYS | DecoderFault.WHEN_RESAMPLED) for faults in faults_per_file):
        return True
    with contextlib.suppress(OSError):  # The cache may be read-only.
        marker_path.touch()
    return False


def _replace_stale_shards(shards: list[_Shard]) -> list[_Shard]:
    """Replaces each stale shard with its next, unbuilt revision.

    A shard is stale if it is corrupt, has decoder faults, or lists as unreadable a video that now decodes. Unreadable
    videos are always retried, because the cause may have been a transient disk, network or memory failure.
    """
    shards = [
        shard.next_revision if shard.is_built and not is_shard_intact(shard.directory) else shard for shard in shards
    ]
    built_shards = [(shard, read_json(shard.directory / MANIFEST_FILE_NAME)) for shard in shards if shard.is_built]

    failed_paths, failed_shards = [], []
    for shard, manifest in built_shards:
        for row in manifest["videos"]:
            if row["error"]:
                failed_paths.append(shard.root / row["path"])
                failed_shards.append(shard)
    retries = zip(failed_shards, check_videos(failed_paths), strict=True)
    stale_directories = {shard.directory for shard, result in retries if not result.error}
    stale_directories |= {shard.directory for shard, manifest in built_shards if _has_decoder_faults(shard, manifest)}
    return [shard.next_revision if shard.directory in stale_directories else shard for shard in shards]


def _partition_paths(paths: Iterable[str]) -> list[list[str]]:
    """Groups paths by hash. The shard count is a power of two, so that adding a file rarely moves any other."""
    unique_paths = sorted(set(paths))
    shard_count = 1 << (len(unique_paths) // _VIDEOS_PER_SHARD).bit_length()
    paths_by_shard = collections.defaultdict(list)
    for path in unique_paths:
        paths_by_shard[zlib.crc32(os.fsencode(path)) % shard_count].append(path)
    return [paths_by_shard[shard_index] for shard_index in sorted(paths_by_shard)]


def _build_shards(shards: list[_Shard]) -> None:
    video_count = sum(len(shard.paths) for shard in shards)
    with create_progress_bar("Preparing", "video", total=video_count, leave=True) as progress_bar:
        # Concurrent processes divide the work, because each first skips the shards that another is building.
        skipped_shards = [shard for shard in shards if not shard.try_build(progress_bar.update, blocking=False)]
        for shard in skipped_shards:
            shard.try_build(progress_bar.update, blocking=True)


def build_frame_cache(
    root: Path,
    paths: Iterable[str],
    frame_format: FrameFormat,
    cache_directory: Path,
    job_index: int = 0,
    job_count: int = 1,
) -> FrameCacheReader:
    """Brings the frame cache up to date with the current content of some videos.

    Args:
        root: The directory that contains the videos.
        paths: The videos, relative to `root`. An unreadable one is recorded with an `error`.
        frame_format: The frame rate and size to store.
        cache_directory: The top-level cache directory.
        job_index: This job, from 0 to `job_count - 1`.
        job_count: The number of jobs among which the shards are divided.

    Returns:
        A reader for this job's shards.
    """
    shards = [
        _Shard.find_latest(root.resolve(), shard_paths, frame_format, cache_directory.resolve())
        for shard_paths in _partition_paths(paths)[job_index::job_count]
    ]
    shards = _replace_stale_shards(shards)
    if missing_shards := [shard for shard in shards if not shard.is_built]:
        (cache_directory / FRAME_CACHE_DIRECTORY_NAME).mkdir(parents=True, exist_ok=True)
        _build_shards(missing_shards)

    reader = FrameCacheReader(shard.directory for shard in shards)
    for video in reader.videos.values():
        if video.corruption:
            _logger.warning(CORRUPTION_WARNING, video.path, video.corruption)
    return reader
