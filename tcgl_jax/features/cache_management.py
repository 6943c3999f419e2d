"""Measuring and pruning the cache directory."""

import dataclasses
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from tcgl_jax.data_pipelines.frame_cache.reader import (
    FRAME_CACHE_DIRECTORY_NAME,
    MANIFEST_FILE_NAME,
    compute_shard_name,
    deserialize_frame_format,
    is_shard_intact,
)
from tcgl_jax.data_pipelines.video.file_identity import get_file_state
from tcgl_jax.errors import UserError
from tcgl_jax.features.cache import FEATURES_DIRECTORY_NAME
from tcgl_jax.features.digests import DIGESTS_DIRECTORY_NAME, DigestRecord, get_video_digests, read_digest_record
from tcgl_jax.utils.files import compute_fingerprint, get_cache_directory, read_json
from tcgl_jax.utils.paths import parse_local_path

_log = logging.getLogger(__name__)

THUMBNAILS_DIRECTORY_NAME = "thumbnails"
_DIRECTORY_NAMES_BY_KIND = {
    "features": (FEATURES_DIRECTORY_NAME, DIGESTS_DIRECTORY_NAME, "features"),  # The last holds format 1.
    "prepared videos": (FRAME_CACHE_DIRECTORY_NAME,),
    "thumbnails": (THUMBNAILS_DIRECTORY_NAME,),
    "compiled code": ("compiled",),
    "generated videos": ("generated",),
    "datasets": ("tfds", "downloads"),
}
# Relative to a shard of the frame cache, which has the TFDS layout BUILDER/VERSION/.
_MANIFEST_PATTERN = f"*/[0-9]*.0/{MANIFEST_FILE_NAME}"


@dataclasses.dataclass(frozen=True)
class Cached:
    """The disk usage of one kind of cached data.

    Attributes:
        kind: The kind of data, such as "features" or "thumbnails".
        bytes: Its size after any pruning.
        pruned_bytes: The size of what this call removed.
    """

    kind: str
    bytes: int
    pruned_bytes: int


def _measure_bytes_by_kind(cache_directory: Path) -> dict[str, int]:
    sizes = dict.fromkeys(_DIRECTORY_NAMES_BY_KIND, 0)
    for kind, directory_names in _DIRECTORY_NAMES_BY_KIND.items():
        for name in directory_names:
            sizes[kind] += sum(path.lstat().st_size for path in (cache_directory / name).rglob("*") if path.is_file())
    return sizes


class _MissingVideoPolicy:
    """Decides whether to prune the data of a missing video, which may be on another host or an unmounted drive."""

    def __init__(self, prunable_directory: Path | None) -> None:
        self._prunable_directory = prunable_directory
        self.retained_paths: set[str] = set()

    def should_prune(self, path: Path) -> bool:
        """Returns whether `path` is under the directory that the user named. If not, adds it to `retained_paths`."""
        if self._prunable_directory and any(
            Path(normalize(path)).is_relative_to(normalize(self._prunable_directory))
            for normalize in (os.path.abspath, os.path.realpath)
        ):
            return True
        self.retained_paths.add(str(path))
        return False


def _is_in_recorded_directory(record: DigestRecord) -> bool:
    return record.directory_inode in (None, Path(record.path).resolve().parent.stat().st_ino)


