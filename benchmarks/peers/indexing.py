"""The default `tcgl index` with PyAV, and PyTorch or OpenVINO.

    python -m benchmarks.peers.indexing DIRECTORY RUNTIME OUTPUT.npy

Two worker processes decode 8 frames of every 10-second segment, and SigLIP 2 and X-CLIP embed them. RUNTIME is
`PyTorch` or `OpenVINO`. The output has one row per video: the mean of its segments' embeddings.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from torch import Tensor
from torch.nn import functional

from benchmarks.peers.transforms import IMAGENET_MEAN, IMAGENET_STD

_SEGMENT_SECONDS = 10
_FRAMES_PER_SEGMENT = 8
_IMAGE_SIZE = 224
_INPUT_SHAPES = {
    "siglip2": (_FRAMES_PER_SEGMENT // 2, 3, _IMAGE_SIZE, _IMAGE_SIZE),
    "xclip": (1, _FRAMES_PER_SEGMENT, 3, _IMAGE_SIZE, _IMAGE_SIZE),
}


def _decode_sampled_frames(path: Path, reformatter: VideoReformatter) -> Iterator[np.ndarray]:
    """Yields `_FRAMES_PER_SEGMENT` evenly spaced RGB frames per segment, each `_IMAGE_SIZE` pixels high."""
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1
        width = round(stream.codec_context.width * _IMAGE_SIZE / stream.codec_context.height)
        packets = container.demux(stream)
        keyframe_pts = np.array([packet.pts for packet in packets if packet.is_keyframe and packet.pts is not None])

        duration_seconds = container.duration / av.time_base
        frame_count = _FRAMES_PER_SEGMENT * max(1, round(duration_seconds / _SEGMENT_SECONDS))
        frame = None
        for target_pts in (np.arange(frame_count) + 0.5) * duration_seconds / frame_count / float(stream.time_base):
            # Seeking is faster than decoding onward only if a keyframe lies before the target.
            if frame is None or ((keyframe_pts > frame.pts) & (keyframe_pts <= target_pts)).any():
                container.seek(int(target_pts), stream=stream)
                decoder = container.decode(stream)
            frame = next((candidate for candidate in decoder if candidate.pts >= target_pts), frame)
            yield reformatter.reformat(frame, width, _IMAGE_SIZE, "rgb24", threads=1).to_ndarray()


class _SegmentDataset(torch.utils.data.IterableDataset):
    """Yields each segment's video index and uint8 frames [T, H, W, 3]. The workers take alternate videos."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        worker = torch.utils.data.get_worker_info()
        reformatter = VideoReformatter()
        for video_index in range(worker.id, len(self.paths), worker.num_workers):
            frames = _decode_sampled_frames(self.paths[video_index], reformatter)
            while segment_frames := list(itertools.islice(frames, _FRAMES_PER_SEGMENT)):
                yield video_index, np.stack(segment_frames)


def _load_torch_model(name: str, dtype: torch.dtype) -> torch.nn.Module:
    from transformers import SiglipVisionModel, XCLIPModel

    from benchmarks.peers.encoders import EmbeddingModule

    if name == "siglip2":
        siglip = SiglipVisionModel.from_pretrained("google/siglip2-base-patch16-224", dtype=dtype)
        return EmbeddingModule(siglip, lambda model, x: model(x.to(dtype)).pooler_output).eval()
    xclip = XCLIPModel.from_pretrained("microsoft/xclip-base-patch32", dtype=dtype)
    return EmbeddingModule(xclip, lambda model, x: model.get_video_features(x.to(dtype)).pooler_output).eval()


def _call_openvino_model(model: Any, inputs: Tensor) -> Tensor:
    return torch.from_numpy(model(inputs.contiguous().numpy())[0])


def _load_model(name: str, runtime: str, cache_directory: Path) -> Callable[[Tensor], Tensor]:
    """Loads "siglip2" or "xclip". The first call for OpenVINO stores the converted model in `cache_directory`."""
    if runtime == "PyTorch":
        return _load_torch_model(name, torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32)

    from benchmarks.peers import openvino_runtime

    path = cache_directory / f"{name}.xml"
    if not path.exists():
        example_input = torch.zeros(_INPUT_SHAPES[name])
        converted_model = openvino_runtime.convert_model(_load_torch_model(name, torch.float32), example_input)
        openvino_runtime.save_model(converted_model, path)
    compiled_model = openvino_runtime.compile_model(path, "CPU", {"CACHE_DIR": f"{path}.compiled"})
    return functools.partial(_call_openvino_model, compiled_model)


def _resize_images(images: Tensor) -> Tensor:
    return functional.interpolate(images, (_IMAGE_SIZE, _IMAGE_SIZE), mode="bilinear", antialias=True)


def _preprocess_for_siglip(images: Tensor) -> Tensor:
    """Resizes every second image of `images` [T, 3, H, W] to a square, and scales it to [-1, 1]."""
    return 2 * _resize_images(images[1::2]) - 1


def _preprocess_for_xclip(images: Tensor) -> Tensor:
    """Crops landscape `images` [T, 3, H, W] to the central 3/4 of their width, and pads them to squares."""
    height, width = images.shape[-2:]
    side = max(height, 3 * width // 4)
    crops = images.narrow(-1, (width - side) // 2, side)
    squares = functional.pad(crops, (0, 0, (side - height) // 2, (side - height + 1) // 2))
    return (_resize_images(squares)[None] - IMAGENET_MEAN[:, None, None]) / IMAGENET_STD[:, None, None]


@torch.no_grad()
def main(directory: Path, runtime: str, output_path: Path) -> None:
    """Embeds the videos in `directory` with `runtime`, and saves an array [videos, D] to `output_path`."""
    paths = sorted(directory.iterdir())
    loader = torch.utils.data.DataLoader(
        _SegmentDataset(paths), batch_size=None, num_workers=2, prefetch_factor=8, multiprocessing_context="fork"
    )
    segments = iter(loader)  # Decoding starts while the models load.
    siglip = _load_model("siglip2", runtime, directory.parent)
    xclip = _load_model("xclip", runtime, directory.parent)

    embeddings_by_video: list[list[Tensor]] = [[] for _ in paths]
    for video_index, frames in segments:
        images = frames.movedim(-1, 1) / 255
        outputs = siglip(_preprocess_for_siglip(images)), xclip(_preprocess_for_xclip(images))
        unit_vectors = [functional.normalize(output.float().mean(0), dim=0) for output in outputs]
        embeddings_by_video[video_index].append(torch.cat(unit_vectors) / 2**0.5)
    np.save(output_path, np.stack([torch.stack(embeddings).mean(0).numpy() for embeddings in embeddings_by_video]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
