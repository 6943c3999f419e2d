"""C3D as trained on Sports-1M (Tran et al., 2015). Unlike TCGL's C3D, it has fc6 and fc7, and no batch norm."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

from tcgl_jax.models.convolution import Conv3D
from tcgl_jax.ops.pooling import max_pool

_MEAN_BGR = (90.25, 97.66, 101.41)
_STAGE_LAYER_NAMES = (("conv1",), ("conv2",), ("conv3a", "conv3b"), ("conv4a", "conv4b"), ("conv5a", "conv5b"))
_WIDTH_MULTIPLIERS = (1, 2, 4, 8, 8)
_FC_WIDTH_MULTIPLIER = 64


class SportsC3D(nn.Module):
    """The feature extractor of the TARN paper.

    Attributes:
        width: The channel count of the first layer. The published weights have 64.
        dtype: The dtype to compute in.
    """

    width: int = 64
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, clips: jax.Array) -> jax.Array:
        """Maps uint8 RGB `clips` [B, 16, 112, 112, 3] to float32 fc7 features [B, 64 * width], before the ReLU."""
        x = (clips[..., ::-1] - jnp.array(_MEAN_BGR)).astype(self.dtype)
        for stage, layer_names in enumerate(_STAGE_LAYER_NAMES):
            for name in layer_names:
                x = nn.relu(Conv3D(self.width * _WIDTH_MULTIPLIERS[stage], (3, 3, 3), use_bias=True, name=name)(x))
            if stage == len(_STAGE_LAYER_NAMES) - 1:
                # pool5 is padded in space. After a ReLU, padding with zeros is equivalent to padding with -inf.
                x = jnp.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1), (0, 0)))
            x = max_pool(x, (1, 2, 2) if stage == 0 else (2, 2, 2))
        x = jnp.moveaxis(x, -1, 1).reshape(len(x), -1)  # The fc6 weights expect channels first.
        fc_width = _FC_WIDTH_MULTIPLIER * self.width
        x = nn.relu(nn.Dense(fc_width, dtype=self.dtype, name="fc6")(x))
        return nn.Dense(fc_width, dtype=self.dtype, name="fc7")(x).astype(jnp.float32)
