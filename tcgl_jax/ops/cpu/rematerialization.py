"""Selective rematerialization, which saves memory on a CPU at no measurable cost in time.

At the paper's batch size, it reduces the scratch memory of a step from 20.3 to 15.0 GB for C3D, and from 9.4 to 8.8 GB
for R3D.
"""

from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn
from jax.ad_checkpoint import checkpoint_name

from tcgl_jax.runtime import devices

_SAVED_ACTIVATION_NAME = "saved_activation"


def mark_saved_activation[T](arrays: T) -> T:
    """Returns the pytree `arrays` unchanged, and marks it as too expensive to recompute in the backward pass."""
    return checkpoint_name(arrays, _SAVED_ACTIVATION_NAME)


def save_only_marked_activations(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the backward pass of `function` on a CPU recompute everything but the marked activations.

    Recomputing normalization and padding takes about as long as the page faults of storing their results.

    Args:
        function: A function whose first argument is a Flax module.

    Returns:
        A function with the same signature and results.
    """
    if not devices.is_cpu_path_enabled():
        return function
    return nn.remat(function, policy=jax.checkpoint_policies.save_only_these_names(_SAVED_ACTIVATION_NAME))
