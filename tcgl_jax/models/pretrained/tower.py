"""The base class of the pretrained vision models, which are split so that their last blocks can be fine-tuned."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike


def compute_motion_features(tokens: jax.Array) -> jax.Array:
    """Measures how much each channel varies over time at a fixed spatial position, and whether early or late.

    Towers that were pretrained on still images lose most motion information when their last layer is pooled.

    Args:
        tokens: The activations [B, T, ..., D] of B clips of T frames.

    Returns:
        Features [B, 2D]: each channel's mean excess over its temporal mean, and then the linear trend of that excess.
    """
    batch_size, frame_count, *_, width = tokens.shape
    x = jax.nn.standardize(tokens.astype(jnp.float32).reshape(batch_size, frame_count, -1, width))
    excess = nn.relu(x - x.mean(1, keepdims=True)).mean(2)
    trend = jnp.einsum("btd,t->bd", excess, jnp.linspace(-1, 1, frame_count) / frame_count)
    return jnp.concatenate([excess.mean(1), trend], -1) / width**0.5


class VisionTower(nn.Module, kw_only=True):
    """A pretrained vision model that consists of a stem, a sequence of blocks and a head.

    To fine-tune from block `i` on, run the frozen model once with `capture_block=i`, and then train a copy with
    `first_block=i` on the captured tokens.

    Attributes:
        capture_block: The index of a block whose input is also returned, as `tokens`.
        first_block: The index of the block to start from. If set, the input is that block's tokens instead of pixels.
        append_motion_features: Whether to append `compute_motion_features` of the last block's input to the features of
            every frame.
    """

    capture_block: int | None = None
    first_block: int | None = None
    append_motion_features: bool = False

    @property
    def block_count(self) -> int:
        """The number of blocks."""
        raise NotImplementedError

    @property
    def compute_dtype(self) -> DTypeLike:
        """The dtype of the operands of matrix multiplications and convolutions."""
        raise NotImplementedError

    def apply_stem(self, pixels: jax.Array) -> jax.Array:
        """Maps standardized `pixels` [B, T, H, W, 3] to the input of the first block."""
        raise NotImplementedError

    def apply_block(self, index: int, x: jax.Array) -> jax.Array:
        """Applies the block at `index` to `x` [B, T, ...]."""
        raise NotImplementedError

    def apply_head(self, x: jax.Array) -> dict[str, jax.Array]:
        """Maps the output of the last block to `features` [B, T, D] and any other outputs of the model."""
        raise NotImplementedError

    @nn.compact
    def __call__(self, x: jax.Array) -> dict[str, jax.Array]:
        """Encodes a batch of clips.

        Args:
            x: Standardized pixels [B, T, H, W, 3] or, if `first_block` is set, that block's input.

        Returns:
            The outputs of `apply_head`, and `tokens` if `capture_block` is set.
        """
        if self.first_block is None:
            x = self.apply_stem(x)
        captured_outputs = {}
        for index in range(self.first_block or 0, self.block_count):
            block_input = x
            if index == self.capture_block:
                captured_outputs["tokens"] = block_input
            x = self.apply_block(index, block_input)
        outputs = self.apply_head(x) | captured_outputs
        if self.append_motion_features:
            motion_features = compute_motion_features(block_input)[:, None].repeat(x.shape[1], 1)
            outputs["features"] = jnp.concatenate([outputs["features"], motion_features], -1)
        return outputs
