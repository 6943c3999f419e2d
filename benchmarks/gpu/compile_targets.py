"""GPU targets for ahead-of-time compilation, which needs JAX's CUDA plugin and `ptxas` but no GPU or driver."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from tcgl_jax.errors import UserError

# `make gpu-compiler` installs the plugin outside `sys.path`, or JAX would probe for a driver in every process.
_PLUGIN_DIRECTORY = Path(sys.prefix, "gpu-compiler")


class GpuSpec(NamedTuple):
    """The hardware properties that XLA's compiler needs. An SM is a streaming multiprocessor.

    Attributes:
        name: The product name.
        compute_capability: The major and minor CUDA compute capability.
        sm_count: The number of SMs.
        threads_per_sm: The maximum number of resident threads in an SM.
        fpus_per_sm: The number of float32 units in an SM.
        shared_memory_kb: The shared memory of an SM.
        l2_cache_mb: The size of the L2 cache.
        clock_ghz: The boost clock rate.
        bandwidth_gb_per_second: The memory bandwidth.
        memory_bytes: The size of the device memory.
    """

    name: str
    compute_capability: tuple[int, int]
    sm_count: int
    threads_per_sm: int
    fpus_per_sm: int
    shared_memory_kb: int
    l2_cache_mb: int
    clock_ghz: float
    bandwidth_gb_per_second: int
    memory_bytes: int


GPU_SPECS = {
    "t4": GpuSpec("Tesla T4", (7, 5), 40, 1024, 64, 64, 4, 1.59, 320, 15_835_660_288),
    "a100": GpuSpec("NVIDIA A100-SXM4-40GB", (8, 0), 108, 2048, 64, 163, 40, 1.41, 1555, 42_298_834_944),
    "h100": GpuSpec("NVIDIA H100 80GB HBM3", (9, 0), 132, 2048, 128, 227, 50, 1.98, 3352, 84_942_979_072),
}


def _format_target_config(spec: GpuSpec) -> str:
    """Returns XLA's `GpuTargetConfigProto` for `spec`, in the protobuf text format."""
    major, minor = spec.compute_capability
    fields = {
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} }}",
        "core_count": spec.sm_count,
        "threads_per_core_limit": spec.threads_per_sm,
        "fpus_per_core": spec.fpus_per_sm,
        "shared_memory_per_core": spec.shared_memory_kb << 10,
        "shared_memory_per_block_optin": spec.shared_memory_kb << 10,
        "l2_cache_size": spec.l2_cache_mb << 20,
        "clock_rate_ghz": spec.clock_ghz,
        "memory_bandwidth": spec.bandwidth_gb_per_second * 10**9,
        "device_memory_size": spec.memory_bytes,
        # These limits are the same on every GPU in `GPU_SPECS`.
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "shared_memory_per_block": 48 << 10,
        "registers_per_core_limit": 1 << 16,
        "registers_per_block_limit": 1 << 16,
        "block_dim_limit_x": (1 << 31) - 1,
        "block_dim_limit_y": (1 << 16) - 1,
        "block_dim_limit_z": (1 << 16) - 1,
    }
    device_info = " ".join(f"{name}: {value}" for name, value in fields.items())
    return (
        f'gpu_device_info {{ {device_info} }} device_description_str: "{spec.name}" '
        'platform_name: "CUDA" dnn_version_info { major: 9 minor: 12 }'
    )


def create_compile_only_devices(gpu_name: str, device_count: int) -> list[Any]:
    """Creates JAX devices that support compilation but not execution. Call it before importing JAX.

    Args:
        gpu_name: A key of `GPU_SPECS`.
        device_count: The number of GPUs, all in one host.

    Returns:
        The devices.

    Raises:
        UserError: If JAX's CUDA plugin is not installed.
    """
    sys.path.append(str(_PLUGIN_DIRECTORY))
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        raise UserError("Compiling for a GPU requires JAX's CUDA plugin. Run `make gpu-compiler`.")
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax
    from jax.experimental import topologies

    jax.config.update("jax_enable_compilation_cache", False)  # Loading a cache entry requires a GPU.
    jax.devices()  # Registers the plugin.
    target_config = _format_target_config(GPU_SPECS[gpu_name])
    topology = topologies.get_topology_desc(
        gpu_name, "cuda", target_config=target_config, topology=f"1x1x{device_count}"
    )
    return list(topology.devices)
