"""A frozen encoder with the adapter that the `adapt` task trained on one video collection."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from tcgl_jax.encoders.base import ClipSelection, Encoder
from tcgl_jax.encoders.calibration import Calibration, QueryKind, SearchProfile
from tcgl_jax.encoders.composition import compute_timelines, get_member_columns, pad_columns
from tcgl_jax.encoders.network import compute_weights_fingerprint
from tcgl_jax.encoders.registry import EncoderCodec, StoredEncoder, register_codec
from tcgl_jax.encoders.text import LabelScorer, find_text_members, require_text_encoder
from tcgl_jax.errors import UnreadableVideoError
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.features.extraction import ExtractionRequest, ExtractionResults
from tcgl_jax.features.segment_features import SegmentFeatures
from tcgl_jax.models.adapter import apply_adapter
from tcgl_jax.utils.arrays import l2_normalize, normalize_by_mean_norm
from tcgl_jax.utils.files import compute_fingerprint

# The norm of the unadapted features that are appended for text search. They change a cosine similarity by about 0.01.
TEXT_FEATURE_NORM = 0.1
_CALIBRATIONS: dict[QueryKind, Calibration] = dict.fromkeys(("video", "image", "example"), Calibration(0.45, 0.09))
# The number of zero vectors that are added to the mean in `compute_center`.
_CENTER_PSEUDO_COUNT = 2


def _split_by_member(base: Encoder, timelines: np.ndarray) -> list[np.ndarray]:
    """Returns each member's columns of `timelines` [..., steps, D], scaled so that their mean over steps has norm 1."""
    return [normalize_by_mean_norm(timelines[..., columns]) for columns in get_member_columns(base)]


def compute_center(base: Encoder, timelines: np.ndarray) -> np.ndarray:
    """Computes the mean embedding of a collection, which the adapter's input is centered on.

    Args:
        base: The encoder that extracted the features.
        timelines: The features of N segments, [N, steps, D].

    Returns:
        [D]: each member's mean unit vector over the n non-blank segments, shrunk toward zero by n / (n + 2).
    """
    member_centers = []
    for member_timelines in _split_by_member(base, timelines.mean(1, keepdims=True)):
        embeddings = member_timelines[:, 0]
        nonblank_count = embeddings.any(-1).sum()
        member_centers.append(embeddings.sum(0) / np.float32(nonblank_count + _CENTER_PSEUDO_COUNT))
    return np.concatenate(member_centers)


def center_timelines(base: Encoder, center: np.ndarray, timelines: np.ndarray) -> np.ndarray:
    """Computes the adapter's input: each member's features, centered, normalized and scaled by its `adapter_weight`.

    Args:
        base: The encoder that extracted the features.
        center: The result of `compute_center`, [D].
        timelines: [..., steps, D]. A member's features stay zero where they are blank.

    Returns:
        An array [..., steps, D] whose mean over steps has norm 1.
    """
    weighted_timelines = []
    for member, columns in zip(base.members or [base], get_member_columns(base), strict=True):
        member_timelines = normalize_by_mean_norm(timelines[..., columns])
        is_nonblank = member_timelines.any((-2, -1), keepdims=True)
        centered_timelines = normalize_by_mean_norm((member_timelines - center[columns]) * is_nonblank)
        weighted_timelines.append(member.search_profile.adapter_weight * centered_timelines)
    return normalize_by_mean_norm(np.concatenate(weighted_timelines, -1))


