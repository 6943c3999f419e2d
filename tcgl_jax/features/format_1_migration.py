"""Reading features in cache format 1: `.npz` files keyed by a video's path and file state."""

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tcgl_jax.data_pipelines.datasets.catalog import TimeRange
from tcgl_jax.data_pipelines.sampling.direct_loading import MIN_TIME_RANGE_SEEK_SECONDS
from tcgl_jax.data_pipelines.sampling.specs import ClipSamplingSpec
from tcgl_jax.data_pipelines.video.decoder_migration import DecoderFault, find_decoder_faults
from tcgl_jax.data_pipelines.video.file_identity import get_file_state
from tcgl_jax.data_pipelines.video.formats import Segment
from tcgl_jax.features.cache_keys import format_sampling_key, get_format_1_segmentation_key
from tcgl_jax.features.extractor import FeatureExtractor
from tcgl_jax.features.segment_features import EncoderOutputs
from tcgl_jax.utils.files import compute_fingerprint

_FORMAT_VERSION = 1
_DIRECTORY_NAME = "features"


def _find_namespace_directories(root: Path, extractor: FeatureExtractor, sampling_spec: ClipSamplingSpec) -> list[Path]:
    """Returns the directories that hold features of `extractor`. Features in float32 are valid for any dtype."""
    sampling_key = format_sampling_key(sampling_spec)
    directories = [
        root / compute_fingerprint([_FORMAT_VERSION, identity, dtype, sampling_key])
        for identity in (extractor.identity, *extractor.legacy_identities)
        for dtype in (str(extractor.compute_dtype), "float32")
    ]
    return [directory for directory in directories if directory.exists()]


def _find_entry_path(directories: list[Path], video_path: Path, segmentation: TimeRange | float) -> Path | None:
    file_state = get_file_state(video_path)
    segmentation_key = get_format_1_segmentation_key(segmentation)
    # The key had symbolic links resolved in the path of the data directory, which may be any parent, but not below it.
    key_paths = dict.fromkeys(parent.resolve() / video_path.relative_to(parent) for parent in video_path.parents)
    for key_path in key_paths:
        file_name = f"{compute_fingerprint([str(key_path), file_state, segmentation_key])}.npz"
        for directory in directories:
            if (directory / file_name).exists():
                return directory / file_name
    return None


def _get_invalidating_faults(sampling_spec: ClipSamplingSpec, segmentation: TimeRange | float) -> DecoderFault:
    faults = DecoderFault.ALWAYS | DecoderFault.WITHOUT_FIRST_FRAME
    if sampling_spec.frame_format.frame_rate:
        faults |= DecoderFault.WHEN_RESAMPLED
    if isinstance(segmentation, TimeRange) and segmentation.start > MIN_TIME_RANGE_SEEK_SECONDS:
        faults |= DecoderFault.AFTER_SEEK
    return faults


def _read_entry(path: Path) -> tuple[Segment, EncoderOutputs] | None:
    """Returns the segment and the outputs in the file at `path`, or None if it is corrupt."""
    try:
        with np.load(path) as arrays:
            start, end, frame_count = arrays["stretch"].tolist()
            outputs = {name: arrays[name] for name in arrays if name not in ("stretch", "digest")}
        return Segment(0, start, end, int(frame_count)), outputs
    except (OSError, zipfile.BadZipFile, EOFError, KeyError, ValueError):
        return None


def read_format_1_entries(
    extractor: FeatureExtractor,
    sampling_spec: ClipSamplingSpec,
    cache_directory: Path,
    requests: Mapping[int, tuple[Any, TimeRange | float]],
) -> Iterator[tuple[int, tuple[Segment, EncoderOutputs]]]:
    """Reads the format 1 entries of videos that the first decoder version decoded correctly.

    Args:
        extractor: The encoder whose features to look for.
        sampling_spec: The clips that it encodes.
        cache_directory: The root of the cache.
        requests: A video's path and its segmentation, by request index.

    Yields:
        A request index, and the segment and encoder outputs of its entry. Requests without a valid entry are skipped.
    """
    root = cache_directory / _DIRECTORY_NAME
    if not requests or not root.exists():
        return
    directories = _find_namespace_directories(root, extractor, sampling_spec)
    if not directories:
        return

    entry_paths = {}
    video_paths = []
    for request_index, (video_path, segmentation) in requests.items():
        if entry_path := _find_entry_path(directories, video_path.absolute(), segmentation):
            entry_paths[request_index] = entry_path
            video_paths.append(video_path)

    for request_index, faults in zip(entry_paths, find_decoder_faults(video_paths), strict=True):
        _, segmentation = requests[request_index]
        if faults & _get_invalidating_faults(sampling_spec, segmentation):
            continue
        if entry := _read_entry(entry_paths[request_index]):
            yield request_index, entry
