"""C3D (Tran et al., 2015) as TCGL uses it: batch norm after every convolution, and no fully connected layers."""

import string
from typing import ClassVar

import jax
from flax import linen as nn

from tcgl_jax.models.backbones.base import StageHook, VideoBackbone
from tcgl_jax.models.backbones.registry import register_backbone
from tcgl_jax.models.convolution import Conv3D
from tcgl_jax.models.normalization import Mode, batch_norm_relu
from tcgl_jax.ops.pooling import max_pool

_WIDTH_MULTIPLIERS = (1, 2, 4, 8, 8)


class C3D(VideoBackbone):
    """Five stages of 3x3x3 convolutions, with max pooling between them.

    Stage 1 has one convolution. Stages 2 to 5 have 1, 2, 2 and 2, multiplied by their values in `depth`.
    """

    CELL_CENTER: ClassVar[float] = 0.5

    @nn.compact
    def __call__(self, x: jax.Array, mode: Mode, stage_hook: StageHook = lambda x: x) -> jax.Array:
        """Maps `x` [N, T, H, W, 3] to [N, T/8, H/16, W/16, 8 * width]. See `VideoBackbone.__call__`."""
        conv_counts = (1, self.depth[0], *(2 * repeat_count for repeat_count in self.depth[1:]))

        def apply_stage(_: nn.Module, x: jax.Array, stage: int) -> jax.Array:
            conv_count = conv_counts[stage]
            for index in range(conv_count):
                letter = string.ascii_lowercase[index] if conv_count > 1 else ""
                suffix = f"{stage + 1}{letter}"  # As in the paper: conv1, conv2, conv3a, conv3b.
                x = Conv3D(self.width * _WIDTH_MULTIPLIERS[stage], (3, 3, 3), use_bias=True, name=f"conv{suffix}")(x)
                x = batch_norm_relu(x, mode, f"bn{suffix}")
            if stage == len(conv_counts) - 1:
                return x
            return max_pool(x, (1, 2, 2) if stage == 0 else (2, 2, 2))

        stage_fn = nn.remat(apply_stage, static_argnums=(2,)) if self.rematerialize else apply_stage
        for stage in range(len(conv_counts)):
            x = stage_hook(stage_fn(self, x, stage))
        return x


register_backbone("c3d", C3D)
