"""Fuses two views of a clip into one embedding: the backbone's features and the projected histogram descriptor."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from tcgl_jax.models.histograms import DESCRIPTOR_SIZE
from tcgl_jax.models.normalization import Mode


class ViewFusion(nn.Module):
    """Concatenates standardized backbone features with a linear projection of the histogram descriptor.

    All its variables are in `batch_stats`, so no gradient updates them. Pretraining sets `projection`, `offset` and
    `network_weight` before its first step.

    Attributes:
        histogram_features: The size of the projected descriptor.
    """

    histogram_features: int

    def setup(self) -> None:
        """Defines the variables. The projection is random until it is fitted."""

        def initialize_projection() -> jax.Array:
            return jax.random.normal(self.make_rng("params"), (DESCRIPTOR_SIZE, self.histogram_features))

        self.norm = nn.BatchNorm(momentum=0.9, use_bias=False, use_scale=False)
        self.projection = self.variable("batch_stats", "projection", initialize_projection)
        self.offset = self.variable("batch_stats", "offset", jnp.zeros, (self.histogram_features,))
        self.network_weight = self.variable("batch_stats", "network_weight", jnp.ones, ())

    def standardize(self, network_features: jax.Array, mode: Mode) -> jax.Array:
        """Standardizes each channel of `network_features` [..., D]. `Mode.TRAIN` updates the running statistics."""
        return self.norm(network_features, use_running_average=mode is not Mode.TRAIN)

    def __call__(self, network_features: jax.Array, descriptors: jax.Array, mode: Mode) -> jax.Array:
        """Maps `network_features` [N, D] and `descriptors` [N, DESCRIPTOR_SIZE] to [N, D + histogram_features]."""
        # `network_weight` is the ratio of the two views' norms, so it does not depend on their sizes.
        scale = self.network_weight.value * (self.histogram_features / network_features.shape[-1]) ** 0.5
        histogram_view = jnp.matmul(descriptors, self.projection.value, precision="highest") - self.offset.value
        return jnp.concatenate([scale * self.standardize(network_features, mode), histogram_view], -1)
