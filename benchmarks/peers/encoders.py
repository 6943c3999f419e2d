"""`Encoder.embed_clips` in PyTorch and OpenVINO. Each workload maps uint8 clips [B, T, H, W, 3] to embeddings [B, D].

Batch norm is folded into the backbones' convolutions, and `torch.compile` treats the weights as constants.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import Workload
from benchmarks.peer_options import PeerOptions
from benchmarks.peers import backbones
from benchmarks.peers.region_flow import crop_to_motion, make_evaluation_grid
from benchmarks.peers.transforms import IMAGENET_MEAN, IMAGENET_STD, INPUT_TRANSFORMS, to_grayscale

_MAX_PIXELS_PER_BATCH = {"cpu": 5 * 16 * 112 * 112, "cuda": 1 << 23}


class EmbeddingModule(torch.nn.Module):
    """Wraps a model and a function `embed(model, inputs)` in one module, as conversion to OpenVINO requires."""

    def __init__(self, model: torch.nn.Module, embed: Callable[[Any, Tensor], Tensor]) -> None:
        super().__init__()
        self.model = model
        self._embed = embed

    def forward(self, inputs: Tensor) -> Tensor:
        """Returns `embed(model, inputs)`."""
        return self._embed(self.model, inputs)


def _make_batched_workload(embed: Callable[[Tensor], Tensor], clips: np.ndarray, options: PeerOptions) -> Workload:
    torch.backends.cudnn.benchmark = True
    if options.mode == "compiled":
        embed = torch.compile(embed, dynamic=False, options={"freezing": True})
    pixels_per_clip = clips[0, ..., 0].size
    batches = torch.from_numpy(clips).split(max(1, _MAX_PIXELS_PER_BATCH[options.device] // pixels_per_clip))

    @torch.no_grad()
    def embed_batches() -> np.ndarray:
        with torch.autocast(options.device, torch.bfloat16, enabled=options.use_bfloat16):
            embeddings = [embed(batch.to(options.device, non_blocking=True)) for batch in batches]
            return torch.cat(embeddings).float().cpu().numpy()

    return embed_batches


def make_backbone_workload(
    clips: np.ndarray,
    options: PeerOptions,
    architecture: tuple[str, int, tuple[int, ...]],
    weights: dict[str, np.ndarray],
    input_name: str,
    region_size: int,
) -> Workload:
    """Creates a workload that embeds `clips` with a TCGL backbone.

    Args:
        clips: uint8 clips [B, T, H, W, 3].
        options: How to run the network.
        architecture: The fields of a `BackboneConfig`.
        weights: The backbone's weights, from `seeded_inputs.to_torch_weights`.
        input_name: A key of `INPUT_TRANSFORMS`.
        region_size: The side of the crop to the moving region, in pixels, for the `region_flow` input.

    Returns:
        The workload.
    """
    memory_format = backbones.get_memory_format(options)
    model = backbones.build_backbone(backbones.BackboneConfig(*architecture))
    backbones.load_weights(model, weights)
    backbones.fold_batch_norm(model)
    model.to(options.device, memory_format=memory_format)

    def embed_batch(batch: Tensor) -> Tensor:
        x = batch.float() / 255
        if input_name == "region_flow":
            x = crop_to_motion(to_grayscale(x)[..., None], make_evaluation_grid(region_size).to(x.device))
        x = INPUT_TRANSFORMS[input_name](x)
        return model(x.movedim(-1, 1).contiguous(memory_format=memory_format)).mean((2, 3, 4))

    return _make_batched_workload(embed_batch, clips, options)


def _make_pretrained_workload(model: EmbeddingModule, clips: np.ndarray, options: PeerOptions) -> Workload:
    if options.mode == "OpenVINO":
        from benchmarks.peers import openvino_runtime

        converted_model = openvino_runtime.convert_model(model, torch.from_numpy(clips))
        compiled_model = openvino_runtime.compile_model(converted_model, "CPU")
        return lambda: compiled_model(clips)[0]
    # Casting the weights here spares autocast from casting them in every call.
    model.to(options.device, torch.bfloat16 if options.use_bfloat16 else torch.float32)
    return _make_batched_workload(model, clips, options)


def _normalize_frames(clips: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Maps uint8 `clips` [B, T, H, W, 3] to standardized frames [B * T, 3, H, W]."""
    return ((clips.flatten(0, 1) / 255 - mean) / std).movedim(-1, 1)


def make_xclip_workload(clips: np.ndarray, options: PeerOptions, repository: str) -> Workload:
    """Returns a workload that embeds `clips` with the X-CLIP model in the Hugging Face `repository`."""
    from transformers import XCLIPModel

    mean, std = IMAGENET_MEAN.to(options.device), IMAGENET_STD.to(options.device)

    def embed_batch(model: Any, batch: Tensor) -> Tensor:
        frames = _normalize_frames(batch, mean, std).contiguous()
        return model.get_video_features(frames.unflatten(0, batch.shape[:2])).pooler_output

    model = XCLIPModel.from_pretrained(repository)
    return _make_pretrained_workload(EmbeddingModule(model, embed_batch), clips, options)


def make_siglip2_workload(clips: np.ndarray, options: PeerOptions, repository: str) -> Workload:
    """Returns a workload that averages frame embeddings from the SigLIP 2 model in the Hugging Face `repository`."""
    from transformers import SiglipVisionModel

    def embed_batch(model: Any, batch: Tensor) -> Tensor:
        frames = (batch.flatten(0, 1) / 127.5 - 1).movedim(-1, 1)
        return model(frames).pooler_output.unflatten(0, batch.shape[:2]).mean(1)

    model = SiglipVisionModel.from_pretrained(repository)
    return _make_pretrained_workload(EmbeddingModule(model, embed_batch), clips, options)


def make_resnet50_workload(clips: np.ndarray, options: PeerOptions, repository: str) -> Workload:
    """Returns a workload that averages frame embeddings from the ResNet-50 in the Hugging Face `repository`."""
    from transformers import ResNetModel

    memory_format = torch.contiguous_format if options.mode == "contiguous" else torch.channels_last
    mean, std = IMAGENET_MEAN.to(options.device), IMAGENET_STD.to(options.device)

    def embed_batch(model: Any, batch: Tensor) -> Tensor:
        frames = _normalize_frames(batch, mean, std).contiguous(memory_format=memory_format)
        return model(frames).pooler_output.reshape(*batch.shape[:2], -1).mean(1)

    model = ResNetModel.from_pretrained(repository).to(memory_format=memory_format)
    return _make_pretrained_workload(EmbeddingModule(model, embed_batch), clips, options)
