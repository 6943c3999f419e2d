"""Dynamic loss scaling for float16 (Micikevicius et al., 2018), with Flax's `DynamicScale`.

Small gradients underflow in float16 unless the loss is multiplied by a scale before the backward pass. The scale is
stored in a checkpoint's metadata rather than with its arrays, so a run can resume with a different dtype.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.training.dynamic_scale import DynamicScale

# Kernel gradients also pass through float16, so a higher initial scale would overflow in the first steps.
_INITIAL_SCALE = 2.0**12
_MIN_SCALE = 1.0
_FINITE_STEPS_PER_DOUBLING = 200


def create_dynamic_scale(model: nn.Module, step: int = 0, metadata: Mapping[str, Any] = {}) -> DynamicScale | None:
    """Creates the loss scale for a new or resumed run.

    Args:
        model: The model to train. Its `dtype` attribute, if it has one, is its compute dtype.
        step: The step of the checkpoint to resume from.
        metadata: That checkpoint's metadata, which includes the result of `serialize_dynamic_scale`.

    Returns:
        The loss scale, or None unless `model` computes in float16.
    """
    if getattr(model, "dtype", None) != jnp.float16:
        return None
    # Older checkpoints have no counter, because their scale doubled at every multiple of the interval.
    finite_step_count = metadata.get("loss_scale_finite_steps", step % _FINITE_STEPS_PER_DOUBLING)
    return DynamicScale(
        scale=np.float32(metadata.get("loss_scale", _INITIAL_SCALE)),  # type: ignore[arg-type]
        fin_steps=np.int32(finite_step_count),  # type: ignore[arg-type]
        growth_interval=_FINITE_STEPS_PER_DOUBLING - 1,  # Flax doubles the scale in the step after this many.
        minimum_scale=_MIN_SCALE,
    )


def serialize_dynamic_scale(dynamic_scale: DynamicScale | None) -> dict[str, float]:
    """Returns the checkpoint metadata for `dynamic_scale`, which is empty for None."""
    if dynamic_scale is None:
        return {}
    return {"loss_scale": float(dynamic_scale.scale), "loss_scale_finite_steps": int(dynamic_scale.fin_steps)}
