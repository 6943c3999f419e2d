"""Reads, resizes, links and indexes the videos from which the accuracy benchmarks build their inputs."""

from collections.abc import Iterable
from pathlib import Path

import av
import numpy as np
from PIL import Image

import tcgl_jax

FRAME_RATE = 25


def decode_frames(path: Path) -> np.ndarray:
    """Returns the video's uint8 RGB frames [T, H, W, 3], resampled to `FRAME_RATE`."""
    with av.open(path) as container:
        source_frame_rate = float(container.streams.video[0].average_rate)
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    frame_count = int(len(frames) * FRAME_RATE / source_frame_rate)
    return frames[(np.arange(frame_count) * source_frame_rate / FRAME_RATE).astype(int)]


def resize_frames(frames: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resizes uint8 `frames` [T, H, W, 3] to [T, height, width, 3] with bicubic interpolation."""
    return np.array([Image.fromarray(frame).resize((width, height), Image.Resampling.BICUBIC) for frame in frames])


def link_videos(paths: Iterable[Path], directory: Path) -> None:
    """Creates `directory` if necessary, and a symbolic link in it to each of `paths` that has none."""
    directory.mkdir(parents=True, exist_ok=True)
    for path in paths:
        link_path = directory / path.name
        if not link_path.exists():
            link_path.symlink_to(path.resolve())


def index_videos(paths: Iterable[Path], directory: Path, encoder_name: str | None) -> tcgl_jax.Index:
    """Links `paths` into `directory`, and builds or updates an index of that directory in `DIRECTORY.index`."""
    link_videos(paths, directory)
    index_directory = directory.with_suffix(".index")
    tcgl_jax.build_index(directory, index_directory, encoder_name)
    return tcgl_jax.open_index(index_directory)
