"""An ensemble of encoders, whose embedding is the concatenation of its members' unit vectors."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tcgl_jax.data_pipelines.sampling.specs import ClipSamplingSpec
from tcgl_jax.encoders.base import ClipSelection, Encoder
from tcgl_jax.encoders.calibration import Calibration, SearchProfile
from tcgl_jax.encoders.composition import compute_timelines, get_member_columns, pad_columns
from tcgl_jax.encoders.network import NetworkEncoder
from tcgl_jax.encoders.registry import EncoderCodec, StoredEncoder, register_codec
from tcgl_jax.encoders.text import LabelScorer, find_text_members, require_text_encoder
from tcgl_jax.errors import UnreadableVideoError
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.features.extraction import (
    REQUEST_CHUNK_SIZE,
    ExtractionRequest,
    ExtractionResult,
    ExtractionResults,
    extract_features,
)
from tcgl_jax.features.segment_features import EncoderOutputs, SegmentFeatures
from tcgl_jax.utils.arrays import l2_normalize, normalize_by_mean_norm, resample_rows
from tcgl_jax.utils.files import compute_fingerprint


def _find_segment_at(segments: list[SegmentFeatures], seconds: float) -> SegmentFeatures:
    """Returns the first of `segments` that ends after `seconds`, or else the last."""
    return next((features for features in segments if features.segment.end > seconds), segments[-1])


@dataclasses.dataclass(frozen=True, eq=False)
class EnsembleEncoder(Encoder):
    """Concatenates the unit vectors of `members`, so that its cosine similarity is the mean of theirs.

    Each member caches its own features. The ensemble's segments are those of its first member.
    """

    @classmethod
    def from_encoders(cls, encoders: Sequence[Encoder], dtype: str) -> "EnsembleEncoder":
        """Returns the ensemble of `encoders`, in which any nested ensemble is replaced by its members."""
        members = tuple(member for encoder in encoders for member in encoder.members or [encoder])
        id_sets = [member.training_video_ids for member in members if member.training_video_ids is not None]
        training_video_ids = frozenset[str]().union(*id_sets) if len(id_sets) == len(members) else None
        return cls(members=members, dtype=dtype, training_video_ids=training_video_ids)

    @property
    def identity(self) -> str:
        """A hash of the members' identities, in order."""
        return compute_fingerprint([member.identity for member in self.members])

    @property
    def dimensions(self) -> int:
        """The sum of the members' dimensions."""
        return sum(member.dimensions for member in self.members)

    @property
    def frame_size(self) -> int:
        """The first member's frame size."""
        return self.members[0].frame_size

    @property
    def training_data_description(self) -> str:
        """A phrase that names every member's training data."""
        return "; and ".join(member.training_data_description for member in self.members)

    @property
    def supports_text(self) -> bool:
        """Whether any member supports text."""
        return any(member.supports_text for member in self.members)

    @property
    def search_profile(self) -> SearchProfile:
        """The mean of the members' calibrations, for each query kind that all of them are calibrated for."""
        member_calibrations = [member.search_profile.calibrations for member in self.members]
        mean_calibrations = {}
        for kind in member_calibrations[0]:
            if all(kind in calibrations for calibrations in member_calibrations):
                midpoint, width = np.mean([calibrations[kind] for calibrations in member_calibrations], 0).tolist()
                mean_calibrations[kind] = Calibration(midpoint, width)
        return SearchProfile(mean_calibrations)

    def normalize_embeddings(self, embeddings: np.ndarray) -> np.ndarray:
        """Normalizes each member's columns of `embeddings` [..., D], and then the whole vector."""
        member_vectors = [
            member.normalize_embeddings(embeddings[..., columns])
            for member, columns in zip(self.members, get_member_columns(self), strict=True)
        ]
        return l2_normalize(np.concatenate(member_vectors, -1))

    def to_segment_features(self, features: np.ndarray, max_segments: int) -> np.ndarray:
        """Converts `features` [tiles, segments, D] to [segments, 1, D]. The members have applied `max_segments`."""
        return features.mean(0)[:, None]

    def extract(
        self, requests: Sequence[ExtractionRequest], clip_selection: ClipSelection, feature_cache: FeatureCache
    ) -> ExtractionResults:
        """Extracts each member's features, and concatenates them. See `Encoder.extract`."""
        distinct_member_count = len(set(self.members))
        # A request's results are held until its last member has finished, so chunking bounds their memory.
        for chunk_start in range(0, len(requests), REQUEST_CHUNK_SIZE):
            chunk = requests[chunk_start : chunk_start + REQUEST_CHUNK_SIZE]
            partial_results: dict[int, dict[Encoder, ExtractionResult]] = collections.defaultdict(dict)
            for index, member, result in self._extract_members(chunk, clip_selection, feature_cache):
                partial_results[index][member] = result
                if len(partial_results[index]) == distinct_member_count:
                    yield chunk_start + index, self._merge_results(partial_results.pop(index), clip_selection)

    def _extract_members(
        self, requests: Sequence[ExtractionRequest], clip_selection: ClipSelection, feature_cache: FeatureCache
    ) -> Iterator[tuple[int, Encoder, ExtractionResult]]:
        """Yields (request index, member, result). Networks with the same sampling spec share one decoding pass."""
        networks_by_spec: dict[ClipSamplingSpec, list[NetworkEncoder]] = collections.defaultdict(list)
        for member in self.members:
            if isinstance(member, NetworkEncoder):
                networks_by_spec[member.get_sampling_spec(clip_selection)].append(member)
            else:
                for index, result in member.extract(requests, clip_selection, feature_cache):
                    yield index, member, result
        for sampling_spec, networks in networks_by_spec.items():
            for index, results in extract_features(networks, sampling_spec, requests, feature_cache):
                for network, result in zip(networks, results, strict=True):
                    yield index, network, result

    def _merge_results(
        self, results: dict[Encoder, ExtractionResult], clip_selection: ClipSelection
    ) -> ExtractionResult:
        """Aligns the members' segments in time, and concatenates them. Any member's error or empty result prevails."""
        segments_by_member = []
        for member in self.members:
            result = results[member]
            if isinstance(result, UnreadableVideoError) or not result:
                return result
            segments_by_member.append(result)
        merged_segments = []
        for features in segments_by_member[0]:
            midpoint_seconds = (features.segment.start + features.segment.end) / 2
            aligned_features = [_find_segment_at(segments, midpoint_seconds) for segments in segments_by_member]
            merged_segments.append(self._concatenate_features(aligned_features, clip_selection))
        return merged_segments

    def _concatenate_features(
        self, member_features: list[SegmentFeatures], clip_selection: ClipSelection
    ) -> SegmentFeatures:
        """Returns one segment's features [tiles, steps, D], with the most tiles and steps that any member has.

        The output "members" is an object array [tiles, members] of the members' own `SegmentFeatures`.
        """
        tiles_by_member = [features.split_tiles() for features in member_features]
        tile_count = max(len(tiles) for tiles in tiles_by_member)
        timelines_by_member = []
        member_tiles = np.empty((tile_count, len(self.members)), object)
        for member_index, (member, tiles) in enumerate(zip(self.members, tiles_by_member, strict=True)):
            tile_indices = np.arange(tile_count) * len(tiles) // tile_count
            timelines = normalize_by_mean_norm(compute_timelines(member, tiles, clip_selection))
            timelines_by_member.append(timelines[tile_indices])
            member_tiles[:, member_index] = [tiles[tile_index] for tile_index in tile_indices]

        step_count = max(timelines.shape[1] for timelines in timelines_by_member)
        resampled_timelines = [resample_rows(timelines, step_count) for timelines in timelines_by_member]
        features = np.concatenate(resampled_timelines, -1) / len(self.members) ** 0.5
        return SegmentFeatures(
            member_features[0].segment._replace(tile_count=tile_count),
            features,
            load_outputs=lambda: {"features": features, "members": member_tiles},
            is_newly_encoded=any(item.is_newly_encoded for item in member_features),
        )

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Returns [len(texts), D]: the preferred text member's embeddings, with zeros in the other members' columns."""
        require_text_encoder(self)
        member = find_text_members(self)[0]
        columns = get_member_columns(self)[self.members.index(member)]
        return pad_columns(require_text_encoder(member).embed_texts(texts), columns, self.dimensions)

    def create_label_scorer(self, labels: Sequence[str]) -> LabelScorer:
        """Returns a zero-shot classifier that averages logits over all tiles and all members that support text."""
        scorers = [
            (self.members.index(member), require_text_encoder(member).create_label_scorer(labels))
            for member in find_text_members(self)
        ]

        def compute_mean_logits(outputs: EncoderOutputs) -> np.ndarray:
            logits = []
            for member_index, scorer in scorers:
                logits += [scorer(tile[member_index].load_outputs()) for tile in outputs["members"]]
            return np.mean(logits, 0)

        return compute_mean_logits


def _serialize_ensemble(encoder: EnsembleEncoder) -> tuple[dict[str, Any], dict[str, Any]]:
    return {"params": {}}, {}


def _deserialize_ensemble(stored: StoredEncoder) -> EnsembleEncoder:
    return EnsembleEncoder.from_encoders(stored.children, stored.dtype)


register_codec(EncoderCodec("joined", EnsembleEncoder, _serialize_ensemble, _deserialize_ensemble))
