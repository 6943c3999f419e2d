"""Splitting a pretrained vision tower into frozen blocks, whose output is cached, and a tail that is fine-tuned."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from tcgl_jax.encoders.base import Encoder
from tcgl_jax.encoders.pretrained.hub import HubEncoder
from tcgl_jax.errors import UserError
from tcgl_jax.features.segment_features import EncoderOutputs
from tcgl_jax.models.pretrained.tower import VisionTower


def supports_partial_fine_tuning(encoder: Encoder) -> bool:
    """Returns whether `encoder` has a pretrained vision tower, which `split_tower` requires."""
    return isinstance(encoder, HubEncoder)


def _require_tower(encoder: Encoder) -> HubEncoder:
    if not isinstance(encoder, HubEncoder):
        raise UserError(
            f"encoder must be a single hub model to fine-tune its last blocks, got {type(encoder).__name__}."
        )
    return encoder


@dataclasses.dataclass(frozen=True)
class TowerSplit:
    """An encoder's vision tower, split before the first block to fine-tune.

    Attributes:
        frozen_encoder: The encoder before this fine-tuning.
        first_tuned_block: The index of the first block of the tail.
    """

    frozen_encoder: HubEncoder
    first_tuned_block: int

    @classmethod
    def from_block_index(cls, encoder: Encoder, first_tuned_block: int) -> "TowerSplit":
        """Splits `encoder`'s tower before block `first_tuned_block`. See `split_tower`."""
        return cls(dataclasses.replace(_require_tower(encoder), capture_block=None), first_tuned_block)

    @functools.cached_property
    def feature_encoder(self) -> HubEncoder:
        """An encoder that also outputs "tokens", the tail's input, and appends motion features as the tail does."""
        return dataclasses.replace(self.frozen_encoder, capture_block=self.first_tuned_block)

    @property
    def tail(self) -> VisionTower:
        """The module of the blocks from `first_tuned_block` on, which maps "tokens" to "features"."""
        return self.frozen_encoder.tower.clone(first_block=self.first_tuned_block, append_motion_features=True)

    def load_tail_params(self) -> Any:
        """Returns the tail's initial parameters in float32, including those of any earlier fine-tuning."""
        encoder = self.frozen_encoder
        params = encoder.load_pretrained_params(np.dtype("float32")) | (encoder.tuned_params or {})
        token_shape = self.feature_encoder.output_shapes["tokens"]
        tail_shapes = jax.eval_shape(self.tail.init, jax.random.key(0), token_shape)["params"]
        return {name: params[name] for name in tail_shapes}

    def apply_tail(self, params: Any, tokens: np.ndarray) -> EncoderOutputs:
        """Runs the tail with `params` on a batch of `tokens`, and returns "features" [B, steps, D]."""
        return self.frozen_encoder.apply_module(self.tail, params, tokens)

    def to_tuned_encoder(self, tail_params: Any) -> Encoder:
        """Returns the encoder whose tail has the fine-tuned `tail_params`."""
        return self.frozen_encoder.with_tuned_params(tail_params)


def split_tower(encoder: Encoder, tuned_block_count: int) -> TowerSplit:
    """Splits an encoder's vision tower for fine-tuning. It loads no weights.

    Args:
        encoder: A hub encoder, or the `feature_encoder` of an earlier split.
        tuned_block_count: The number of final blocks to fine-tune. 0, or more than the tower has, means all.

    Returns:
        The split.

    Raises:
        UserError: If `encoder` does not support partial fine-tuning.
    """
    block_count = _require_tower(encoder).tower.block_count
    return TowerSplit.from_block_index(encoder, max(0, block_count - (tuned_block_count or block_count)))