def _find_unused_features(cache_directory: Path, policy: _MissingVideoPolicy) -> Iterator[Path]:
    """Yields the features and thumbnails whose every known video is obsolete, and then the obsolete digest records."""
    used_digests: set[str] = set()
    obsolete_digests: set[str] = set()
    obsolete_record_paths = []
    for record_path in list((cache_directory / DIGESTS_DIRECTORY_NAME).glob("*/[!.]*")):
        record = read_digest_record(record_path)
        if not record:
            obsolete_record_paths.append(record_path)
            continue
        video_path = Path(record.path)
        recorded_digest = record.digests.full_digest
        if compute_fingerprint(get_file_state(video_path)) == record.digests.file_state:
            used_digests.add(recorded_digest)
            continue

        # This writes a new record, so a file is hashed once for each change.
        current_digests = get_video_digests(cache_directory, video_path)
        if current_digests:
            used_digests.add(current_digests.full_digest)
        if os.path.exists(video_path) and _is_in_recorded_directory(record):
            is_obsolete = current_digests is not None
        else:
            is_missing = not current_digests or current_digests.full_digest != recorded_digest
            is_obsolete = is_missing and policy.should_prune(video_path)
        if is_obsolete:
            obsolete_digests.add(recorded_digest)
            obsolete_record_paths.append(record_path)
        else:
            used_digests.add(recorded_digest)

    unused_digests = obsolete_digests - used_digests
    feature_paths = (cache_directory / FEATURES_DIRECTORY_NAME).glob("*/*/[!.]*")
    thumbnail_paths = (cache_directory / THUMBNAILS_DIRECTORY_NAME).glob("*/[!.]*")
    for path in (*feature_paths, *thumbnail_paths):
        digest, _, _ = path.name.partition("-")
        if digest in unused_digests:
            yield path
    yield from obsolete_record_paths


def _find_unused_shards(cache_directory: Path, policy: _MissingVideoPolicy) -> Iterator[Path]:
    """Yields the frame cache's shards that are corrupt, superseded, or made from videos that have changed."""
    for manifest_path in (cache_directory / FRAME_CACHE_DIRECTORY_NAME).glob(f"*/{_MANIFEST_PATTERN}"):
        shard_directory = manifest_path.parents[2]
        if not is_shard_intact(manifest_path.parent):
            yield shard_directory
            continue
        manifest = read_json(manifest_path)
        root = Path(manifest["root"])
        paths = [video["path"] for video in manifest["videos"]]
        shard_name, _, revision = shard_directory.name.partition("-")
        next_revision_directory = shard_directory.with_name(f"{shard_name}-{int(revision or 0) + 1}")
        if any(next_revision_directory.glob(_MANIFEST_PATTERN)):
            yield shard_directory
        elif shard_name != compute_shard_name(root, paths, deserialize_frame_format(manifest["frame_format"])):
            # A list, not a generator: the policy must record every missing video.
            decisions = [policy.should_prune(root / path) for path in paths if not os.path.exists(root / path)]
            if all(decisions):
                yield shard_directory


def _prune_cache(cache_directory: Path, prunable_directory: Path | None) -> None:
    policy = _MissingVideoPolicy(prunable_directory)
    for path in [*_find_unused_features(cache_directory, policy), *_find_unused_shards(cache_directory, policy)]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    if policy.retained_paths:
        _log.warning(
            "Kept the cached data of %d videos that this host cannot see, such as %r. "
            "If they were deleted, pass their directory as --prune-missing.",
            len(policy.retained_paths),
            min(policy.retained_paths),
        )


def cache(prune: bool = False, folder: str | Path = "", prune_missing: str | Path | None = None) -> list[Cached]:
    """Reports the cache's disk usage, and optionally prunes it. No run, export or index depends on cached data.

    Args:
        prune: Whether to first remove the data of videos that have changed.
        folder: The cache directory. The default is the user's.
        prune_missing: A directory, which need not exist. The data of videos that are missing from it is removed too.
            It implies `prune`.

    Returns:
        The disk usage of each kind of cached data.

    Raises:
        UserError: If `prune_missing` is an empty string.
    """
    if prune_missing == "":
        raise UserError("prune_missing must be a directory, got an empty string.")
    cache_directory = get_cache_directory(folder)
    initial_bytes = final_bytes = _measure_bytes_by_kind(cache_directory)
    if prune or prune_missing is not None:
        _prune_cache(cache_directory, None if prune_missing is None else parse_local_path(prune_missing))
        final_bytes = _measure_bytes_by_kind(cache_directory)
    return [Cached(kind, size, max(0, initial_bytes[kind] - size)) for kind, size in final_bytes.items()]
