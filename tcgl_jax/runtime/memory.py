"""Accelerator memory: JAX's limit, and the peak usage of a compiled program."""

import jax

from tcgl_jax.runtime import devices

_JAX_DEFAULT_MEMORY_FRACTION = 0.75


def get_memory_limit_bytes() -> int | None:
    """Returns the number of bytes that JAX may allocate on each device, or None on a CPU."""
    if devices.is_compile_only():
        return int(_JAX_DEFAULT_MEMORY_FRACTION * devices.get_devices()[0].device_memory_bytes_limit)
    memory_stats = jax.local_devices()[0].memory_stats() or {}
    return memory_stats.get("bytes_limit")


def estimate_peak_bytes(compiled: jax.stages.Compiled) -> int:
    """Returns the per-device size of the arguments, outputs and temporary buffers of `compiled`, in bytes."""
    analysis = compiled.memory_analysis()
    assert analysis is not None
    # Outputs that alias donated arguments need no memory of their own.
    output_bytes = analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    return int(analysis.argument_size_in_bytes + output_bytes + analysis.temp_size_in_bytes)
