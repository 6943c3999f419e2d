"""An ImageNet ResNet-50, applied to each frame."""

import dataclasses
import functools
import re
from typing import Any

import numpy as np

from tcgl_jax.data_pipelines.sampling.specs import ClipSamplingSpec, UniformSampler, WindowSampler
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.encoders.base import DEFAULT_CLIP_COUNT
from tcgl_jax.encoders.pretrained.hub import HubEncoder, register_hub_encoder
from tcgl_jax.encoders.registry import register_model_type
from tcgl_jax.errors import UserError
from tcgl_jax.models.pretrained.image_resnet import ImageResNet

_IMAGE_SIZE = 224
_FRAME_FORMAT = FrameFormat(short_side=_IMAGE_SIZE)
_FRAMES_PER_CLIP = 8
_SEGMENT_FRAME_COUNT = 16
_SEGMENT_FRAME_STRIDE = 3
_BATCH_NORM_EPSILON = 1e-5


def _to_flax_module_name(torch_layer: str) -> str:
    if match := re.search(r"stages\.(\d+)\.layers\.(\d+)\.(.+)", torch_layer):
        stage, block, layer = match.groups()
        return f"stage{stage}_block{block}_{layer.replace('layer.', 'conv')}"
    return "stem"


def _fold_batch_norm(tensors: dict[str, np.ndarray], torch_layer: str) -> dict[str, np.ndarray]:
    """Returns the kernel [1, H, W, in, out] and the bias that equal a convolution followed by its batch norm."""
    gamma, beta, mean, variance = (
        tensors[f"{torch_layer}.normalization.{name}"] for name in ("weight", "bias", "running_mean", "running_var")
    )
    scale = gamma / np.sqrt(variance + _BATCH_NORM_EPSILON)
    kernel = tensors[f"{torch_layer}.convolution.weight"].transpose(2, 3, 1, 0)[None]
    return {"kernel": kernel * scale, "bias": beta - mean * scale}


@dataclasses.dataclass(frozen=True, eq=False)
class ResNet50Encoder(HubEncoder):
    """Embeds each frame of a clip independently."""

    REPOSITORY = "microsoft/resnet-50"
    REVISION = "34c2154c194f829b11125337b98c8f5f9965ff19"
    WEIGHTS_DIGEST = "9c6061af1f450bb0847e529fd742aa5066017be379c71bbf5546b198e5b13a1e"
    TRAINING_DATA = "ImageNet with its labels"

    @functools.cached_property
    def tower(self) -> ImageResNet:
        """The network that `model_config` describes."""
        config = self.model_config
        has_custom_strides = config["downsample_in_first_stage"] or config.get("downsample_in_bottleneck")
        if has_custom_strides or config["layer_type"] != "bottleneck" or config["hidden_act"] != "relu":
            raise ValueError("layer_type must be bottleneck, hidden_act relu, and the downsample_in_* keys false")
        return ImageResNet(
            config["embedding_size"], tuple(config["hidden_sizes"]), tuple(config["depths"]), self.compute_dtype
        )

    @property
    def pretrained_dimensions(self) -> int:
        """The number of channels in the last stage."""
        return self.tower.widths[-1]

    def load_pretrained_params(self, dtype: np.dtype) -> Any:
        """Returns the parameters in float32, with each batch norm folded into its convolution."""
        tensors = dict(
            self.weights.read_tensors(name for name in self.weights.tensor_names if "classifier" not in name)
        )
        layers = [name.removesuffix(".convolution.weight") for name in tensors if "convolution" in name]
        try:
            return {_to_flax_module_name(layer): _fold_batch_norm(tensors, layer) for layer in layers}
        except KeyError as error:
            raise UserError(f"The weights in {self.directory} do not fit the network: {error} is missing.") from None

    def get_video_sampling_spec(self, max_clips: int = DEFAULT_CLIP_COUNT) -> ClipSamplingSpec:
        """Returns the spec of 8 uniformly spaced frames from each window of about 10 seconds."""
        return ClipSamplingSpec(_FRAME_FORMAT, _IMAGE_SIZE, UniformSampler(_FRAMES_PER_CLIP, max_clips))

    def get_segment_sampling_spec(self, max_segments: int) -> ClipSamplingSpec:
        """Returns the spec of every third frame of consecutive 16-frame windows."""
        sampler = WindowSampler(_SEGMENT_FRAME_COUNT, max_segments, _SEGMENT_FRAME_STRIDE)
        return ClipSamplingSpec(_FRAME_FORMAT, _IMAGE_SIZE, sampler)


register_hub_encoder("resnet50", ResNet50Encoder)
register_model_type("resnet", ResNet50Encoder.from_directory)
