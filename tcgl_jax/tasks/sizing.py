"""Resolves the network size, training length and learning rate that a config leaves at 0, meaning automatic."""

import contextlib
import logging
import math
from pathlib import Path

from ml_collections import ConfigDict

from tcgl_jax.config.loading import replace_values
from tcgl_jax.runtime import devices
from tcgl_jax.utils.files import read_json

_log = logging.getLogger(__name__)

_CPU_WIDTH = 16
_CPU_REGION_SIZE = 32
_CPU_EPOCHS = 16
_CPU_MAX_SAMPLES = 80_000
_ACCELERATOR_WIDTH = 32
_ACCELERATOR_EPOCHS = 100
_LARGE_COLLECTION_WIDTH = 64
_LARGE_COLLECTION_VIDEO_COUNT = 5000
_MIN_SAMPLES = 6400
# Adam changes every weight by about the same amount, so the output of a wider layer changes more in each step.
_LEARNING_RATE_TIMES_WIDTH = 0.032


def resolve_network_size(config: ConfigDict, video_count: int, workdir: Path | None = None) -> ConfigDict:
    """Chooses `model.width` and `model.region_size` for the device and the dataset, if `model.width` is 0.

    Args:
        config: The config.
        video_count: The number of videos in the collection.
        workdir: The run directory. A run that has checkpoints keeps its stored size, so it resumes on any device.

    Returns:
        A copy of `config` with the size set, or `config` itself if it already has a width.
    """
    if config.model.width:
        return config
    if devices.get_platform() == "cpu":
        width = _CPU_WIDTH
        region_size = min(_CPU_REGION_SIZE, config.clip.size)
    else:
        width = _LARGE_COLLECTION_WIDTH if video_count >= _LARGE_COLLECTION_VIDEO_COUNT else _ACCELERATOR_WIDTH
        region_size = config.clip.size
    if workdir and (workdir / "checkpoints").is_dir():
        with contextlib.suppress(FileNotFoundError, KeyError, TypeError, ValueError):  # `RunDirectory` reports these.
            stored_model = read_json(workdir / "config.json")["model"]
            width = stored_model["width"]
            region_size = stored_model.get("region_size", 0)
    region_size = config.model.region_size or region_size
    _log.info("The network has model.width=%d and model.region_size=%d.", width, region_size)
    return replace_values(config, {"model.width": width, "model.region_size": region_size})


def resolve_step_count(config: ConfigDict, segment_count: int) -> ConfigDict:
    """Chooses the length of pretraining, if `train.steps` and `train.epochs` are both 0.

    The length depends on `model.width` rather than on the device, so a resumed run keeps its schedule.

    Args:
        config: A pretraining config whose network size is resolved.
        segment_count: The number of training segments in one epoch.

    Returns:
        A copy of `config` with `train.steps` set, or `config` itself if it already has a length.
    """
    if config.train.steps or config.train.epochs:
        return config
    if config.model.width <= _CPU_WIDTH:
        sample_count = min(_CPU_EPOCHS * segment_count, _CPU_MAX_SAMPLES)
    else:
        sample_count = _ACCELERATOR_EPOCHS * segment_count
    step_count = math.ceil(max(sample_count, _MIN_SAMPLES) / config.train.batch_size)
    return replace_values(config, {"train.steps": step_count})


def resolve_learning_rate(config: ConfigDict) -> ConfigDict:
    """Returns a copy of `config` in which a learning rate of 0 is replaced by one that suits `model.width`."""
    learning_rate = config.optimizer.learning_rate or _LEARNING_RATE_TIMES_WIDTH / config.model.width
    return replace_values(config, {"optimizer.learning_rate": learning_rate})
