"""R3D and R(2+1)D (Tran et al., 2018): one residual architecture, with either 3D or (2+1)D convolutions."""

import functools

import jax
from flax import linen as nn

from tcgl_jax.models.backbones.base import StageHook, VideoBackbone
from tcgl_jax.models.backbones.registry import register_backbone
from tcgl_jax.models.convolution import Conv3D
from tcgl_jax.models.normalization import Mode, batch_norm, batch_norm_relu
from tcgl_jax.ops.activations import relu_with_bitmask
from tcgl_jax.ops.geometry import Shape

_TORCHVISION_STEM_MID_FEATURES = 45
_STEM_STRIDES = (1, 2, 2)


def _compute_mid_features(in_features: int, out_features: int, kernel_size: Shape) -> int:
    """Returns the intermediate channel count at which a (2+1)D convolution has as many weights as the 3D one."""
    t, h, w = kernel_size
    return max(1, t * h * w * in_features * out_features // (h * w * in_features + t * out_features))


class Conv2Plus1D(nn.Module):
    """A spatial convolution, batch norm, ReLU and a temporal convolution.

    Attributes:
        features: The output channel count.
        mid_features: The channel count between the two convolutions.
        kernel_size: The kernel size (T, H, W) of the 3D convolution that is factorized.
        strides: Its strides (T, H, W).
    """

    features: int
    mid_features: int
    kernel_size: Shape
    strides: Shape

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        """Maps `x` [N, T, H, W, C] to [N, T', H', W', features]."""
        x = Conv3D(self.mid_features, (1, *self.kernel_size[1:]), (1, *self.strides[1:]), name="spatial_conv")(x)
        x = batch_norm_relu(x, mode, "bn")
        return Conv3D(self.features, (self.kernel_size[0], 1, 1), (self.strides[0], 1, 1), name="temporal_conv")(x)


class ResidualBlock(nn.Module):
    """Two 3x3x3 convolutions and a shortcut, which is a 1x1x1 projection if the block is strided.

    Attributes:
        features: The output channel count.
        stride: The stride along time, height and width.
        factorized: Whether the convolutions are (2+1)D.
        torchvision: Whether to follow torchvision's R(2+1)D. See `ResNet3D`.
    """

    features: int
    stride: int
    factorized: bool
    torchvision: bool

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode) -> jax.Array:
        """Maps `x` [N, T, H, W, C] to [N, T/stride, H/stride, W/stride, features]."""
        block_in_features = x.shape[-1]

        def apply_conv(x: jax.Array, size: int, stride: int, name: str) -> jax.Array:
            kernel_size, strides = (size,) * 3, (stride,) * 3
            if not self.factorized or (self.torchvision and size == 1):
                return Conv3D(self.features, kernel_size, strides, name=name)(x)
            in_features = block_in_features if self.torchvision else x.shape[-1]
            mid_features = _compute_mid_features(in_features, self.features, kernel_size)
            return Conv2Plus1D(self.features, mid_features, kernel_size, strides, name=name)(x, mode)

        residual = batch_norm_relu(apply_conv(x, 3, self.stride, "conv1"), mode, "bn1")
        residual = batch_norm(apply_conv(residual, 3, 1, "conv2"), mode, "bn2")
        shortcut = x
        if self.stride > 1:
            shortcut = batch_norm(apply_conv(x, 1, self.stride, "downsampleconv"), mode, "downsamplebn")
        return relu_with_bitmask(shortcut + residual, x.dtype)


class ResNet3D(VideoBackbone):
    """A stem (conv1) and four stages of residual blocks (conv2 to conv5), whose block counts are `depth`.

    Attributes:
        factorized: Whether the convolutions are (2+1)D instead of 3D.
        torchvision: Whether to follow torchvision's R(2+1)D. It has unfactorized shortcuts, one intermediate channel
            count for both convolutions of a block, and 45 intermediate channels in the stem.
        stem_kernel_size: The kernel size (T, H, W) of the stem.
    """

    factorized: bool = False
    torchvision: bool = False
    stem_kernel_size: Shape = (3, 7, 7)

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode, stage_hook: StageHook = lambda x: x) -> jax.Array:
        """Maps `x` [N, T, H, W, 3] to [N, T/8, H/16, W/16, 8 * width]. See `VideoBackbone.__call__`."""

        def apply_stem(_: nn.Module, x: jax.Array) -> jax.Array:
            kernel_size = self.stem_kernel_size
            if self.factorized:
                mid_features = _compute_mid_features(x.shape[-1], self.width, kernel_size)
                if self.torchvision:
                    mid_features = _TORCHVISION_STEM_MID_FEATURES
                x = Conv2Plus1D(self.width, mid_features, kernel_size, _STEM_STRIDES, name="conv1")(x, mode)
            else:
                x = Conv3D(self.width, kernel_size, _STEM_STRIDES, name="conv1")(x)
            return batch_norm_relu(x, mode, "bn1")

        stem_fn = nn.remat(apply_stem) if self.rematerialize else apply_stem
        block_cls = nn.remat(ResidualBlock, static_argnums=(2,)) if self.rematerialize else ResidualBlock

        x = stem_fn(self, x)
        for stage, block_count in enumerate(self.depth):
            for block in range(block_count):
                stride = 2 if stage > 0 and block == 0 else 1
                name = f"conv{stage + 2}_block{block + 1}"
                x = block_cls(self.width * 2**stage, stride, self.factorized, self.torchvision, name=name)(x, mode)
            x = stage_hook(x)
        return x


register_backbone("r3d", ResNet3D)
register_backbone("r3d_light", functools.partial(ResNet3D, stem_kernel_size=(1, 5, 5)))
register_backbone("r2plus1d", functools.partial(ResNet3D, factorized=True))
register_backbone("r2plus1d_torchvision", functools.partial(ResNet3D, factorized=True, torchvision=True))
