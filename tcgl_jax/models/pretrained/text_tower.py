"""The text towers of X-CLIP and SigLIP. Shapes: L texts, padded to N tokens."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from flax import linen as nn

from tcgl_jax.models.pretrained.transformer import Dense, TransformerConfig, TransformerLayer, layer_norm

# Padding to a multiple of this limits the number of shapes to compile for.
_PADDING_MULTIPLE = 8


class _TextHead(nn.Module):
    """Maps tokens [L, N, width] to embeddings [L, features], from each text's token at `readout_indices` [L]."""

    config: TransformerConfig
    features: int
    use_bias: bool

    @nn.compact
    def __call__(self, x: jax.Array, readout_indices: jax.Array) -> jax.Array:
        readout_tokens = layer_norm(x[jnp.arange(len(x)), readout_indices], self.config, "final_layer_norm")
        return Dense(self.features, use_bias=self.use_bias, name="head")(readout_tokens)


@dataclasses.dataclass(frozen=True)
class TextTower:
    """A text transformer as separate modules, so that a caller can load and run one layer at a time.

    Attributes:
        config: The transformer's hyperparameters.
        max_length: The maximum number of tokens in a text.
        features: The size of a text embedding.
        causal: True for X-CLIP, whose attention is causal and whose embedding is read from a text's last token. False
            for SigLIP, whose embedding is read from the last position after padding to `max_length`.
    """

    config: TransformerConfig
    max_length: int
    features: int
    causal: bool

    @property
    def layer(self) -> nn.Module:
        """The module to apply with the parameters of each transformer layer in turn."""
        return TransformerLayer(self.config, self.causal)

    @property
    def head(self) -> nn.Module:
        """The module that maps the last layer's tokens and the readout indices to embeddings [L, features]."""
        return _TextHead(self.config, self.features, use_bias=not self.causal)

    def get_padded_layout(self, token_counts: list[int]) -> tuple[int, list[int]]:
        """Determines how to pad a batch of texts.

        Args:
            token_counts: The number of tokens in each text.

        Returns:
            The length N to pad all texts to, and the index of the token from which each text's embedding is read.
        """
        if not self.causal:
            return self.max_length, [self.max_length - 1] * len(token_counts)
        padded_length = math.ceil(max(token_counts) / _PADDING_MULTIPLE) * _PADDING_MULTIPLE
        return min(self.max_length, padded_length), [count - 1 for count in token_counts]
