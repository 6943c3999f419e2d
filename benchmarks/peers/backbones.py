"""The 3D backbones in PyTorch. Submodules have the names of the Flax ones, so that both can load the same weights."""

import collections
import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.peer_options import PeerOptions

Shape = tuple[int, ...]
# Takes the input channels, output channels, kernel size and stride.
ConvFactory = Callable[[int, int, Shape, Shape], nn.Module]

_C3D_WIDTH_MULTIPLIERS = {"1": 1, "2": 2, "3a": 4, "3b": 4, "4a": 8, "4b": 8, "5a": 8, "5b": 8}
_C3D_TEMPORAL_POOL_SIZES = {"1": 1, "2": 2, "3b": 2, "4b": 2}  # for the layers that a pooling layer follows


class BackboneConfig(NamedTuple):
    """A backbone's architecture.

    Attributes:
        name: "r3d", "r3d_light", "r2plus1d" or "c3d".
        width: The number of channels in the first stage.
        depth: The number of residual blocks in each of the four stages, 0 or 1. C3D ignores it.
    """

    name: str
    width: int
    depth: Shape


def make_sequential(**modules: nn.Module) -> nn.Sequential:
    """Returns an `nn.Sequential` whose children are named by the keywords."""
    return nn.Sequential(collections.OrderedDict(modules))


def _make_conv(in_channels: int, out_channels: int, kernel_size: Shape, stride: Shape, bias: bool = False) -> nn.Module:
    padding = tuple(size // 2 for size in kernel_size)
    return nn.Conv3d(in_channels, out_channels, kernel_size, stride, padding, bias=bias)


def _make_factorized_conv(in_channels: int, out_channels: int, kernel_size: Shape, stride: Shape) -> nn.Module:
    """Returns a (2+1)D convolution with as many parameters as the 3D convolution of the same shape."""
    t, h, w = kernel_size
    mid_channels = t * h * w * in_channels * out_channels // (h * w * in_channels + t * out_channels)
    return make_sequential(
        spatial_conv=_make_conv(in_channels, mid_channels, (1, h, w), (1, *stride[1:])),
        bn=nn.BatchNorm3d(mid_channels),
        relu=nn.ReLU(inplace=True),
        temporal_conv=_make_conv(mid_channels, out_channels, (t, 1, 1), (stride[0], 1, 1)),
    )


class _ResidualBlock(nn.Module):
    def __init__(self, make_conv: ConvFactory, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        strides = (stride, stride, stride)
        self.conv1 = make_conv(in_channels, out_channels, (3, 3, 3), strides)
        self.bn1 = nn.BatchNorm3d(out_channels)
        self.conv2 = make_conv(out_channels, out_channels, (3, 3, 3), (1, 1, 1))
        self.bn2 = nn.BatchNorm3d(out_channels)
        self.downsampleconv = make_conv(in_channels, out_channels, (1, 1, 1), strides) if stride > 1 else nn.Identity()
        self.downsamplebn = nn.BatchNorm3d(out_channels) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn1(self.conv1(x)).relu_()
        residual = self.bn2(self.conv2(residual))
        return (residual + self.downsamplebn(self.downsampleconv(x))).relu_()


def _build_resnet(config: BackboneConfig) -> nn.Sequential:
    make_conv = _make_factorized_conv if config.name == "r2plus1d" else _make_conv
    blocks = {}
    for stage, block_count in enumerate(config.depth):
        if block_count:
            in_channels = config.width << max(0, stage - 1)
            stride = 2 if stage else 1
            blocks[f"conv{stage + 2}_block1"] = _ResidualBlock(make_conv, in_channels, config.width << stage, stride)
    stem_kernel_size = (1, 5, 5) if config.name == "r3d_light" else (3, 7, 7)
    stem = make_conv(3, config.width, stem_kernel_size, (1, 2, 2))
    return make_sequential(conv1=stem, bn1=nn.BatchNorm3d(config.width), relu=nn.ReLU(inplace=True), **blocks)


class _MaxPool(nn.Module):
    """Max pooling whose temporal window shrinks to fit a short clip."""

    def __init__(self, temporal_size: int) -> None:
        super().__init__()
        self.temporal_size = temporal_size

    def forward(self, x: Tensor) -> Tensor:
        return functional.max_pool3d(x, (min(self.temporal_size, x.shape[2]), 2, 2))


def _build_c3d(width: int) -> nn.Sequential:
    layers: dict[str, nn.Module] = {}
    in_channels = 3
    for name, multiplier in _C3D_WIDTH_MULTIPLIERS.items():
        out_channels = multiplier * width
        layers[f"conv{name}"] = _make_conv(in_channels, out_channels, (3, 3, 3), (1, 1, 1), bias=True)
        layers[f"bn{name}"] = nn.BatchNorm3d(out_channels)
        layers[f"relu{name}"] = nn.ReLU(inplace=True)
        if name in _C3D_TEMPORAL_POOL_SIZES:
            layers[f"pool{name}"] = _MaxPool(_C3D_TEMPORAL_POOL_SIZES[name])
        in_channels = out_channels
    return make_sequential(**layers)


def build_backbone(config: BackboneConfig) -> nn.Sequential:
    """Returns a network that maps clips [N, 3, T, H, W] to feature maps [N, 8 * width, T', H', W']."""
    return _build_c3d(config.width) if config.name == "c3d" else _build_resnet(config)


def load_weights(model: nn.Module, weights: Mapping[str, np.ndarray]) -> None:
    """Loads `weights` from `seeded_inputs.to_torch_weights` into `model`. Flax has no batch counters to load."""
    counters = {name: value for name, value in model.state_dict().items() if name.endswith("num_batches_tracked")}
    model.load_state_dict(counters | {name: torch.tensor(value) for name, value in weights.items()})


def fold_batch_norm(model: nn.Module) -> None:
    """Sets `model` to evaluation mode, and folds each batch norm layer into the convolution that precedes it."""
    for parent in list(model.eval().modules()):
        for (previous_name, previous), (name, layer) in itertools.pairwise(list(parent.named_children())):
            if not isinstance(layer, nn.BatchNorm3d):
                continue
            if isinstance(previous, nn.Conv3d):
                setattr(parent, previous_name, nn.utils.fuse_conv_bn_eval(previous, layer))
            else:  # A (2+1)D convolution.
                previous.temporal_conv = nn.utils.fuse_conv_bn_eval(previous.temporal_conv, layer)
            setattr(parent, name, nn.Identity())


def get_memory_format(options: PeerOptions) -> torch.memory_format:
    """Returns the memory layout of a 3D network's weights and activations under `options`."""
    return torch.contiguous_format if options.mode == "contiguous" else torch.channels_last_3d
