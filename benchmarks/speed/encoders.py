"""Benchmarks `Encoder.embed_clips`, from uint8 clips in host memory to embeddings."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import OURS, Benchmark, Implementation, Workload
from benchmarks.peer_options import BFLOAT16_TOLERANCE, PeerOptions, list_peer_options
from benchmarks.seeded_inputs import make_seeded_variables, to_torch_weights
from benchmarks.speed.workspace import Workspace
from tcgl_jax.config.loading import load_config
from tcgl_jax.encoders.backbone import BackboneEncoder
from tcgl_jax.encoders.base import Encoder
from tcgl_jax.encoders.loading import load_encoder
from tcgl_jax.encoders.pretrained.hub import HubEncoder
from tcgl_jax.encoders.registry import get_registered_encoder_names
from tcgl_jax.encoders.spec import EncoderSpec
from tcgl_jax.runtime import devices


class _InputShape(NamedTuple):
    clip_count: int  # on a CPU
    frame_count: int
    frame_size: int


_INPUT_SHAPES = {
    "r3d": _InputShape(10, 16, 112),
    "c3d": _InputShape(10, 16, 112),
    "r2plus1d": _InputShape(10, 16, 112),
    "pretrain_cpu": _InputShape(100, 16, 64),
    "xclip": _InputShape(4, 8, 224),
    "siglip2": _InputShape(4, 4, 224),
    "resnet50": _InputShape(4, 8, 224),
}
_TRANSFORMER_NAMES = ("xclip", "siglip2")
_ACCELERATOR_CLIP_COUNT_FACTOR = 40
_FLOAT32_TOLERANCE = 1e-4


def _create_encoder(name: str) -> Encoder:
    """Returns a pretrained encoder or, with seeded weights, a backbone at the paper's size or `pretrain_cpu`'s."""
    if name in get_registered_encoder_names():
        return load_encoder(name)
    config = load_config(name) if name == "pretrain_cpu" else load_config("pretrain_paper", {"model.backbone": name})
    config.model.histogram_features = 0  # The histogram view has no peer.
    spec = EncoderSpec.from_config(config.to_dict())
    return BackboneEncoder(spec, make_seeded_variables(spec.get_variable_shapes()))


def make_workload(name: str, clips: np.ndarray) -> Workload:
    """Returns a workload that embeds uint8 `clips` [B, T, H, W, 3] with the encoder `name`."""
    return functools.partial(_create_encoder(name).embed_clips, clips)


def _list_options(name: str, is_pretrained: bool) -> list[PeerOptions]:
    # The channels-last layout applies only to convolutional networks.
    eager_modes = ("contiguous",) if name in _TRANSFORMER_NAMES else ("channels-last", "contiguous")
    if devices.get_platform() == "gpu":
        return [PeerOptions(mode, use_bfloat16=True, device="cuda") for mode in (eager_modes[0], "compiled")]
    options = list_peer_options(*eager_modes, "compiled")
    return [*options, PeerOptions("OpenVINO")] if is_pretrained else options


def _create_benchmark(name: str, shape: _InputShape) -> Benchmark:
    clips_shape = (shape.clip_count, shape.frame_count, shape.frame_size, shape.frame_size, 3)
    clips = np.random.default_rng(0).integers(0, 256, clips_shape, np.uint8)
    encoder = _create_encoder(name)
    if isinstance(encoder, HubEncoder):
        peer_factory = f"benchmarks.peers.encoders:make_{name}_workload"
        model_arguments: tuple[Any, ...] = (encoder.REPOSITORY,)
    else:
        assert isinstance(encoder, BackboneEncoder)
        spec = encoder.spec
        peer_factory = "benchmarks.peers.encoders:make_backbone_workload"
        architecture = (spec.backbone, spec.width, spec.depth)
        model_arguments = (architecture, to_torch_weights(encoder.variables), spec.clip.input, spec.input_size)

    implementations = {OURS: Implementation(f"{__name__}:make_workload", (name, clips))}
    for options in _list_options(name, is_pretrained=isinstance(encoder, HubEncoder)):
        arguments = (clips, options, *model_arguments)
        implementations[options.name] = Implementation(peer_factory, arguments, options.tolerance)
    tolerance = _FLOAT32_TOLERANCE if encoder.compute_dtype == np.float32 else BFLOAT16_TOLERANCE
    return Benchmark(shape.clip_count, "clips", implementations, tolerance)


def get_benchmarks(workspace: Workspace) -> dict[str, Callable[[], Benchmark]]:
    """Returns a benchmark factory for each encoder, keyed by the encoder's name and the number of clips."""
    factories: dict[str, Callable[[], Benchmark]] = {}
    for name, shape in _INPUT_SHAPES.items():
        if devices.get_platform() != "cpu":
            shape = shape._replace(clip_count=shape.clip_count * _ACCELERATOR_CLIP_COUNT_FACTOR)
        factories[f"{name}, {shape.clip_count}"] = functools.partial(_create_benchmark, name, shape)
    return factories
