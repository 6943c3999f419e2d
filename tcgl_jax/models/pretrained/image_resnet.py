"""The bottleneck ResNet for images (He et al., 2016), with batch norm folded into the convolution weights."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

from tcgl_jax.models.convolution import Conv3D
from tcgl_jax.models.pretrained.tower import VisionTower

_BOTTLENECK_EXPANSION = 4


def _apply_conv2d(x: jax.Array, features: int, kernel_size: int, stride: int, name: str) -> jax.Array:
    """Convolves each frame of `x` [B, T, H, W, C], as the submodule `name` of the calling compact module."""
    return Conv3D(features, (1, kernel_size, kernel_size), (1, stride, stride), use_bias=True, name=name)(x)


class ImageResNet(VisionTower):
    """A ResNet that embeds each frame independently.

    Attributes:
        stem_width: The channel count of the stem.
        widths: The output channel count of each stage.
        depths: The block count of each stage.
        dtype: The dtype to compute in.
    """

    stem_width: int
    widths: tuple[int, ...]
    depths: tuple[int, ...]
    dtype: DTypeLike

    @property
    def block_count(self) -> int:
        """The number of bottleneck blocks in all stages."""
        return sum(self.depths)

    @property
    def compute_dtype(self) -> DTypeLike:
        """The dtype of the convolutions."""
        return self.dtype

    def apply_stem(self, pixels: jax.Array) -> jax.Array:
        """Maps `pixels` [B, T, H, W, 3] to [B, T, H/4, W/4, stem_width]."""
        x = nn.relu(_apply_conv2d(pixels.astype(self.dtype), self.stem_width, kernel_size=7, stride=2, name="stem"))
        return nn.max_pool(x, (1, 3, 3), strides=(1, 2, 2), padding=((0, 0), (1, 1), (1, 1)))

    def apply_block(self, index: int, x: jax.Array) -> jax.Array:
        """Applies the bottleneck block at `index`, counted across all stages, to `x` [B, T, h, w, C]."""
        stage, block = 0, index
        while block >= self.depths[stage]:
            block -= self.depths[stage]
            stage += 1
        prefix = f"stage{stage}_block{block}"
        width = self.widths[stage]
        bottleneck_width = width // _BOTTLENECK_EXPANSION
        stride = 2 if stage > 0 and block == 0 else 1

        shortcut = x.astype(self.dtype)
        residual = nn.relu(_apply_conv2d(shortcut, bottleneck_width, kernel_size=1, stride=1, name=f"{prefix}_conv0"))
        residual = nn.relu(
            _apply_conv2d(residual, bottleneck_width, kernel_size=3, stride=stride, name=f"{prefix}_conv1")
        )
        residual = _apply_conv2d(residual, width, kernel_size=1, stride=1, name=f"{prefix}_conv2")
        if stride > 1 or shortcut.shape[-1] != width:
            shortcut = _apply_conv2d(shortcut, width, kernel_size=1, stride=stride, name=f"{prefix}_shortcut")
        return nn.relu(shortcut + residual)

    def apply_head(self, x: jax.Array) -> dict[str, jax.Array]:
        """Averages `x` [B, T, h, w, D] over space, to float32 `features` [B, T, D]."""
        return {"features": x.mean((2, 3), dtype=jnp.float32)}
