"""The TARN paper's encoder: the fc7 layer of C3D, trained on Sports-1M."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tcgl_jax.data_pipelines.sampling.specs import ClipSamplingSpec, MultiClipSampler, WindowSampler
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.encoders.base import DEFAULT_CLIP_COUNT
from tcgl_jax.encoders.network import NetworkEncoder, compute_weights_fingerprint, require_clip_shape
from tcgl_jax.encoders.registry import EncoderCodec, StoredEncoder, register_codec
from tcgl_jax.features.segment_features import EncoderOutputs
from tcgl_jax.models.pretrained.sports_c3d import SportsC3D
from tcgl_jax.runtime import mesh, precision
from tcgl_jax.runtime.compilation import get_shared_jit

_FRAME_FORMAT = FrameFormat(short_side=128, squash_width=171)
_FRAME_COUNT = 16
_CROP_SIZE = 112
_CROP_OFFSET = (8, 30)
_FC7_WIDTH_MULTIPLIER = 64
_STORED_WIDTH_KEY = "sports_c3d_width"


def get_variable_shapes(width: int) -> Any:
    """Returns the variables of a C3D with `width` channels in its first layer, as `jax.ShapeDtypeStruct`s."""
    clips = jax.ShapeDtypeStruct((1, _FRAME_COUNT, _CROP_SIZE, _CROP_SIZE, 3), np.uint8)
    return jax.eval_shape(SportsC3D(width).init, jax.random.key(0), clips)


def _compute_features(network: SportsC3D, variables: Any, clips: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return jnp.asarray(network.apply(variables, clips))[:, None]


@dataclasses.dataclass(frozen=True, eq=False)
class SportsC3DEncoder(NetworkEncoder):
    """The Sports-1M C3D up to fc7. `import_encoder` creates it from the user's `c3d.pickle`.

    Attributes:
        width: The number of channels in the first layer, which is 64 in the published network.
        variables: The network's variable collections, as NumPy arrays.
    """

    width: int
    variables: Any = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return "the Sports-1M C3D, up to fc7"

    @property
    def identity(self) -> str:
        """A hash of the weights."""
        return compute_weights_fingerprint(self.variables)

    @property
    def dimensions(self) -> int:
        """The width of fc7."""
        return _FC7_WIDTH_MULTIPLIER * self.width

    @property
    def training_data_description(self) -> str:
        """A phrase that names the training data."""
        return "Sports-1M with its labels"

    @property
    def compute_dtype(self) -> np.dtype:
        """The resolved dtype. float16 would overflow, since the inputs range to 255 and no layer normalizes."""
        return precision.resolve_compute_dtype(self.dtype, overflows_float16=True)

    @functools.cached_property
    def _device_variables(self) -> Any:
        return mesh.replicate_on_local_devices(self.variables)

    def get_video_sampling_spec(self, max_clips: int = DEFAULT_CLIP_COUNT) -> ClipSamplingSpec:
        """Returns the spec of `max_clips` evenly spaced clips of 16 frames."""
        return ClipSamplingSpec(_FRAME_FORMAT, _CROP_SIZE, MultiClipSampler(_FRAME_COUNT, max_clips), _CROP_OFFSET)

    def get_segment_sampling_spec(self, max_segments: int) -> ClipSamplingSpec:
        """Returns the spec of at most `max_segments` consecutive clips of 16 frames."""
        return ClipSamplingSpec(_FRAME_FORMAT, _CROP_SIZE, WindowSampler(_FRAME_COUNT, max_segments), _CROP_OFFSET)

    def encode(self, clips: np.ndarray) -> EncoderOutputs:
        """Maps uint8 `clips` [B, 16, 112, 112, 3] to "features" [B, 1, D], which are fc7 before its ReLU."""
        require_clip_shape(clips, "The Sports-1M C3D", _FRAME_COUNT, _CROP_SIZE)
        jitted_fn = get_shared_jit(_compute_features, static_arg_count=1)
        return {"features": jitted_fn(SportsC3D(self.width, self.compute_dtype), self._device_variables, clips)}


def _serialize_c3d(encoder: SportsC3DEncoder) -> tuple[dict[str, Any], dict[str, Any]]:
    return encoder.variables, {_STORED_WIDTH_KEY: encoder.width}


def _deserialize_c3d(stored: StoredEncoder) -> SportsC3DEncoder:
    return SportsC3DEncoder(stored.metadata[_STORED_WIDTH_KEY], stored.variables)


def _get_stored_shapes(metadata: dict[str, Any]) -> tuple[Any, int]:
    width = metadata[_STORED_WIDTH_KEY]
    return get_variable_shapes(width), _FC7_WIDTH_MULTIPLIER * width


register_codec(
    EncoderCodec(
        "sports_c3d", SportsC3DEncoder, _serialize_c3d, _deserialize_c3d, _get_stored_shapes, _STORED_WIDTH_KEY
    )
)
