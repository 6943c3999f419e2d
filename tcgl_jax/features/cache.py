"""The on-disk feature cache.

An entry is one safetensors file. It is keyed by the video's content digest, a namespace (the encoder and its sampling
spec) and an entry key (how the video is segmented). No key contains a path, so a moved video keeps its features.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from tcgl_jax.data_pipelines.video.formats import Segment
from tcgl_jax.features.digests import VideoDigests, get_video_digests, warn_if_unwritable
from tcgl_jax.features.segment_features import EncoderOutputs, SegmentFeatures
from tcgl_jax.utils.arrays import compute_checksum, is_valid_quantization, quantize_int16
from tcgl_jax.utils.files import compute_fingerprint, get_cache_directory, write_atomically, write_json

FORMAT_VERSION = 2
FEATURES_DIRECTORY_NAME = f"features-{FORMAT_VERSION}"

_NAMESPACE_FILE_NAME = "about.json"
_CHECKSUM_KEY = "crc32"
# A table with one row per segment: start, end, frame count, tile count (absent from early entries) and clip end index.
_SEGMENT_TABLE_KEY = "stretches"
# Each output is stored as int16 values under its name, and as float32 row scales under its name with this suffix.
_SCALES_SUFFIX = ".factors"


def _serialize_entry(segment_outputs: Sequence[tuple[Segment, EncoderOutputs]]) -> dict[str, np.ndarray]:
    """Returns the tensors of an entry: the segment table, and each output quantized and concatenated over segments."""
    segments, outputs_by_segment = zip(*segment_outputs, strict=True)
    clip_ends = np.cumsum([len(outputs["features"]) for outputs in outputs_by_segment])
    segment_rows = [[segment.start, segment.end, segment.frame_count, segment.tile_count] for segment in segments]
    tensors = {_SEGMENT_TABLE_KEY: np.column_stack([segment_rows, clip_ends]).astype(float)}
    for name in outputs_by_segment[0]:
        array = np.concatenate([outputs[name] for outputs in outputs_by_segment])
        tensors[name], tensors[name + _SCALES_SUFFIX] = quantize_int16(array)
    return tensors


def _deserialize_entry(
    tensors: Mapping[str, np.ndarray], read_rows: Callable[[str, slice], np.ndarray]
) -> list[SegmentFeatures]:
    """Inverts `_serialize_entry`. The result holds only "features", and loads the other outputs with `read_rows`."""
    output_names = [name for name in tensors if name + _SCALES_SUFFIX in tensors]

    def load_outputs(clip_slice: slice) -> EncoderOutputs:
        return {
            name: read_rows(name, clip_slice) * read_rows(name + _SCALES_SUFFIX, clip_slice) for name in output_names
        }

    features = tensors["features"] * tensors["features" + _SCALES_SUFFIX]
    entry = []
    clip_start = 0
    for segment_index, row in enumerate(tensors[_SEGMENT_TABLE_KEY].tolist()):
        start, end, frame_count, *optional_columns, clip_end = row
        tile_count = int(optional_columns[0]) if optional_columns else 1
        segment = Segment(segment_index, start, end, int(frame_count), tile_count)
        clip_slice = slice(clip_start, int(clip_end))
        entry.append(SegmentFeatures(segment, features[clip_slice], functools.partial(load_outputs, clip_slice)))
        clip_start = clip_slice.stop
    return entry


def _read_tensor_rows(path: Path, name: str, rows: slice) -> np.ndarray:
    with safetensors.safe_open(path, "numpy") as file:
        return np.array(file.get_slice(name)[rows])


def _is_entry_intact(tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> bool:
    """Verifies an entry's checksum, or the invariants of `_serialize_entry` if it was written without one."""
    if _CHECKSUM_KEY in metadata:
        return metadata[_CHECKSUM_KEY] == str(compute_checksum(tensors))
    clip_counts = np.diff(tensors[_SEGMENT_TABLE_KEY][:, -1], prepend=0)
    return bool((clip_counts > 0).all()) and all(
        is_valid_quantization(values, tensors[name + _SCALES_SUFFIX][..., 0]).all()
        for name, values in tensors.items()
        if values.dtype == np.int16
    )


@dataclasses.dataclass(frozen=True)
class FeatureCacheNamespace:
    """The cache entries of one encoder and sampling spec. Any number of processes and hosts may share it.

    Attributes:
        cache_directory: The root of the cache.
        key_fields: The JSON object whose fingerprint names the namespace's directory.
    """

    cache_directory: Path
    key_fields: dict[str, Any]

    @property
    def _directory(self) -> Path:
        return self.cache_directory / FEATURES_DIRECTORY_NAME / compute_fingerprint(self.key_fields)

    def _get_entry_path(self, digest: str, entry_key: object) -> Path:
        return self._directory / digest[:2] / f"{digest}-{compute_fingerprint(entry_key)[:12]}"

    def get(self, digest: str, entry_key: object) -> list[SegmentFeatures] | None:
        """Reads an entry.

        Args:
            digest: The video's full content digest.
            entry_key: A JSON value that distinguishes the video's entries, usually its segmentation.

        Returns:
            The features of each segment, or None if the entry is missing or corrupt. `put` replaces a corrupt entry.
        """
        path = self._get_entry_path(digest, entry_key)
        with contextlib.suppress(OSError, KeyError, safetensors.SafetensorError):
            with safetensors.safe_open(path, "numpy") as file:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                metadata = file.metadata() or {}
            if _is_entry_intact(tensors, metadata):
                return _deserialize_entry(tensors, functools.partial(_read_tensor_rows, path))
        return None

    def put(
        self, digest: str, entry_key: object, segment_outputs: Sequence[tuple[Segment, EncoderOutputs]]
    ) -> list[SegmentFeatures]:
        """Writes an entry atomically. An unwritable cache causes a warning, not an error.

        Args:
            digest: The video's full content digest. If it is empty, nothing is written.
            entry_key: See `get`.
            segment_outputs: One or more segments, each with the encoder's outputs for it.

        Returns:
            The quantized features that `get` will return, so that a cache miss and a cache hit give equal results.
        """
        tensors = _serialize_entry(segment_outputs)
        if digest:
            with warn_if_unwritable(self.cache_directory):
                key_fields_path = self._directory / _NAMESPACE_FILE_NAME
                if not key_fields_path.exists():
                    write_json(key_fields_path, self.key_fields)
                path = self._get_entry_path(digest, entry_key)
                metadata = {_CHECKSUM_KEY: str(compute_checksum(tensors))}
                with write_atomically(path) as temporary_path:
                    temporary_path.write_bytes(safetensors.numpy.save(tensors, metadata))
                return _deserialize_entry(tensors, functools.partial(_read_tensor_rows, path))
        return _deserialize_entry(tensors, lambda name, rows: tensors[name][rows])


@dataclasses.dataclass(frozen=True)
class FeatureCache:
    """The cache of video features and digests.

    Attributes:
        directory: The root of the cache. The default is the user's cache directory.
        is_enabled: If False, no video gets a digest, so no entry is read or written.
    """

    directory: Path = dataclasses.field(default_factory=get_cache_directory)
    is_enabled: bool = True

    def get_namespace(self, **key_fields: Any) -> FeatureCacheNamespace:
        """Returns the namespace for `key_fields`. Their names, order and JSON values are all part of the key."""
        return FeatureCacheNamespace(self.directory, key_fields)

    def get_digests(self, path: Path) -> VideoDigests | None:
        """Returns the digests of the video at `path`, or None if it is unreadable or the cache is disabled."""
        return get_video_digests(self.directory, path) if self.is_enabled else None
