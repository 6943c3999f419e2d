"""XLA compiler options for each platform, and `jax.jit` wrappers that apply them."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from tcgl_jax.runtime import devices
from tcgl_jax.runtime.allocator import release_freed_memory

# For functions that run only once, such as initialization, where optimization takes longer than execution.
FAST_COMPILE_OPTIONS = {"xla_backend_optimization_level": 0}

_LARGE_COMPILATION_SECONDS = 1


def get_compiler_options() -> dict[str, str | int]:
    """Returns the XLA options for compiling a convolutional or transformer network on the target platform."""
    if devices.get_platform() == "gpu":
        return {
            # XLA defaults to channels-first for 3D convolutions, so cuDNN would transpose every tensor core operand.
            "xla_gpu_force_conv_nhwc": True,
            # JAX 0.12 enables this fusion. It adds 12 GB of memory traffic and 1.4 GB of peak memory to a train step.
            "xla_gpu_experimental_enable_conv_fusion": False,
            # XLA rematerializes when memory use exceeds this percentage of 80% of the GPU's memory.
            # The default of 95 puts that threshold above JAX's memory limit.
            "xla_gpu_memory_limit_slop_factor": 68,
        }
    if devices.get_platform() != "cpu":
        return {}
    if not devices.is_cpu_path_enabled():
        # The accelerator path is being tested on a CPU, which computes 16-bit values in float32.
        # With excess precision it would skip the rounding that an accelerator performs.
        return {"xla_allow_excess_precision": False}
    # Together, these options save about 15% of the CPU time of the default `pretrain` step.
    return {
        # This pass removes the optimization barriers that separate a convolution's stages and enforce `jax.remat`.
        "xla_disable_hlo_passes": "cse_barrier_expander",
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        # In bits. XLA falls back to the widest vectors that the processor supports.
        "xla_cpu_prefer_vector_width": 512,
        # Higher levels take up to twice as long to compile, and their kernels are no faster.
        "xla_backend_optimization_level": 1,
    }


@functools.cache
def _register_memory_release_listener() -> None:
    """Releases freed heap memory after each large compilation. Repeated calls have no effect.

    The compiler leaves about 0.5 GB of freed blocks that are too small for a step's temporary buffer to reuse.
    """

    def on_duration_event(event: str, duration_secs: float, **_: str | int) -> None:
        if event.endswith("backend_compile_duration") and duration_secs > _LARGE_COMPILATION_SECONDS:
            release_freed_memory()

    jax.monitoring.register_event_duration_secs_listener(on_duration_event)


class NetworkJit:
    """`jax.jit` with the options of `get_compiler_options`, for a network that is called many times.

    Args:
        function: The function to compile.
        **jit_options: Further arguments for `jax.jit`.
    """

    def __init__(self, function: Callable[..., Any], **jit_options: Any) -> None:
        _register_memory_release_listener()
        self._function = function
        self._jitted_function = jax.jit(function, compiler_options=get_compiler_options(), **jit_options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the compiled function, or the original function if an outer transformation is tracing the call."""
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((args, kwargs)))
        if is_traced:  # JAX accepts compiler options only on the outermost `jax.jit`.
            return self._function(*args, **kwargs)
        return self._jitted_function(*args, **kwargs)

    def lower(self, *args: Any) -> jax.stages.Lowered:
        """Lowers the function for `args`, which may be abstract, without compiling it."""
        return self._jitted_function.lower(*args)


@functools.cache
def get_shared_jit(function: Callable[..., Any], static_arg_count: int) -> NetworkJit:
    """Returns a cached `NetworkJit`, so that all callers of `function` share its compilations.

    Args:
        function: A module-level function.
        static_arg_count: The number of leading arguments that are static, such as a network's architecture.

    Returns:
        The same `NetworkJit` for every call with these arguments.
    """
    return NetworkJit(function, static_argnums=range(static_arg_count))


def compile_in_background(lowered: jax.stages.Lowered) -> Future[jax.stages.Compiled]:
    """Compiles `lowered` in a thread and returns the future. XLA releases the GIL, so the caller keeps running."""
    executor = ThreadPoolExecutor(1)
    future = executor.submit(lowered.compile)
    executor.shutdown(wait=False)
    return future


def compile_without_autotuning(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """Compiles `lowered` for inspection. It runs no kernel, so it needs no device memory and no physical GPU."""
    if devices.get_platform() != "gpu":
        return lowered.compile()
    # Triton matrix multiplications cannot be compiled without autotuning.
    return lowered.compile({"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False})