@dataclasses.dataclass(frozen=True, eq=False)
class AdaptedEncoder(Encoder):
    """Applies an adapter to the features of a frozen encoder.

    Adapted features are not aligned with text. So if the base supports text, the embedding ends with the unadapted
    features of `text_member`, and text search gives the same results as with the base.

    Attributes:
        base: The frozen encoder.
        center: The result of `compute_center`, [base.dimensions].
        params: The adapter's parameters.
    """

    base: Encoder
    center: np.ndarray = dataclasses.field(repr=False)
    params: Any = dataclasses.field(repr=False)

    @functools.cached_property
    def text_member(self) -> Encoder | None:
        """The base, or the member of it, that answers text queries. None if the base does not support text."""
        return next(iter(find_text_members(self.base)), None)

    @property
    def children(self) -> tuple[Encoder, ...]:
        """The base."""
        return (self.base,)

    @property
    def identity(self) -> str:
        """A hash of the base's identity, the center and the adapter's parameters."""
        return compute_fingerprint([self.base.identity, compute_weights_fingerprint([self.center, self.params])])

    @property
    def dimensions(self) -> int:
        """The base's dimensions, plus those of `text_member`."""
        return self.base.dimensions + (self.text_member.dimensions if self.text_member else 0)

    @property
    def frame_size(self) -> int:
        """The base's frame size."""
        return self.base.frame_size

    @property
    def training_data_description(self) -> str:
        """A phrase that names the training data of the base and the adapter."""
        return f"{self.base.training_data_description}; then adapted to its run's videos, without labels"

    @property
    def supports_text(self) -> bool:
        """Whether the base supports text."""
        return self.text_member is not None

    @property
    def search_profile(self) -> SearchProfile:
        """Calibrated only if a member of the base has reliable neighbors.

        The adapter makes the neighbors of any base similar, so otherwise a high similarity is no evidence of a match.
        """
        is_calibrated = any(member.search_profile.has_reliable_neighbors for member in self.base.members or [self.base])
        return SearchProfile(_CALIBRATIONS if is_calibrated else {}, adapter_weight=1.0)

    def with_dtype(self, dtype: str) -> Self:
        """Returns a copy whose base computes in `dtype`."""
        return dataclasses.replace(self, dtype=dtype, base=self.base.with_dtype(dtype))

    def normalize_embeddings(self, embeddings: np.ndarray) -> np.ndarray:
        """Normalizes the adapted and the text columns of `embeddings` [..., D], and then the whole vector."""
        adapted_vectors, text_vectors = np.split(embeddings, [self.base.dimensions], -1)
        if self.text_member:
            text_vectors = self.text_member.normalize_embeddings(text_vectors)
        return l2_normalize(np.concatenate([l2_normalize(adapted_vectors), TEXT_FEATURE_NORM * text_vectors], -1))

    def to_segment_features(self, features: np.ndarray, max_segments: int) -> np.ndarray:
        """Converts `features` [tiles, segments, D] to [segments, 1, D]. The base has applied `max_segments`."""
        return features.mean(0)[:, None]

    def apply_adapter(self, timelines: np.ndarray) -> np.ndarray:
        """Maps the base's features to this encoder's.

        Args:
            timelines: [..., steps, base.dimensions].

        Returns:
            An array [..., steps, dimensions]. Its mean over steps is the adapter's output for the mean of the input.
        """
        inputs = center_timelines(self.base, self.center, timelines)
        mean_output = l2_normalize(apply_adapter(self.params, inputs.mean(-2, keepdims=True)))
        step_outputs = l2_normalize(apply_adapter(self.params, l2_normalize(inputs)))
        is_nonblank = inputs.any((-2, -1), keepdims=True)
        column_blocks = [(mean_output + step_outputs - step_outputs.mean(-2, keepdims=True)) * is_nonblank]
        if self.text_member:
            member_index = (self.base.members or [self.base]).index(self.text_member)
            column_blocks.append(TEXT_FEATURE_NORM * _split_by_member(self.base, timelines)[member_index])
        return np.concatenate(column_blocks, -1)

    def _adapt_segment(self, base_features: SegmentFeatures, clip_selection: ClipSelection) -> SegmentFeatures:
        """Returns the adapted features. The output "base" is an object array [tiles] of the base's features."""
        tiles = base_features.split_tiles()
        features = self.apply_adapter(compute_timelines(self.base, tiles, clip_selection))
        base_tiles = np.array(tiles, object)
        return dataclasses.replace(
            base_features, features=features, load_outputs=lambda: {"features": features, "base": base_tiles}
        )

    def extract(
        self, requests: Sequence[ExtractionRequest], clip_selection: ClipSelection, feature_cache: FeatureCache
    ) -> ExtractionResults:
        """Extracts the base's features, which are what is cached, and adapts them. See `Encoder.extract`."""
        for index, result in self.base.extract(requests, clip_selection, feature_cache):
            if isinstance(result, UnreadableVideoError):
                yield index, result
            else:
                yield index, [self._adapt_segment(features, clip_selection) for features in result]

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Returns [len(texts), D]: the embeddings of `text_member`, with zeros in the adapted columns."""
        embeddings = require_text_encoder(self.text_member or self.base).embed_texts(texts)
        return pad_columns(embeddings, slice(self.base.dimensions, None), self.dimensions)

    def create_label_scorer(self, labels: Sequence[str]) -> LabelScorer:
        """Returns a zero-shot classifier that averages the base's logits over all tiles."""
        base_scorer = require_text_encoder(self.base).create_label_scorer(labels)
        return lambda outputs: np.mean([base_scorer(tile.load_outputs()) for tile in outputs["base"]], 0)


def _serialize_adapted(encoder: AdaptedEncoder) -> tuple[dict[str, Any], dict[str, Any]]:
    return {"params": {"adapter": encoder.params, "centre": encoder.center}}, {}


def _deserialize_adapted(stored: StoredEncoder) -> AdaptedEncoder:
    params = stored.variables["params"]
    return AdaptedEncoder(stored.children[0], params["centre"], params["adapter"])


register_codec(EncoderCodec("adapted", AdaptedEncoder, _serialize_adapted, _deserialize_adapted))
