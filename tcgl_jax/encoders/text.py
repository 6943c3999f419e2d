"""Encoders that also embed text."""

from collections.abc import Callable, Sequence
from typing import Protocol, cast

import numpy as np

from tcgl_jax.encoders.base import Encoder
from tcgl_jax.errors import UserError
from tcgl_jax.features.segment_features import EncoderOutputs

# Maps the encoder's outputs for one segment to a logit for each label, [labels].
type LabelScorer = Callable[[EncoderOutputs], np.ndarray]


class TextEncoder(Protocol):
    """The methods of an encoder whose `supports_text` is True."""

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Returns embeddings [len(texts), D] in the space of the video embeddings."""

    def create_label_scorer(self, labels: Sequence[str]) -> LabelScorer:
        """Returns a zero-shot classifier over `labels`, which are class names in natural language."""


def require_text_encoder(encoder: Encoder) -> TextEncoder:
    """Returns `encoder` as a `TextEncoder`.

    Raises:
        UserError: If it does not support text.
    """
    if not encoder.supports_text:
        raise UserError(
            f"The encoder {encoder.source or type(encoder).__name__} has no text tower. Use siglip2 or xclip."
        )
    return cast(TextEncoder, encoder)


def find_text_members(encoder: Encoder) -> list[Encoder]:
    """Returns an ensemble's members that support text, with the one that answers text queries first.

    Any other encoder counts as its own only member.
    """
    text_members = [member for member in encoder.members or [encoder] if member.supports_text]
    return sorted(text_members, key=lambda member: "text" not in member.search_profile.preferred_queries)
