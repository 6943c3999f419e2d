"""X-CLIP (Ni et al., 2022): the video tower and the video-specific prompt generator.

Layers are named as in the published weights. Shapes: B clips of T frames, each with P patches. L texts. D is the size
of the joint video and text embedding.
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
    TransformerLayer,
    apply_transformer_layer,
    extract_patches,
    layer_norm,
)


class XCLIPVideoTower(VisionTower):
    """X-CLIP's video encoder. The features of each frame depend on the whole clip.

    Attributes:
        frame_config: The hyperparameters of the cross-frame communication transformer.
        integration_config: The hyperparameters of the multi-frame integration transformer (MIT).
        patch_size: The side of a patch, in pixels.
    """

    frame_config: TransformerConfig
    integration_config: TransformerConfig
    patch_size: int

    @property
    def block_count(self) -> int:
        """The number of layers in the cross-frame communication transformer."""
        return self.frame_config.num_layers

    @property
    def compute_dtype(self) -> DTypeLike:
        """The dtype of the operands of matrix multiplications."""
        return self.frame_config.dtype

    def apply_stem(self, pixels: jax.Array) -> jax.Array:
        """Maps `pixels` [B, T, H, W, 3] to tokens [B, T, 1 + P, width]: a class token, and then the patches."""
        config = self.frame_config
        patches = extract_patches(pixels, self.patch_size)
        x = Dense(config.width, config.dtype, use_bias=False, name="patch_embedding")(patches)
        class_token = self.param("class_embedding", nn.initializers.zeros, (config.width,))
        x = jnp.concatenate([jnp.broadcast_to(class_token, x[:, :, :1].shape), x], 2)
        x += self.param("position_embedding", nn.initializers.zeros, x.shape[-2:])
        return layer_norm(x, config, "pre_layernorm")

    def apply_block(self, index: int, x: jax.Array) -> jax.Array:
        """Applies the cross-frame layer at `index` to `x` [B, T, 1 + P, width]."""
        class_token_only = self.first_block is not None and index == self.block_count - 1
        return apply_transformer_layer(
            self, index, x, self.frame_config, use_message_tokens=True, class_token_only=class_token_only
        )

    def apply_head(self, x: jax.Array) -> dict[str, jax.Array]:
        """Integrates the class tokens of all frames.

        Args:
            x: The tokens from the last block.

        Returns:
            `features` [B, T, D], and the `context` [B, P, D] for `PromptGenerator`. If `first_block` is set there is no
            context, because fine-tuned features are no longer aligned with text embeddings.
        """
        config = self.frame_config
        embedding_size = self.integration_config.width
        class_tokens = layer_norm(x[:, :, 0], config, "post_layernorm")
        frame_features = Dense(embedding_size, use_bias=False, name="visual_projection")(class_tokens)

        position_shape = (1, x.shape[1], embedding_size)
        y = frame_features + self.param("mit_position_embedding", nn.initializers.zeros, position_shape)
        for index in range(self.integration_config.num_layers):
            y = TransformerLayer(self.integration_config, name=f"mit_layers_{index}")(y)
        features = frame_features + y
        if self.first_block is not None:
            return {"features": features}

        context = layer_norm(x[:, :, 1:], config, "prompts_visual_layernorm").mean(1)
        context @= self.param("prompts_visual_projection", nn.initializers.zeros, (config.width, embedding_size))
        return {"features": features, "context": context}


class _PromptLayer(nn.Module):
    """Cross-attention from text embeddings [L, D] to a clip's context [P, D], followed by an MLP."""

    config: TransformerConfig

    @nn.compact
    def __call__(self, x: jax.Array, context: jax.Array) -> jax.Array:
        config = self.config
        x += Attention(config, use_qkv_bias=False, name="cross_attn")(layer_norm(x, config, "norm1"), context)
        return x + MlpBlock(config, name="mlp")(layer_norm(x, config, "norm3"))


class PromptGenerator(nn.Module):
    """Conditions text embeddings on a clip, which X-CLIP calls video-specific prompting.

    Attributes:
        config: The hyperparameters of its cross-attention layers.
    """

    config: TransformerConfig

    @nn.compact
    def __call__(self, text_embeddings: jax.Array, context: jax.Array) -> jax.Array:
        """Returns `text_embeddings` [L, D] plus prompts that are computed from one clip's `context` [P, D]."""
        context = layer_norm(context, self.config, "layernorm")
        prompts = text_embeddings
        for index in range(self.config.num_layers):
            prompts = _PromptLayer(self.config, name=f"decoder_{index}")(prompts, context)
        return text_embeddings + self.param("alpha", nn.initializers.zeros, (self.config.width,)) * prompts
