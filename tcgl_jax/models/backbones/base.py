"""The base class of the trainable video backbones."""

from collections.abc import Callable
from typing import ClassVar

import jax
from flax import linen as nn

from tcgl_jax.errors import UserError
from tcgl_jax.models.fusion import ViewFusion
from tcgl_jax.models.normalization import Mode

StageHook = Callable[[jax.Array], jax.Array]


class VideoBackbone(nn.Module):
    """A network that maps clips to a spatiotemporal feature map, in stages.

    A subclass implements `__call__`, overrides the class attributes that differ, and is passed to `register_backbone`.
    The embedding size and the stride of each stage are inferred by tracing `__call__`.

    Attributes:
        width: The channel count of the first layer.
        depth: The block count of each stage.
        rematerialize: Whether the backward pass recomputes each block's activations, to save memory.
        histogram_features: The size of the histogram view that `fusion` appends to the embedding. 0 appends none.
        CELL_CENTER: The center of a feature map cell's receptive field, as a fraction of its stride: 0 if the network
            downsamples by strided convolutions, and 0.5 if by pooling. Activation maps are aligned with it.
        DEPTH_LENGTH: The required length of `depth`.
        MAX_BLOCKS_PER_STAGE: The largest valid value in `depth`.
    """

    width: int = 64
    depth: tuple[int, ...] = (1, 1, 1, 1)
    rematerialize: bool = False
    histogram_features: int = 0

    CELL_CENTER: ClassVar[float] = 0.0
    DEPTH_LENGTH: ClassVar[int] = 4
    MAX_BLOCKS_PER_STAGE: ClassVar[int] = 13

    def setup(self) -> None:
        """Defines `fusion`, which has variables only if it is called."""
        self.fusion = ViewFusion(self.histogram_features)

    def __call__(self, x: jax.Array, mode: Mode, stage_hook: StageHook = lambda x: x) -> jax.Array:
        """Computes the feature map of a batch of clips.

        Args:
            x: Preprocessed clips [N, T, H, W, 3], in the dtype to compute in.
            mode: The batch normalization mode.
            stage_hook: A function to call on the output of every stage, including the last. Its result replaces that
                output, so callers can record or perturb the intermediate feature maps.

        Returns:
            The output of the last stage, [N, t, h, w, channels].
        """
        raise NotImplementedError

    @nn.nowrap
    def validate_depth(self) -> None:
        """Raises a `UserError` if this backbone cannot be built with `depth`."""
        is_in_range = all(isinstance(count, int) and 0 <= count <= self.MAX_BLOCKS_PER_STAGE for count in self.depth)
        if len(self.depth) != self.DEPTH_LENGTH or not is_in_range:
            raise UserError(
                f"model.depth must be {self.DEPTH_LENGTH} integers from 0 to {self.MAX_BLOCKS_PER_STAGE}, "
                f"got {self.depth}."
            )
