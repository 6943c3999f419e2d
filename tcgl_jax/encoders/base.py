"""The base class of all encoders."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from tcgl_jax.data_pipelines.video.in_memory import Videos, to_video_sources
from tcgl_jax.data_pipelines.video.worker_pool import reorder_by_index
from tcgl_jax.encoders.calibration import SearchProfile
from tcgl_jax.errors import UnreadableVideoError, UserError
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.features.extraction import ExtractionRequest, ExtractionResults
from tcgl_jax.runtime import precision
from tcgl_jax.utils.arrays import LinearHead, l2_normalize

# The number of clips per video in the papers' evaluation protocol.
DEFAULT_CLIP_COUNT = 10


class ClipSelection(NamedTuple):
    """Which clips to sample from a video.

    Attributes:
        max_clips: The maximum number of clips whose mean is the video's embedding.
        max_segments: If positive, `max_clips` is ignored, and the clips give at most this many segments for TARN.
    """

    max_clips: int = DEFAULT_CLIP_COUNT
    max_segments: int = 0


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Encoder(abc.ABC):
    """Maps videos to embeddings. Get one from `load_encoder`.

    Encoders are immutable dataclasses that compare by object identity (`frozen=True, eq=False`). To write one,
    subclass `network.NetworkEncoder` or `pretrained.hub.HubEncoder`, and call `register_encoder`.

    Attributes:
        dtype: The requested precision: "float32", "bfloat16", "float16", or "auto" for the device's fastest.
        training_video_ids: The identifiers of the videos that it was trained on, or None if they are unknown.
        classes: The class names, after fine-tuning or linear probing.
        head: The linear layer that maps an embedding to the logits of `classes`.
        members: The members of an ensemble. Empty for any other encoder.
        source: The registered name or model directory from which the same encoder loads again. Empty if there is none.
    """

    dtype: str = "auto"
    training_video_ids: frozenset[str] | None = dataclasses.field(default=None, repr=False)
    classes: tuple[str, ...] = ()
    head: LinearHead = dataclasses.field(default_factory=dict, repr=False)
    members: tuple["Encoder", ...] = ()
    source: str = ""

    @property
    @abc.abstractmethod
    def identity(self) -> str:
        """A hash of everything that determines the embeddings: the weights and the preprocessing.

        It keys the feature cache, and is stored in runs and indexes.
        """

    @property
    @abc.abstractmethod
    def dimensions(self) -> int:
        """The length D of an embedding."""

    @property
    @abc.abstractmethod
    def frame_size(self) -> int:
        """The side of the square input frames, in pixels."""

    @property
    @abc.abstractmethod
    def training_data_description(self) -> str:
        """A phrase that names the training data. Results report it, since it may overlap the test classes."""

    @property
    def legacy_identities(self) -> list[str]:
        """The identities under which earlier releases stored this encoder."""
        return []

    @property
    def children(self) -> tuple["Encoder", ...]:
        """The encoders that this one is directly built on."""
        return self.members

    @property
    def compute_dtype(self) -> np.dtype:
        """The dtype that `dtype` resolves to on this device."""
        return self.children[0].compute_dtype if self.children else precision.resolve_compute_dtype(self.dtype)

    @property
    def supports_text(self) -> bool:
        """Whether it implements `text.TextEncoder`, with text embeddings that are aligned with its video embeddings."""
        return False

    @property
    def search_profile(self) -> SearchProfile:
        """How its embeddings perform in search."""
        return SearchProfile()

    @abc.abstractmethod
    def extract(
        self, requests: Sequence[ExtractionRequest], clip_selection: ClipSelection, feature_cache: FeatureCache
    ) -> ExtractionResults:
        """Extracts the features of videos, encoding only what the cache lacks.

        Args:
            requests: The videos and their segmentations.
            clip_selection: The clips to sample from each segment.
            feature_cache: The cache to read and write.

        Returns:
            An iterator over each request's index and its segments' features, or the error that made its video
            unreadable, in any order.
        """

    def embed_videos(self, paths: Videos, clips: int = DEFAULT_CLIP_COUNT, keep: bool = True) -> np.ndarray:
        """Embeds each video as the mean over evenly spaced clips, as evaluation does.

        Args:
            paths: One or more video files, or uint8 RGB frames [T, H, W, 3] in memory.
            clips: The maximum number of clips per video.
            keep: Whether to use the feature cache.

        Returns:
            A float32 array [N, D]. The row of a static video is zero if the encoder's input is motion or flow.

        Raises:
            UserError: If `paths` is empty, `clips` is less than 1, or a video is unreadable.
        """
        requests = [ExtractionRequest(video) for video in to_video_sources(paths)]
        if not requests:
            raise UserError("paths must contain one or more videos, got none.")
        if clips < 1:
            raise UserError(f"clips must be >= 1, got {clips}.")
        embeddings = []
        for result in reorder_by_index(self.extract(requests, ClipSelection(clips), FeatureCache(is_enabled=keep))):
            if isinstance(result, UnreadableVideoError):
                raise result
            embeddings.append(result[0].embedding)
        return np.stack(embeddings)

    def embed_clips(self, clips: np.ndarray) -> np.ndarray:
        """Maps uint8 RGB `clips` [B, T, H, W, 3] to pooled float32 features [B, D]."""
        return self.embed_videos(clips)

    def normalize_embeddings(self, embeddings: np.ndarray) -> np.ndarray:
        """Maps `embeddings` [..., D] to the unit vectors [..., D] that search compares."""
        return l2_normalize(embeddings)

    def to_segment_features(self, features: np.ndarray, max_segments: int) -> np.ndarray:
        """Converts a video's `features` [clips, steps, D] to TARN's input [segments, frames, D].

        By default each clip is a segment, since `ClipSelection.max_segments` has already limited the clips.
        """
        return features

    def has_identity(self, identity: str) -> bool:
        """Returns whether `identity` is this encoder's, in this release or an earlier one."""
        return identity == self.identity or identity in self.legacy_identities

    def with_dtype(self, dtype: str) -> Self:
        """Returns a copy that computes in `dtype`."""
        members = tuple(member.with_dtype(dtype) for member in self.members)
        return dataclasses.replace(self, dtype=dtype, members=members)
