"""Rejects invalid configs before any work starts. Each task adds its own checks to those in this module."""

import math
import re
from typing import Any

from ml_collections import ConfigDict

from tcgl_jax.config.keys import KEYS
from tcgl_jax.config.loading import flatten_config, require_known_keys
from tcgl_jax.errors import UserError

_MAX_SIDE_PIXELS = 4096
_MAX_HISTOGRAM_FEATURES = 2048
_MAX_FRAME_RATE = 1000


def require(condition: object, message: str) -> None:
    """Raises `UserError(message)` unless `condition` is true."""
    if not condition:
        raise UserError(message)


def validate_common_keys(config: ConfigDict) -> None:
    """Checks every value against its `KeySpec`, and the constraints that apply to all tasks.

    Raises:
        UserError: For the first invalid key.
    """
    values = flatten_config(config.to_dict())
    require_known_keys(values)
    for name, value in values.items():
        _validate_value(name, value)
    require(config.seed < 2**32, f"seed must be < 2**32, got {config.seed}.")
    require(
        config.data.path or config.data.generated_videos,
        "data.path is empty. Set it to a directory of videos: --config.data.path=DIRECTORY.",
    )
    _validate_model(config.model)
    _validate_clip(config.clip, has_histogram_view=bool(config.model.histogram_features))


def _validate_value(name: str, value: Any) -> None:
    spec = KEYS[name]
    if spec.choices:
        require(value in spec.choices, f"{name} must be one of {', '.join(spec.choices)}, got {value!r}.")
    if isinstance(value, int | float):
        require(0 <= value < math.inf, f"{name} must be finite and >= 0, got {value}.")
        if spec.is_positive:
            require(value > 0, f"{name} must be > 0, got {value}.")
        if spec.is_fraction:
            require(value <= 1, f"{name} must be in [0, 1], got {value}.")
    if spec.is_regex:
        try:
            re.compile(value)
        except re.error as error:
            raise UserError(f"{name} must be a regular expression, got {value!r}: {error}.") from None


def _validate_model(model: ConfigDict) -> None:
    require(
        model.region_size != 1 and model.region_size <= _MAX_SIDE_PIXELS,
        f"model.region_size must be 0 or in [2, {_MAX_SIDE_PIXELS}], got {model.region_size}.",
    )
    require(
        model.histogram_features <= _MAX_HISTOGRAM_FEATURES,
        f"model.histogram_features must be <= {_MAX_HISTOGRAM_FEATURES}, got {model.histogram_features}.",
    )


def _validate_clip(clip: ConfigDict, has_histogram_view: bool) -> None:
    stored_side = min(clip.short_side, clip.squash_width or clip.short_side)
    require(
        clip.size <= stored_side,
        f"clip.size ({clip.size}) must fit in the stored frame, whose shorter side is {stored_side}. "
        "Increase clip.short_side or clip.squash_width.",
    )
    uses_flow = clip.input in ("flow", "region_flow") or has_histogram_view
    if uses_flow or clip.input == "motion":
        require(clip.frames > 1, f"clip.frames must be >= 2 to compute motion, got {clip.frames}.")
    if uses_flow:
        require(clip.size > 1, f"clip.size must be >= 2 to compute optical flow, got {clip.size}.")
    for key in ("short_side", "squash_width"):
        require(clip[key] <= _MAX_SIDE_PIXELS, f"clip.{key} must be <= {_MAX_SIDE_PIXELS}, got {clip[key]}.")
    require(clip.frame_rate <= _MAX_FRAME_RATE, f"clip.frame_rate must be <= {_MAX_FRAME_RATE}, got {clip.frame_rate}.")


def get_snippet_frames(sampling_config: ConfigDict, clip_frames: int) -> int:
    """Returns the length of a pretraining snippet: `sampling.snippet_frames` if set, but at most `clip_frames`."""
    return int(min(sampling_config.snippet_frames or clip_frames, clip_frames))


def require_encoder(config: ConfigDict) -> None:
    """Raises `UserError` unless `config` names an encoder or sets `from_scratch`."""
    require(
        config.encoder or config.from_scratch,
        f"The {config.task} task requires an encoder. Set --config.encoder to a run directory, an exported file, "
        "or a name such as xclip.",
    )


def require_training_length(train_config: ConfigDict) -> None:
    """Raises `UserError` if `train.steps` and `train.epochs` are both 0."""
    require(train_config.steps or train_config.epochs, "train.steps or train.epochs must be > 0, got 0 for both.")


def validate_batch_size(train_config: ConfigDict, device_count: int) -> None:
    """Raises `UserError` unless a batch divides evenly among `device_count` devices and the accumulation steps."""
    require(
        train_config.batch_size % (device_count * train_config.accumulation) == 0,
        f"train.batch_size ({train_config.batch_size}) must be a multiple of the number of devices ({device_count}) "
        f"times train.accumulation ({train_config.accumulation}).",
    )


def validate_job_index(job: int, jobs: int) -> None:
    """Raises `UserError` unless `job` is a valid index among `jobs` parallel jobs."""
    require(0 <= job < jobs, f"job must be in [0, jobs), got job={job} and jobs={jobs}.")
