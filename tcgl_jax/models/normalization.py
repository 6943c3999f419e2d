"""Batch normalization with PyTorch's default epsilon and momentum, which the published networks use."""

import enum

import jax
import jax.numpy as jnp
from flax import linen as nn

from tcgl_jax.ops.cpu.rematerialization import mark_saved_activation

_EPSILON = 1e-5
_RUNNING_AVERAGE_RATE = 0.1


class Mode(enum.Enum):
    """Selects the statistics that batch normalization uses.

    Attributes:
        EVAL: Normalizes with the running statistics.
        TRAIN: Normalizes with the statistics of the batch, and updates the running statistics.
        TRAIN_FROZEN_STATISTICS: Normalizes with the statistics of the batch, and does not update the running ones.
    """

    EVAL = enum.auto()
    TRAIN = enum.auto()
    TRAIN_FROZEN_STATISTICS = enum.auto()


class BatchNorm(nn.Module):
    """Batch normalization over all axes but the last, across the global batch of all devices.

    It has the variables of `nn.BatchNorm`, but folds them into one scale and one offset, so that no centered copy of
    the input is computed or saved for the backward pass.
    """

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        """Normalizes `x` [..., C], and returns float32."""
        x = x.astype(jnp.float32)
        feature_shape = x.shape[-1:]
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, feature_shape)
        running_variance = self.variable("batch_stats", "var", jnp.ones, feature_shape)
        if mode is Mode.EVAL:
            mean, variance = running_mean.value, running_variance.value
        else:
            batch_axes = tuple(range(x.ndim - 1))
            mean, mean_square = mark_saved_activation((x.mean(batch_axes), (x * x).mean(batch_axes)))
            variance = jnp.maximum(mean_square - mean**2, 0)
        if mode is Mode.TRAIN and not self.is_initializing():
            running_mean.value += _RUNNING_AVERAGE_RATE * (mean - running_mean.value)
            running_variance.value += _RUNNING_AVERAGE_RATE * (variance - running_variance.value)
        scale = self.param("scale", nn.initializers.ones, feature_shape) * jax.lax.rsqrt(variance + _EPSILON)
        offset = self.param("bias", nn.initializers.zeros, feature_shape) - mean * scale
        return x * scale + offset


def batch_norm(x: jax.Array, mode: Mode, name: str) -> jax.Array:
    """Applies `BatchNorm` to `x` [..., C] as the submodule `name` of the calling compact module. Returns float32."""
    return BatchNorm(name=name)(x, mode)


def batch_norm_relu(x: jax.Array, mode: Mode, name: str) -> jax.Array:
    """Applies `batch_norm` and a ReLU to `x` [..., C], and returns the dtype of `x`."""
    # The cast comes last. XLA would store a 16-bit gradient between the two operations, but fuses a float32 one.
    return nn.relu(batch_norm(x, mode, name)).astype(x.dtype)
