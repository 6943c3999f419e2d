"""Saves and loads `matcher.safetensors`, the trained classifier of a few-shot or zero-shot run."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from tcgl_jax.classification.class_means import VideoDescriptor
from tcgl_jax.classification.few_shot import FewShotMatcher
from tcgl_jax.classification.ridge import RidgeClassifier
from tcgl_jax.classification.zero_shot import ZeroShotMatcher
from tcgl_jax.config.keys import EPISODIC_TASKS
from tcgl_jax.encoders.base import Encoder
from tcgl_jax.encoders.run_loading import MATCHER_FILE_NAME
from tcgl_jax.encoders.serialization.export_format import read_export, write_export
from tcgl_jax.errors import UserError
from tcgl_jax.features.segment_features import SegmentFeatures
from tcgl_jax.models.tarn.layers import TARNConfig
from tcgl_jax.utils.files import read_json

Matcher = FewShotMatcher | ZeroShotMatcher

# Keys of the file format. The baseline is the closed-form classifier whose logits TARN corrects.
_ARCHITECTURE_KEY = "design"
_BASELINE_KEY = "start"

# Maps each key in the file to its dataclass field. The keys are part of the file format, so they must never change.
_STORED_FIELDS: dict[type, dict[str, str]] = {
    TARNConfig: {
        "embedding": "embedding",
        "matching": "matching",
        "comparison": "comparison",
        "hidden": "hidden",
        "semantic_hidden": "semantic_hidden",
        "corrects": "corrects",
    },
    VideoDescriptor: {
        "centre": "feature_mean",
        "spread_centre": "std_mean",
        "directions": "directions",
        "variances": "variances",
        "shrinkage": "shrinkage",
        "spread": "std_weight",
        "order": "temporal_weight",
        "scale": "logit_scale",
    },
    RidgeClassifier: {
        "centre": "feature_mean",
        "vector_centre": "embedding_mean",
        "to_vectors": "feature_to_embedding",
        "to_features": "embedding_to_feature",
        "mix": "feature_space_weight",
        "scale": "logit_scale",
    },
}


def _serialize_fields(instance: TARNConfig | VideoDescriptor | RidgeClassifier) -> dict[str, Any]:
    return {key: getattr(instance, field_name) for key, field_name in _STORED_FIELDS[type(instance)].items()}


def _deserialize_fields[T](cls: type[T], stored_values: dict[str, Any]) -> T:
    return cls(**{_STORED_FIELDS[cls][key]: value for key, value in stored_values.items()})


def compute_tarn_input(
    encoder: Encoder, video: SegmentFeatures, architecture: TARNConfig, max_segments: int
) -> np.ndarray:
    """Converts a video's extracted features to a matcher's input, averaged over the video's spatial tiles.

    Args:
        encoder: The encoder that extracted the features.
        video: The extracted features.
        architecture: The TARN variant. Only TARN-f, whose `embedding` is "frames", takes per-frame features.
        max_segments: The maximum number of segments.

    Returns:
        An array [segments, frames, D]. For all variants but TARN-f, the frames are averaged into one.
    """
    features_by_tile = [encoder.to_segment_features(tile.features, max_segments) for tile in video.split_tiles()]
    features = np.mean(features_by_tile, axis=0)
    return features if architecture.embedding == "frames" else features.mean(axis=1, keepdims=True)


def save_matcher(run_directory: Path, matcher: Matcher, metadata: dict[str, Any]) -> None:
    """Writes `matcher.safetensors`.

    Args:
        run_directory: The directory to write it in.
        matcher: The trained classifier.
        metadata: JSON-serializable values to store with it, such as the encoder's record.
    """
    baseline = matcher.descriptor if isinstance(matcher, FewShotMatcher) else matcher.ridge
    baseline_fields = _serialize_fields(baseline) if baseline else {}
    baseline_arrays = {key: value for key, value in baseline_fields.items() if isinstance(value, np.ndarray)}
    baseline_scalars = {key: value for key, value in baseline_fields.items() if key not in baseline_arrays}
    arrays = {"params": matcher.params or {}, _BASELINE_KEY: baseline_arrays}
    matcher_metadata = {
        "few_shot": isinstance(matcher, FewShotMatcher),
        _ARCHITECTURE_KEY: _serialize_fields(matcher.architecture),
        _BASELINE_KEY: baseline_scalars,
    }
    write_export(run_directory / MATCHER_FILE_NAME, arrays, metadata | matcher_metadata)


def is_tarn_run(directory: Path) -> bool:
    """Returns whether `directory` holds a few-shot or zero-shot run, finished or not."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return read_json(directory / "config.json")["task"] in EPISODIC_TASKS
    return False


def load_matcher(run_directory: Path) -> tuple[Matcher, dict[str, Any]]:
    """Reads `matcher.safetensors`.

    Args:
        run_directory: The directory of a few-shot or zero-shot run, or of one of its class splits.

    Returns:
        The trained classifier and its metadata.

    Raises:
        UserError: If the run is unfinished or has several class splits, or if the file is corrupt.
    """
    path = run_directory / MATCHER_FILE_NAME
    if not path.exists():
        split_directories = [split_path.parent for split_path in run_directory.glob(f"*/{MATCHER_FILE_NAME}")]
        if split_directories:
            raise UserError(f"{run_directory} has several splits. Specify one, such as {min(split_directories)}.")
        raise UserError(f"{run_directory} is not finished: it has no {MATCHER_FILE_NAME}.")

    arrays, metadata = read_export(path)
    architecture = _deserialize_fields(TARNConfig, metadata[_ARCHITECTURE_KEY])
    params = arrays.get("params")
    baseline_fields = arrays.get(_BASELINE_KEY, {}) | metadata[_BASELINE_KEY]
    if metadata["few_shot"]:
        descriptor = _deserialize_fields(VideoDescriptor, baseline_fields) if baseline_fields else None
        return FewShotMatcher(architecture, params, descriptor), metadata
    ridge = _deserialize_fields(RidgeClassifier, baseline_fields) if baseline_fields else None
    return ZeroShotMatcher(architecture, params, ridge), metadata
