"""Selects the floating-point dtype of a network's computations. Trainable parameters are always float32."""

import jax.numpy as jnp
from numpy._core._multiarray_umath import __cpu_features__

from tcgl_jax.runtime import devices

# Major versions of NVIDIA's compute capability.
_MIN_CAPABILITY_FOR_BFLOAT16 = 8
_MIN_CAPABILITY_FOR_TENSOR_CORES = 7


def _get_fastest_dtype_name(is_memory_bound: bool) -> str:
    if devices.get_platform() == "cpu":
        return "bfloat16" if __cpu_features__.get("AVX512BF16") and not is_memory_bound else "float32"
    # AMD GPUs report a name such as "gfx942", and TPUs report no capability. Both support bfloat16.
    capability = str(getattr(devices.get_devices()[0], "compute_capability", ""))
    major_version = capability.partition(".")[0]
    if not major_version.isdigit() or int(major_version) >= _MIN_CAPABILITY_FOR_BFLOAT16:
        return "bfloat16"
    return "float16" if int(major_version) >= _MIN_CAPABILITY_FOR_TENSOR_CORES else "float32"


def resolve_compute_dtype(name: str, overflows_float16: bool = False, is_memory_bound: bool = False) -> jnp.dtype:
    """Resolves the `dtype` config value for the target device.

    Args:
        name: A dtype name, or "auto".
        overflows_float16: Whether the network's activations exceed the range of float16.
        is_memory_bound: Whether the network has so few channels that memory bandwidth limits its speed on a CPU,
            where bfloat16 then gives no speedup.

    Returns:
        The named dtype. For "auto", the 16-bit dtype that the device's matrix units support, or float32 if there is
        none that suits the network.
    """
    if name != "auto":
        return jnp.dtype(name)
    fastest_name = _get_fastest_dtype_name(is_memory_bound)
    if overflows_float16 and fastest_name == "float16":
        return jnp.dtype("float32")
    return jnp.dtype(fastest_name)
