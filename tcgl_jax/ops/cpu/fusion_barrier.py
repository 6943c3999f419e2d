"""An optimization barrier that applies only on a CPU."""

import jax

from tcgl_jax.runtime import devices


def prevent_cpu_fusion[T](arrays: T) -> T:
    """Returns the pytree `arrays` unchanged, and on a CPU stops XLA from fusing their producers with their consumers.

    A fused producer is recomputed for every consumer, and may prevent vectorization. Without the barriers in its
    preprocessing, the default encoder takes 1.4 times as long to embed a clip. On an accelerator a barrier would only
    add a pass over memory.
    """
    return jax.lax.optimization_barrier(arrays) if devices.is_cpu_path_enabled() else arrays
