"""The transformer layers of X-CLIP and SigLIP. Parameter names and layouts are those of the published weights.

All parameters are initialized to zero, since they are always loaded from a file.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

from tcgl_jax.ops.cpu.mixed_precision import mixed_precision_einsum

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "gelu_pytorch_tanh": jax.nn.gelu,
}


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    """The hyperparameters of a stack of transformer layers.

    Attributes:
        width: The size of a token.
        num_layers: The number of layers.
        num_heads: The number of attention heads.
        mlp_width: The hidden size of the MLP.
        dtype: The dtype to which the operands of matrix multiplications are rounded. Results are float32.
        activation: The MLP's activation, under its Hugging Face name.
        epsilon: The epsilon of layer normalization.

    Raises:
        ValueError: If `activation` is not supported.
    """

    width: int
    num_layers: int
    num_heads: int
    mlp_width: int
    dtype: DTypeLike
    activation: str = "quick_gelu"
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        if self.activation not in _ACTIVATIONS:
            raise ValueError(f"the activation must be {' or '.join(_ACTIVATIONS)}, got {self.activation!r}")


def layer_norm(x: jax.Array, config: TransformerConfig, name: str) -> jax.Array:
    """Applies layer normalization to `x` [..., D], as the submodule `name` of the calling compact module."""
    return nn.LayerNorm(config.epsilon, use_fast_variance=False, name=name)(x)


def extract_patches(pixels: jax.Array, patch_size: int) -> jax.Array:
    """Splits images into non-overlapping square patches.

    Args:
        pixels: Images [..., H, W, 3].
        patch_size: The side of a patch, in pixels. It must divide H and W.

    Returns:
        Patches [..., P, 3 * patch_size**2], flattened as (channel, row, column) like a PyTorch convolution kernel.
    """
    *batch_shape, height, width, _ = pixels.shape
    patches = pixels.reshape(-1, height // patch_size, patch_size, width // patch_size, patch_size, 3)
    return patches.transpose(0, 1, 3, 5, 2, 4).reshape(*batch_shape, -1, 3 * patch_size**2)


class Dense(nn.Module):
    """A linear layer with PyTorch's kernel layout [outputs, inputs], so that loading it needs no transpose.

    Attributes:
        features: The output size.
        dtype: The dtype to which the input and the kernel are rounded.
        use_bias: Whether to add a bias.
    """

    features: int
    dtype: DTypeLike = jnp.float32
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps `x` [..., D] to float32 [..., features]."""
        kernel = self.param("kernel", nn.initializers.zeros, (self.features, x.shape[-1]))
        y = mixed_precision_einsum("ni,oi->no", x.reshape(-1, x.shape[-1]), kernel, self.dtype)
        y = y.reshape(*x.shape[:-1], -1)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,))
        return y


class Attention(nn.Module):
    """Multi-head dot-product attention.

    Attributes:
        config: The transformer's hyperparameters.
        causal: Whether a token attends only to itself and to earlier tokens.
        use_qkv_bias: Whether the query, key and value projections have a bias.
    """

    config: TransformerConfig
    causal: bool = False
    use_qkv_bias: bool = True

    @nn.compact
    def __call__(self, x: jax.Array, memory: jax.Array) -> jax.Array:
        """Attends from `x` [..., Q, D] to `memory` [..., K, D], and returns [..., Q, D]."""
        width = x.shape[-1]
        num_heads, dtype = self.config.num_heads, self.config.dtype

        def project_to_heads(tokens: jax.Array, name: str) -> jax.Array:
            # Heads are merged into the batch axis, because on a CPU an einsum with more batch axes runs in float32.
            heads = Dense(width, dtype, self.use_qkv_bias, name=name)(tokens)
            heads = heads.reshape(-1, tokens.shape[-2], num_heads, width // num_heads).swapaxes(1, 2)
            return heads.reshape(-1, *heads.shape[2:])

        q = project_to_heads(x, "q_proj")
        k = project_to_heads(memory, "k_proj")
        v = project_to_heads(memory, "v_proj")
        logits = mixed_precision_einsum("bqd,bkd->bqk", q * q.shape[-1] ** -0.5, k, dtype)
        if self.causal:
            logits = jnp.where(jnp.tri(x.shape[-2], dtype=bool), logits, -jnp.inf)
        y = mixed_precision_einsum("bqk,bkd->bqd", jax.nn.softmax(logits), v, dtype)
        y = y.reshape(-1, num_heads, *y.shape[1:]).swapaxes(1, 2)
        return Dense(width, dtype, name="out_proj")(y.reshape(x.shape))


class MlpBlock(nn.Module):
    """The two-layer feed-forward network of a transformer layer.

    Attributes:
        config: The transformer's hyperparameters.
    """

    config: TransformerConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps `x` [..., D] to [..., D]."""
        activation = _ACTIVATIONS[self.config.activation]
        hidden = activation(Dense(self.config.mlp_width, self.config.dtype, name="fc1")(x))
        return Dense(x.shape[-1], self.config.dtype, name="fc2")(hidden)


class TransformerLayer(nn.Module):
    """A pre-norm transformer layer.

    Attributes:
        config: The transformer's hyperparameters.
        causal: Whether self-attention is causal.
        use_message_tokens: Whether to add X-CLIP's cross-frame attention. Each frame then also attends to a message
            token that summarizes the class tokens of all frames, and the input must be [B, T, 1 + P, D].
        class_token_only: Whether to compute the output of the first token only, which suffices in a last layer.
    """

    config: TransformerConfig
    causal: bool = False
    use_message_tokens: bool = False
    class_token_only: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps tokens `x` [..., N, D] to [..., N, D], or to [..., 1, D] with `class_token_only`."""
        config = self.config
        memory = x
        if self.use_message_tokens:
            messages = Dense(config.width, config.dtype, name="message_fc")(x[:, :, 0])
            normalized_messages = layer_norm(messages, config, "message_ln")
            messages += Attention(config, name="message_attn")(normalized_messages, normalized_messages)
            memory = jnp.concatenate([x, messages[:, :, None]], 2)
        memory = layer_norm(memory, config, "layer_norm1")
        if self.class_token_only:
            x = x[..., :1, :]
        queries = memory[..., : x.shape[-2], :]
        x += Attention(config, self.causal, name="self_attn")(queries, memory)
        return x + MlpBlock(config, name="mlp")(layer_norm(x, config, "layer_norm2"))


@functools.partial(jax.jit, static_argnums=0)
def _apply_jitted_layer(layer: TransformerLayer, params: Any, x: jax.Array) -> Any:
    return layer.apply({"params": params}, x)


def apply_transformer_layer(
    parent: nn.Module, index: int, x: jax.Array, config: TransformerConfig, **layer_kwargs: Any
) -> jax.Array:
    """Applies a `TransformerLayer` as the submodule `layers_{index}` of `parent`.

    Layers with equal attributes share one trace, which cuts the start-up time of a command by a third.

    Args:
        parent: The calling module, inside its compact method.
        index: The layer's index in its stack.
        x: The layer's input.
        config: The transformer's hyperparameters.
        **layer_kwargs: Other attributes of `TransformerLayer`.

    Returns:
        The layer's output.
    """
    name = f"layers_{index}"
    if parent.is_initializing():
        return TransformerLayer(config, **layer_kwargs, name=name)(x)
    layer = TransformerLayer(config, **layer_kwargs, parent=None)
    return _apply_jitted_layer(layer, parent.get_variable("params", name, {}), x)
