"""A TCGL backbone with its weights and its preprocessing, as an encoder."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tcgl_jax.data_pipelines.sampling.specs import ClipSamplingSpec, JpegSamplingSpec, MultiClipSampler, WindowSampler
from tcgl_jax.encoders.activation_maps import compute_activation_map
from tcgl_jax.encoders.base import DEFAULT_CLIP_COUNT
from tcgl_jax.encoders.network import NetworkEncoder, compute_weights_fingerprint
from tcgl_jax.encoders.registry import EncoderCodec, StoredEncoder, register_codec
from tcgl_jax.encoders.spec import EncoderSpec
from tcgl_jax.features.prepared_features import VideoBatchFeatures
from tcgl_jax.features.segment_features import EncoderOutputs
from tcgl_jax.models.end_to_end import embed_clips
from tcgl_jax.models.normalization import Mode
from tcgl_jax.models.preprocessing.transforms import Preprocessing
from tcgl_jax.ops.dispatch import map_over_clips
from tcgl_jax.ops.pooling import max_pool
from tcgl_jax.runtime import mesh
from tcgl_jax.runtime.compilation import FAST_COMPILE_OPTIONS, get_shared_jit
from tcgl_jax.utils.files import compute_fingerprint


def _compute_clip_features(
    spec: EncoderSpec, preprocessing: Preprocessing, feature: str, variables: Any, clips: jax.Array
) -> jax.Array:
    """Maps uint8 `clips` [B, T, H, W, 3] to [B, D]: the embedding, or for "map" the max-pooled last feature map."""
    network = spec.create_network().bind(variables)
    if feature == "map":
        feature_map = network(preprocessing(clips).astype(preprocessing.dtype), Mode.EVAL)
        return max_pool(feature_map, (1, 2, 2)).reshape(len(clips), -1).astype(jnp.float32)
    return embed_clips(network, preprocessing, clips, Mode.EVAL)


def _compute_video_features(
    spec: EncoderSpec, preprocessing: Preprocessing, feature: str, variables: Any, clips: jax.Array
) -> VideoBatchFeatures:
    """Returns the features of uint8 `clips` [videos, clips, T, H, W, 3]."""
    encode_clips = functools.partial(_compute_clip_features, spec, preprocessing, feature, variables)
    clip_features = map_over_clips(encode_clips, clips)
    embeddings = clip_features.mean(1)
    if spec.clip.is_motion_only:
        # All static videos have the same input, so they get zero features instead of matching each other.
        has_motion = preprocessing.has_motion(clips).any(1, keepdims=True)
        embeddings *= has_motion
        clip_features *= has_motion[..., None]
    return VideoBatchFeatures(embeddings, clip_features if feature == "pooled" else None)


@dataclasses.dataclass(frozen=True, eq=False)
class BackboneEncoder(NetworkEncoder):
    """A 3D convolutional backbone. Only this kind of encoder can be trained on prepared frames, or explained.

    Attributes:
        spec: The architecture and the input format.
        variables: The backbone's variable collections, as NumPy arrays.
    """

    spec: EncoderSpec
    variables: Any = dataclasses.field(repr=False)

    @classmethod
    def from_seed(cls, spec: EncoderSpec, seed: int, dtype: str = "auto") -> "BackboneEncoder":
        """Returns an untrained encoder whose weights are randomly initialized from `seed`."""
        init_variables = jax.jit(lambda: spec.init_variables(seed), compiler_options=FAST_COMPILE_OPTIONS)
        return cls(spec, jax.device_get(init_variables()), dtype=dtype, training_video_ids=frozenset())

    def __str__(self) -> str:
        spec = self.spec
        return f"{spec.backbone} of width {spec.width} and depth {spec.depth}, with {spec.clip.input} input"

    @functools.cached_property
    def weights_fingerprint(self) -> str:
        """A hash of the weights alone."""
        return compute_weights_fingerprint(self.variables)

    @property
    def identity(self) -> str:
        """A hash of the weights and the spec."""
        return compute_fingerprint([self.weights_fingerprint, self.spec.to_config(omit_unused=True)])

    @property
    def dimensions(self) -> int:
        """The length of an embedding."""
        return self.spec.dimensions

    @property
    def training_data_description(self) -> str:
        """A phrase that names the training data."""
        if self.training_video_ids is None:
            return "Kinetics-400 with its labels" if self.spec.clip.input == "kinetics" else "unknown videos (imported)"
        if not self.training_video_ids:
            return "nothing"
        return "its run's videos, with labels" if self.classes else "its run's videos, without labels"

    @property
    def compute_dtype(self) -> np.dtype:
        """The dtype that `dtype` resolves to for this network on this device."""
        return self.spec.resolve_compute_dtype(self.dtype)

    @property
    def preprocessing(self) -> Preprocessing:
        """The transform from uint8 clips to the network's input, without augmentation."""
        return self.spec.create_preprocessing(self.dtype)

    @functools.cached_property
    def device_variables(self) -> Any:
        """`variables`, replicated on the local devices."""
        return mesh.replicate_on_local_devices(self.variables)

    def get_video_sampling_spec(self, max_clips: int = DEFAULT_CLIP_COUNT) -> ClipSamplingSpec:
        """Returns the evaluation protocol: `max_clips` evenly spaced clips, JPEG-compressed like prepared frames."""
        clip = self.spec.clip
        sampler = MultiClipSampler(clip.frames, max_clips, keep_speed=clip.crops_to_motion)
        return JpegSamplingSpec(clip.frame_format, clip.size, sampler)

    def get_segment_sampling_spec(self, max_segments: int) -> ClipSamplingSpec:
        """Returns the spec of at most `max_segments` consecutive clips."""
        clip = self.spec.clip
        sampler = WindowSampler(clip.frames, max_segments, keep_speed=clip.crops_to_motion)
        return ClipSamplingSpec(clip.frame_format, clip.size, sampler)

    def encode(self, clips: np.ndarray) -> EncoderOutputs:
        """Maps uint8 `clips` [B, T, H, W, 3] to "features" [B, 1, D]."""
        jitted_fn = get_shared_jit(_compute_clip_features, static_arg_count=3)
        return {"features": jitted_fn(self.spec, self.preprocessing, "pooled", self.device_variables, clips)[:, None]}

    def is_blank(self, clips: np.ndarray) -> bool:
        """Returns whether the network's input is motion only, and none of `clips` has any."""
        return self.spec.clip.is_motion_only and not any(self.preprocessing.has_motion(clip) for clip in clips)

    def create_sharded_features_fn(self, feature: str) -> Callable[[jax.Array], VideoBatchFeatures]:
        """Returns a function that encodes videos on the devices of all hosts.

        Args:
            feature: "pooled" for the embedding, or "map" for the flattened last feature map.

        Returns:
            A function of sharded uint8 clips [videos, clips, T, H, W, 3].
        """
        jitted_fn = get_shared_jit(_compute_video_features, static_arg_count=3)
        return functools.partial(jitted_fn, self.spec, self.preprocessing, feature, mesh.replicate(self.variables))

    def create_sharded_embed_fn(self, feature: str) -> Callable[[jax.Array], jax.Array]:
        """Returns a function like that of `create_sharded_features_fn` which gives only the embeddings [videos, D]."""
        features_fn = self.create_sharded_features_fn(feature)
        return lambda clips: features_fn(clips).embeddings

    def compute_activation_map(
        self, frames: np.ndarray, class_weights: np.ndarray, height: int, width: int
    ) -> np.ndarray:
        """Computes where and when a video contributes to the score `embedding @ class_weights`.

        Args:
            frames: uint8 RGB [T, H, W, 3], in the frame format of `spec.clip`.
            class_weights: [D].
            height: The height of the result, in pixels.
            width: The width of the result, in pixels.

        Returns:
            A heat map [T, height, width], scaled to [0, 1]. It is zero for a blank video.
        """
        if self.is_blank(frames[None]):
            return np.zeros((len(frames), height, width), np.float32)
        return compute_activation_map(
            self.spec, self.preprocessing, self.device_variables, frames, class_weights, height, width
        )


def _serialize_backbone(encoder: BackboneEncoder) -> tuple[dict[str, Any], dict[str, Any]]:
    return encoder.variables, {"config": encoder.spec.to_config(omit_unused=True)}


def _deserialize_backbone(stored: StoredEncoder) -> BackboneEncoder:
    return BackboneEncoder(EncoderSpec.from_config(stored.metadata["config"]), stored.variables)


def _get_stored_shapes(metadata: dict[str, Any]) -> tuple[Any, int]:
    spec = EncoderSpec.from_config(metadata["config"])
    return spec.get_variable_shapes(), spec.dimensions


register_codec(
    EncoderCodec(
        "backbone", BackboneEncoder, _serialize_backbone, _deserialize_backbone, _get_stored_shapes, marker_key="config"
    )
)
