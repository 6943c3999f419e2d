"""The image tower of SigLIP and of fixed-resolution SigLIP 2 (Zhai et al., 2023; Tschannen et al., 2025).

Layers are named as in the published weights. Shapes: B clips of T frames, each with P patches of size D.
"""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

from tcgl_jax.models.pretrained.tower import VisionTower
from tcgl_jax.models.pretrained.transformer import (
    Attention,
    Dense,
    MlpBlock,
    TransformerConfig,
    apply_transformer_layer,
    extract_patches,
    layer_norm,
)


class _AttentionPoolingHead(nn.Module):
    """Pools patches [..., P, D] into [..., D] by attention from a learned query, the probe."""

    config: TransformerConfig

    @nn.compact
    def __call__(self, patches: jax.Array) -> jax.Array:
        probe = self.param("probe", nn.initializers.zeros, (1, 1, self.config.width))
        x = Attention(self.config, name="attention")(jnp.broadcast_to(probe, patches[..., :1, :].shape), patches)
        x += MlpBlock(self.config, name="mlp")(layer_norm(x, self.config, "layernorm"))
        return x[..., 0, :]


class SigLIPImageTower(VisionTower):
    """A vision transformer that embeds each frame independently.

    Attributes:
        config: The transformer's hyperparameters.
        patch_size: The side of a patch, in pixels.
    """

    config: TransformerConfig
    patch_size: int

    @property
    def block_count(self) -> int:
        """The number of transformer layers."""
        return self.config.num_layers

    @property
    def compute_dtype(self) -> DTypeLike:
        """The dtype of the operands of matrix multiplications."""
        return self.config.dtype

    def apply_stem(self, pixels: jax.Array) -> jax.Array:
        """Maps `pixels` [B, T, H, W, 3] to patch embeddings [B, T, P, D]."""
        patches = extract_patches(pixels, self.patch_size)
        x = Dense(self.config.width, self.config.dtype, name="patch_embedding")(patches)
        return x + self.param("position_embedding", nn.initializers.zeros, x.shape[-2:])

    def apply_block(self, index: int, x: jax.Array) -> jax.Array:
        """Applies the transformer layer at `index` to `x` [B, T, P, D]."""
        return apply_transformer_layer(self, index, x, self.config)

    def apply_head(self, x: jax.Array) -> dict[str, jax.Array]:
        """Pools `x` [B, T, P, D] into `features` [B, T, D]."""
        x = layer_norm(x, self.config, "post_layernorm")
        return {"features": _AttentionPoolingHead(self.config, name="head")(x)}
