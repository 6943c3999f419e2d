"""The base class of encoders that consist of a single network."""

import abc
import dataclasses
import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tcgl_jax.data_pipelines.sampling.specs import ClipSamplingSpec
from tcgl_jax.encoders.base import DEFAULT_CLIP_COUNT, ClipSelection, Encoder
from tcgl_jax.errors import UserError
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.features.extraction import ExtractionRequest, ExtractionResults, extract_features
from tcgl_jax.features.segment_features import EncoderOutputs
from tcgl_jax.features.streaming import encode_in_batches
from tcgl_jax.runtime import mesh
from tcgl_jax.runtime.batching import compute_balanced_batch_size, get_max_batch_size


@dataclasses.dataclass(frozen=True, eq=False)
class NetworkEncoder(Encoder, abc.ABC):
    """An encoder that declares which clips it samples, and encodes batches of them.

    Decoding, batching and caching are inherited. A subclass implements `get_video_sampling_spec`, `encode`,
    `identity`, `dimensions` and `training_data_description`.
    """

    @abc.abstractmethod
    def get_video_sampling_spec(self, max_clips: int = DEFAULT_CLIP_COUNT) -> ClipSamplingSpec:
        """Returns the spec of the clips, at most `max_clips`, whose mean is a video's embedding."""

    @abc.abstractmethod
    def encode(self, clips: np.ndarray) -> EncoderOutputs:
        """Encodes one batch.

        Args:
            clips: uint8 RGB [B, T, H, W, 3]. The batch may be sharded over the local devices.

        Returns:
            "features" [B, steps, D], and any other arrays [B, ...] to cache with them.
        """

    def get_segment_sampling_spec(self, max_segments: int) -> ClipSamplingSpec:
        """Returns the spec of the clips that give at most `max_segments` segments for TARN."""
        return self.get_video_sampling_spec(max_segments)

    def get_sampling_spec(self, clip_selection: ClipSelection) -> ClipSamplingSpec:
        """Returns the segment spec if `clip_selection` asks for segments, and otherwise the video spec."""
        if clip_selection.max_segments:
            return self.get_segment_sampling_spec(clip_selection.max_segments)
        return self.get_video_sampling_spec(clip_selection.max_clips)

    def is_blank(self, clips: np.ndarray) -> bool:
        """Returns whether a segment's `clips` have no signal for this encoder, so that it must embed as zeros."""
        return False

    @property
    def frame_slice(self) -> slice:
        """The frames of each sampled clip that `encode` takes."""
        return slice(None)

    @property
    def frame_size(self) -> int:
        """The side of the square input frames, in pixels."""
        return self.get_video_sampling_spec().crop_size

    @functools.cached_property
    def batch_size(self) -> int:
        """The number of clips in a batch that fills the local devices."""
        return get_max_batch_size(self.get_video_sampling_spec().sampler.frame_count * self.frame_size**2)

    def extract(
        self, requests: Sequence[ExtractionRequest], clip_selection: ClipSelection, feature_cache: FeatureCache
    ) -> ExtractionResults:
        """Extracts the features of videos. See `Encoder.extract`."""
        results = extract_features([self], self.get_sampling_spec(clip_selection), requests, feature_cache)
        return ((request_index, result) for request_index, (result,) in results)

    def embed_clips(self, clips: np.ndarray) -> np.ndarray:
        """Runs the network on clips as they are, without sampling, resizing or caching.

        Args:
            clips: uint8 RGB [B, T, H, W, 3].

        Returns:
            The unnormalized pooled features, float32 [B, D].

        Raises:
            UserError: If `clips` is empty, or has the wrong dtype or shape.
        """
        clips = np.asarray(clips)
        if clips.dtype != np.uint8 or clips.ndim != 5 or clips.shape[-1] != 3 or not clips.size:
            raise UserError(
                f"clips must be uint8 [B, T, H, W, 3] and not empty, got {clips.dtype} {list(clips.shape)}."
            )

        def encode_batch(batch: np.ndarray) -> EncoderOutputs:
            return self.encode(mesh.shard_on_local_devices(batch))

        batch_size = compute_balanced_batch_size(len(clips), math.prod(clips.shape[1:4]))
        ((_, outputs),) = encode_in_batches(encode_batch, [(None, clips)], batch_size)
        return outputs["features"].mean(1)


def compute_weights_fingerprint(variables: Any) -> str:
    """Returns a hash of the bytes of all arrays in the pytree `variables`, as 20 hexadecimal digits."""
    digest = hashlib.sha256()
    for array in jax.tree.leaves(variables):
        digest.update(array.tobytes())
    return digest.hexdigest()[:20]


def require_clip_shape(clips: np.ndarray, model_name: str, frame_count: int, frame_size: int) -> None:
    """Raises `UserError` unless `clips` is [B, frame_count, frame_size, frame_size, ...]."""
    if clips.shape[1:4] != (frame_count, frame_size, frame_size):
        raise UserError(
            f"{model_name} takes clips of shape [B, {frame_count}, {frame_size}, {frame_size}, 3], "
            f"got {list(clips.shape)}. embed_videos takes frames of any size and length."
        )
