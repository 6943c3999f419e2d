"""Reusing features that were cached under the previous decoder version, for files that it decoded correctly."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tcgl_jax.data_pipelines.video.decoder_migration import DecoderFault, find_decoder_faults
from tcgl_jax.features.cache import FeatureCacheNamespace
from tcgl_jax.features.segment_features import SegmentFeatures

_PREVIOUS_DECODER_VERSION = 2


class CacheMiss(NamedTuple):
    """An entry that the current decoder version's namespace lacks.

    Attributes:
        path: The video.
        digest: Its full content digest.
        entry_keys: The keys to try in the previous version's namespace, in order.
    """

    path: Path
    digest: str
    entry_keys: tuple[object, ...]


def migrate_entries[K](
    namespace: FeatureCacheNamespace, misses: Mapping[K, CacheMiss], faults: DecoderFault
) -> dict[K, list[SegmentFeatures]]:
    """Copies entries from the previous decoder version's namespace to the current one.

    Args:
        namespace: The current namespace. Its key fields include "decoder".
        misses: The entries to look for, under any keys of the caller's.
        faults: The decoder faults that invalidate an entry.

    Returns:
        The copied entries, under their keys in `misses`.
    """
    previous_key_fields = namespace.key_fields | {"decoder": _PREVIOUS_DECODER_VERSION}
    previous_namespace = FeatureCacheNamespace(namespace.cache_directory, previous_key_fields)
    matching_entry_keys = {}
    for key, miss in misses.items():
        for entry_key in miss.entry_keys:
            if previous_namespace.get(miss.digest, entry_key):
                matching_entry_keys[key] = entry_key
                break

    paths = list(dict.fromkeys(misses[key].path for key in matching_entry_keys))
    detected_faults = find_decoder_faults(paths, decoder_versions=[_PREVIOUS_DECODER_VERSION] * len(paths))
    faults_by_path = dict(zip(paths, detected_faults, strict=True))

    migrated_entries = {}
    for key, entry_key in matching_entry_keys.items():
        miss = misses[key]
        if faults_by_path[miss.path] & faults:
            continue
        if entry := previous_namespace.get(miss.digest, entry_key):
            segment_outputs = [(features.segment, features.load_outputs()) for features in entry]
            migrated_entries[key] = namespace.put(miss.digest, entry_key, segment_outputs)
    return migrated_entries
