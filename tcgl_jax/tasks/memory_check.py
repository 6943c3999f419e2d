"""Checks that a training step fits in accelerator memory, before any video is read."""

import logging
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
from ml_collections import ConfigDict

from tcgl_jax.config.loading import replace_values
from tcgl_jax.errors import UserError
from tcgl_jax.runtime import devices, hosts, memory
from tcgl_jax.runtime.compilation import compile_without_autotuning

_log = logging.getLogger(__name__)

LowerStepFn = Callable[[ConfigDict], jax.stages.Lowered]

# The remainder is for prefetched batches, and for convolution workspaces, whose size only autotuning determines.
_USABLE_MEMORY_FRACTION = 0.85


class MemoryFit(NamedTuple):
    """A config whose training step fits in memory.

    Attributes:
        config: The config, with `train.rematerialise` enabled if the step needs that.
        compiled_step: The compiled step, or None if the device has no memory limit to check.
    """

    config: ConfigDict
    compiled_step: jax.stages.Compiled | None


def _compile_step(config: ConfigDict, lower_step: LowerStepFn) -> tuple[jax.stages.Compiled | None, float]:
    """Returns the compiled step and its peak memory in bytes, or None and infinity if it is too large to compile."""
    try:
        compiled_step = compile_without_autotuning(lower_step(config))
        return compiled_step, memory.estimate_peak_bytes(compiled_step)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None, math.inf  # The TPU compiler rejects a program that does not fit.


def _find_fitting_batch_size(
    config: ConfigDict, lower_step: LowerStepFn, peak_bytes: float, usable_bytes: float
) -> int:
    """Returns a batch size whose step fits in `usable_bytes`, or 0. The step of `config` takes `peak_bytes`."""
    batch_size = int(config.train.batch_size)
    batch_multiple = len(devices.get_devices()) * config.train.accumulation
    while peak_bytes > usable_bytes:
        scale = usable_bytes / peak_bytes if math.isfinite(peak_bytes) else 0.5
        batch_size = int(batch_size * scale) // batch_multiple * batch_multiple
        if not batch_size:
            break
        _, peak_bytes = _compile_step(replace_values(config, {"train.batch_size": batch_size}), lower_step)
    return batch_size


def _suggest_remedy(train_config: ConfigDict, fitting_batch_size: int) -> str:
    """Returns the flags that make the step fit, given a batch size that fits or 0 if none does."""
    if not fitting_batch_size:
        return "No batch size fits: lower clip.size, clip.frames or model.width."
    remedy = f"--config.train.batch_size={fitting_batch_size} fits."
    per_device_batch_size = train_config.batch_size // len(devices.get_devices())
    min_accumulation = math.ceil(train_config.batch_size * train_config.accumulation / fitting_batch_size)
    for accumulation in range(min_accumulation, per_device_batch_size):
        if per_device_batch_size % accumulation == 0:
            return (
                f"{remedy} Or keep the batch size, and accumulate gradients: "
                f"--config.train.accumulation={accumulation}."
            )
    return remedy


def fit_to_memory(config: ConfigDict, lower_step: LowerStepFn) -> MemoryFit:
    """Compiles the training step to check its memory use, and enables rematerialization if it is needed.

    On a CPU, nothing is checked.

    Args:
        config: The resolved config.
        lower_step: Returns the lowered training step of a config.

    Returns:
        The config to train with, and its compiled step.

    Raises:
        UserError: If the step does not fit even with rematerialization. The message gives a batch size that fits.
    """
    limit_bytes = memory.get_memory_limit_bytes()
    if limit_bytes is None:
        return MemoryFit(config, None)
    usable_bytes = _USABLE_MEMORY_FRACTION * limit_bytes
    device_kind = devices.get_devices()[0].device_kind
    _log.info("Checking that a training step fits in the usable %.1f GB of each %s.", usable_bytes / 1e9, device_kind)
    compiled_step, peak_bytes = _compile_step(config, lower_step)
    if hosts.is_true_on_any_host(peak_bytes > usable_bytes) and not config.train.rematerialise:
        _log.info("The step does not fit, so train.rematerialise is now enabled. This does not change the results.")
        config = replace_values(config, {"train.rematerialise": True})
        compiled_step, peak_bytes = _compile_step(config, lower_step)
    if hosts.is_true_on_all_hosts(peak_bytes <= usable_bytes):
        return MemoryFit(config, compiled_step)

    remedy = _suggest_remedy(config.train, _find_fitting_batch_size(config, lower_step, peak_bytes, usable_bytes))
    required_memory = f"{peak_bytes / 1e9:.1f} GB" if math.isfinite(peak_bytes) else "too much"
    raise UserError(
        f"A step of {config.train.batch_size} videos needs {required_memory} of each {device_kind}'s memory, even "
        f"with train.rematerialise, but only {usable_bytes / 1e9:.1f} GB is usable. {remedy}"
    )
