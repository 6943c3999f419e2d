"""The target devices. All hardware-dependent code queries this module instead of JAX."""

import os
from collections.abc import Sequence
from typing import Any

import jax

# If this variable is 1, a CPU runs the accelerator implementations. That is slow, and is meant for testing them.
ACCELERATOR_PATH_ENV_VAR = "TCGL_ACCELERATOR_PATH"

_compile_only_devices: list[Any] = []

# By default JAX preallocates 75% of every GPU when its backend initializes, which any module here may trigger.
# Preallocation is therefore disabled at import, and only training enables it.
_PREALLOCATE_ENV_VAR = "XLA_PYTHON_CLIENT_PREALLOCATE"
_IS_PREALLOCATION_SET_BY_USER = _PREALLOCATE_ENV_VAR in os.environ
os.environ.setdefault(_PREALLOCATE_ENV_VAR, "false")


def enable_memory_preallocation() -> None:
    """Enables GPU memory preallocation, unless the user has set `XLA_PYTHON_CLIENT_PREALLOCATE`.

    A train step needs one contiguous temporary buffer, whose allocation can fail if GPU memory is fragmented.
    Call this function before the JAX backend initializes.
    """
    if not _IS_PREALLOCATION_SET_BY_USER:
        os.environ[_PREALLOCATE_ENV_VAR] = "true"


def set_compile_only_devices(devices: Sequence[Any]) -> None:
    """Targets `devices` from `jax.experimental.topologies`, which cannot execute code. Call it before any tracing."""
    _compile_only_devices[:] = devices


def is_compile_only() -> bool:
    """Returns whether the target devices come from `set_compile_only_devices`."""
    return bool(_compile_only_devices)


def get_devices() -> list[Any]:
    """Returns the target devices of all hosts."""
    return _compile_only_devices or jax.devices()


def get_platform() -> str:
    """Returns the platform of the target devices: "cpu", "gpu" or "tpu"."""
    return str(get_devices()[0].platform)


def is_cpu_path_enabled() -> bool:
    """Returns whether to use the CPU-optimized implementations rather than the accelerator ones."""
    return get_platform() == "cpu" and os.environ.get(ACCELERATOR_PATH_ENV_VAR) != "1"
