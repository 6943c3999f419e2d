"""Action recognition with a linear layer on the features of any encoder."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from tcgl_jax.losses.classification import classification_loss


class Classifier(nn.Module):
    """Dropout and a linear layer, trained by cross-entropy.

    Attributes:
        class_count: The number of classes.
        dropout: The dropout rate of the features.
        label_smoothing: The fraction of each target's probability that is spread uniformly over the classes.
    """

    class_count: int
    dropout: float
    label_smoothing: float

    def __call__(self, features: jax.Array, labels: jax.Array, train: bool) -> dict[str, jax.Array]:
        """Returns `compute_losses` of precomputed features. A subclass overrides this to compute the features."""
        return self.compute_losses(features, labels, train)

    @nn.compact
    def compute_losses(self, features: jax.Array, labels: jax.Array, train: bool) -> dict[str, jax.Array]:
        """Classifies a batch and scores the predictions.

        Args:
            features: Clip features [B, D].
            labels: Class indices [B].
            train: Whether to apply dropout.

        Returns:
            The scalars `loss` and `top1`, which is the accuracy from 0 to 1.
        """
        features = nn.Dropout(self.dropout, deterministic=not train)(features)
        # A zero kernel sends no random gradients into the pretrained layers during the first steps.
        logits = nn.Dense(self.class_count, kernel_init=nn.initializers.zeros, name="head")(features)
        return {
            "loss": classification_loss(logits, labels, self.label_smoothing),
            "top1": jnp.mean(logits.argmax(-1) == labels),
        }
