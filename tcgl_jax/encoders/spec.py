"""The architecture and input format of a TCGL backbone."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from tcgl_jax.data_pipelines.video.formats import ClipFormat
from tcgl_jax.models.backbones.base import VideoBackbone
from tcgl_jax.models.backbones.features import compute_stage_feature_maps, global_average_pool
from tcgl_jax.models.backbones.registry import create_backbone
from tcgl_jax.models.normalization import Mode
from tcgl_jax.models.preprocessing.transforms import Preprocessing
from tcgl_jax.runtime import precision

# A narrower network is bound by memory bandwidth rather than arithmetic, which affects the choice of dtype.
_MIN_COMPUTE_BOUND_WIDTH = 64
# These names are stored with the weights, and are hashed into an encoder's identity.
_CLIP_KEYS = ("frames", "size", "input", "frame_rate", "short_side", "squash_width")
_OPTIONAL_MODEL_KEYS = ("region_size", "histogram_features")


@dataclasses.dataclass(frozen=True)
class EncoderSpec:
    """Everything that defines a backbone encoder except its weights: a config's `model` and `clip` sections.

    Attributes:
        backbone: The backbone's registered name.
        width: The number of channels in the first stage.
        depth: The number of blocks in each stage.
        clip: The format of the input clips.
        region_size: The side, in pixels, to which the moving region is resized. 0 means `clip.size`.
        histogram_features: The number of histogram features that are appended to the network's embedding.
    """

    backbone: str
    width: int
    depth: tuple[int, ...]
    clip: ClipFormat
    region_size: int = 0
    histogram_features: int = 0

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "EncoderSpec":
        """Returns the spec that the "model" and "clip" sections of `config` describe."""
        model = config["model"]
        clip = ClipFormat(**config["clip"])
        optional_fields = {key: model.get(key, 0) for key in _OPTIONAL_MODEL_KEYS}
        return cls(model["backbone"], model["width"], tuple(model["depth"]), clip, **optional_fields)

    def to_config(self, omit_unused: bool = False) -> dict[str, Any]:
        """Inverts `from_config`.

        Args:
            omit_unused: Whether to omit the optional keys that are 0, which gives the form that is stored and hashed.

        Returns:
            A dict with the sections "clip" and "model".
        """
        model = {"backbone": self.backbone, "width": self.width, "depth": self.depth}
        model |= {key: getattr(self, key) for key in _OPTIONAL_MODEL_KEYS if getattr(self, key) or not omit_unused}
        return {"clip": {key: getattr(self.clip, key) for key in _CLIP_KEYS}, "model": model}

    @property
    def input_size(self) -> int:
        """The side of the network's input, in pixels."""
        return self.region_size if self.region_size and self.clip.crops_to_motion else self.clip.size

    @property
    def dimensions(self) -> int:
        """The length of the embedding."""
        *_, channel_count = self.get_stage_shapes(self.clip.size)[-1]
        return channel_count + self.histogram_features

    def create_network(self, rematerialize: bool = False) -> VideoBackbone:
        """Returns the Flax module. With `rematerialize`, its backward pass recomputes activations to save memory."""
        return create_backbone(self.backbone, self.width, self.depth, rematerialize, self.histogram_features)

    def create_preprocessing(self, dtype: str, color_jitter: float = 0.0, gray_rate: float = 0.0) -> Preprocessing:
        """Returns the transform from uint8 clips to the network's input.

        Args:
            dtype: The requested precision, or "auto".
            color_jitter: The strength of color jitter in training.
            gray_rate: The probability of conversion to grayscale in training.
        """
        compute_dtype = self.resolve_compute_dtype(dtype)
        return Preprocessing(self.clip.input, compute_dtype, color_jitter, gray_rate, self.input_size)

    def resolve_compute_dtype(self, dtype: str) -> jnp.dtype:
        """Returns the dtype in which this network computes on this device, for the requested `dtype` or "auto"."""
        return precision.resolve_compute_dtype(dtype, is_memory_bound=self.width < _MIN_COMPUTE_BOUND_WIDTH)

    def init_variables(self, seed: int) -> Any:
        """Returns the network's variable collections, randomly initialized from `seed`."""
        _, variables = self._init_with_feature_maps(seed, self.clip.size)
        return variables

    def get_variable_shapes(self) -> Any:
        """Returns the network's variable collections, with a `jax.ShapeDtypeStruct` for each array."""
        _, variable_shapes = self._trace_shapes(self.clip.size)
        return variable_shapes

    def get_stage_shapes(self, size: int) -> list[tuple[int, ...]]:
        """Returns each stage's output shape (t, h, w, channels), for square frames of `size` pixels."""
        feature_maps, _ = self._trace_shapes(size)
        return [feature_map.shape[1:] for feature_map in feature_maps]

    def _init_with_feature_maps(self, seed: int, size: int) -> tuple[list[jax.Array], Any]:
        def call_all_submodules(network: VideoBackbone) -> list[jax.Array]:
            clips = jnp.zeros((1, self.clip.frames, size, size, 3))
            feature_maps = compute_stage_feature_maps(network, clips, Mode.EVAL)
            if self.histogram_features:
                network.fusion.standardize(global_average_pool(feature_maps[-1]), Mode.EVAL)
            return feature_maps

        return self.create_network().init_with_output(jax.random.key(seed), method=call_all_submodules)

    @functools.lru_cache(maxsize=16)  # noqa: B019  The cache keeps specs alive, but a spec is only a few numbers.
    def _trace_shapes(self, size: int) -> Any:
        return jax.eval_shape(lambda: self._init_with_feature_maps(0, size))
