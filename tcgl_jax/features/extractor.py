"""The interface that feature extraction requires of an encoder, and that encoder's cache namespace."""

from typing import Any, Protocol

import numpy as np

from tcgl_jax.data_pipelines.video.decoder_migration import DECODER_VERSION
from tcgl_jax.features.cache import FeatureCache, FeatureCacheNamespace
from tcgl_jax.features.segment_features import EncoderOutputs


class FeatureExtractor(Protocol):
    """A single network that encodes batches of clips. `encoders.network.NetworkEncoder` implements it."""

    @property
    def identity(self) -> str:
        """A hash of everything that determines the features."""

    @property
    def legacy_identities(self) -> list[str]:
        """The identities that earlier releases gave this encoder."""

    @property
    def compute_dtype(self) -> np.dtype:
        """The dtype in which the network computes."""

    @property
    def batch_size(self) -> int:
        """The number of clips in a batch that fills the local devices."""

    @property
    def frame_slice(self) -> slice:
        """The frames of each sampled clip that `encode` takes."""

    def encode(self, clips: Any) -> EncoderOutputs:
        """Encodes uint8 `clips` [B, T, H, W, 3]."""

    def is_blank(self, clips: np.ndarray) -> bool:
        """Returns whether the `clips` of a segment contain no signal, so that its features must be zero."""


def get_extractor_namespace(
    feature_cache: FeatureCache, extractor: FeatureExtractor, sampling_key: str
) -> FeatureCacheNamespace:
    """Returns the namespace of the features that `extractor` computes from the clips that `sampling_key` identifies."""
    return feature_cache.get_namespace(
        encoder=extractor.identity, dtype=extractor.compute_dtype.name, reading=sampling_key, decoder=DECODER_VERSION
    )
