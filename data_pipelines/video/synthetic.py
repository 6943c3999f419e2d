"""Generates a small synthetic dataset, for trying the library without any data.

Each video shows a blob that moves over a static background. Color, shape, position and background are random, so only
the motion determines the class, and horizontal mirroring preserves the class. The blob grows, which makes temporal
order learnable.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from tcgl_jax.data_pipelines.video.writing import write_video
from tcgl_jax.utils.files import get_or_create_directory
from tcgl_jax.utils.paths import parse_local_path
from tcgl_jax.utils.progress import create_progress_bar

_DATASET_VERSION = 1
_HEIGHT, _WIDTH = 48, 64
_FRAME_COUNT = 72
_FRAME_RATE = 25

# Maps a phase in radians to the blob's (y, x) offset, in units of the amplitude.
MOTIONS: dict[str, Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]] = {
    "bob": lambda phase: (np.sin(phase), 0 * phase),
    "sway": lambda phase: (0 * phase, np.sin(phase)),
    "circle": lambda phase: (np.sin(phase), np.cos(phase)),
    "slant": lambda phase: (np.sin(phase), np.sin(phase)),
    "hop": lambda phase: (np.sin(3 * phase), 0 * phase),
    "shake": lambda phase: (0 * phase, np.sin(3 * phase)),
}


def render_motion(
    motion: str, rng: np.random.Generator, frame_rate: float = _FRAME_RATE
) -> tuple[np.ndarray, np.ndarray]:
    """Renders one synthetic video of about 3 seconds.

    Args:
        motion: A key of `MOTIONS`.
        rng: The source of the appearance, position, speed and phase.
        frame_rate: Frames per second.

    Returns:
        uint8 frames `[T, H, W, 3]`, and the blob's opacity `[T, H, W]` in [0, 1].
    """
    frame_count = round((_FRAME_COUNT - 1) * frame_rate / _FRAME_RATE) + 1
    time = np.linspace(0, 1, frame_count)[:, None, None]
    cycle_count = rng.uniform(4, 5)
    offset_y, offset_x = MOTIONS[motion](2 * np.pi * (cycle_count * time + rng.random()))
    amplitude = rng.uniform(6, 8)
    y = np.arange(_HEIGHT)[:, None] - _HEIGHT * rng.uniform(0.4, 0.6) - amplitude * offset_y
    x = np.arange(_WIDTH) - _WIDTH * rng.uniform(0.4, 0.6) - amplitude * offset_x * rng.choice((-1, 1))
    norm_order = rng.uniform(1.5, 4)
    distance = (np.abs(y) ** norm_order + np.abs(x) ** norm_order) ** (1 / norm_order)
    radius = rng.uniform(3, 4) + 6 * time
    opacity = np.clip(radius - distance, 0, 1)

    coarse_background = Image.fromarray(rng.integers(40, 140, (4, 5, 3), np.uint8))
    background = np.asarray(coarse_background.resize((_WIDTH, _HEIGHT), Image.Resampling.BICUBIC))
    blob_color = rng.uniform(170, 255, 3)
    frames = background + opacity[..., None] * (blob_color - background)
    return frames.round().astype(np.uint8), opacity


def generate_videos(folder: str | Path, count: int = 360) -> None:
    """Writes a deterministic dataset of small videos in six motion classes.

    Args:
        folder: The output directory. It gets one subdirectory per class.
        count: The total number of videos.

    Raises:
        UserError: If `folder` is not a local path, or if an unrelated file would be overwritten.
    """
    output_directory = parse_local_path(folder)
    motions = list(MOTIONS)
    for index in create_progress_bar("Generating", "video", range(count)):
        motion = motions[index % len(motions)]
        frames, _ = render_motion(motion, np.random.default_rng(index))
        # No comment in the metadata: stored runs identify these videos by their bytes.
        write_video(output_directory / motion / f"{index:04d}.mp4", frames, _FRAME_RATE, comment="")


def get_generated_directory(cache_directory: Path, count: int) -> Path:
    """Returns a directory of `count` synthetic videos under `cache_directory`, and generates it on first use."""
    directory = cache_directory / "generated" / f"v{_DATASET_VERSION}-{count}"
    return get_or_create_directory(directory, lambda output_directory: generate_videos(output_directory, count))
