"""Renders video frames, activation maps and training curves as images."""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from tcgl_jax.data_pipelines.sampling.direct_loading import read_time_range
from tcgl_jax.data_pipelines.video.containers import MAX_DURATION_HOURS
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.data_pipelines.video.in_memory import VideoLike, to_video_source
from tcgl_jax.data_pipelines.video.writing import write_video
from tcgl_jax.errors import UserError
from tcgl_jax.reports.html import to_data_url
from tcgl_jax.utils.files import CREATOR_TAG, validate_output_path, write_atomically

if TYPE_CHECKING:
    from tcgl_jax.inference.explanation import Explanation

_STRIP_FRAME_COUNT = 8
_STRIP_SHORT_SIDE = 112
_GAP_PIXELS = 2
_CURVE_COLUMN_COUNT = 4


def overlay_heat_map(frames: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """Blends frames with a color-mapped heat map, which tints high values and dims the rest.

    Args:
        frames: uint8 [T, H, W, 3].
        heat: [T, H, W], in [0, 1].

    Returns:
        uint8 [T, H, W, 3].
    """
    palette = matplotlib.colormaps["inferno"](np.arange(256), bytes=True)[:, :3]
    return frames // 2 + palette[(heat * 255).astype(np.uint8)] // 2


def tile_frames(frames: np.ndarray, max_frames: int = _STRIP_FRAME_COUNT) -> np.ndarray:
    """Places evenly spaced frames side by side, separated by white gaps.

    Args:
        frames: uint8 [T, H, W, 3].
        max_frames: The maximum number of frames to include.

    Returns:
        uint8 [H, total width, 3].
    """
    frame_indices = np.linspace(0, len(frames) - 1, min(max_frames, len(frames))).astype(int)
    padded_frames = np.pad(frames[frame_indices], ((0, 0), (0, 0), (0, _GAP_PIXELS), (0, 0)), constant_values=255)
    return np.hstack(list(padded_frames))[:, :-_GAP_PIXELS]


def render_explanation_strip(explanation: "Explanation") -> np.ndarray:
    """Returns a uint8 [H, W, 3] image with a row of frames above a row of their activation maps."""
    overlays = overlay_heat_map(explanation.frames, explanation.heat)
    return np.vstack([tile_frames(explanation.frames), tile_frames(overlays)])


def frame_strip(video: VideoLike, start: float = 0, seconds: float = 3, count: int = 6) -> Image.Image:
    """Renders evenly spaced frames of a time range of a video side by side.

    Args:
        video: A path, or frames in memory.
        start: The start of the time range, in seconds.
        seconds: The duration of the time range.
        count: The number of frames to show.

    Returns:
        An RGB image. The shorter side of each frame is 112 pixels.

    Raises:
        UserError: If an argument is out of range, or the video cannot be read.
    """
    max_start_seconds = MAX_DURATION_HOURS * 3600
    if not (0 <= start <= max_start_seconds and seconds > 0 and count >= 1):
        raise UserError(
            f"start must be from 0 to {max_start_seconds}, and seconds and count must be positive, "
            f"got start={start}, seconds={seconds} and count={count}."
        )
    frames, _ = read_time_range(to_video_source(video), FrameFormat(short_side=_STRIP_SHORT_SIDE), start, seconds)
    return Image.fromarray(tile_frames(frames, count))


def save_image(image: Image.Image, path: Path) -> None:
    """Writes a PNG or JPEG file atomically, with the tag that lets later commands overwrite it."""
    png_metadata = PngInfo()
    png_metadata.add_text("Comment", CREATOR_TAG)
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, pnginfo=png_metadata, comment=CREATOR_TAG)


def save_explanation(explanation: "Explanation", out: str | Path) -> None:
    """Saves frames with their activation maps.

    Args:
        explanation: The result of `explain`.
        out: The output path. The suffix .mp4 gives a video, and .png or .jpg gives a strip of frames.

    Raises:
        UserError: If `out` has another suffix, or is an existing file that tcgl_jax did not create.
    """
    output_path = validate_output_path(out, ".mp4", ".png", ".jpg")
    if output_path.suffix.lower() == ".mp4":
        overlays = overlay_heat_map(explanation.frames, explanation.heat)
        with write_atomically(output_path) as temporary_path:
            write_video(temporary_path, overlays, explanation.frame_rate, comment=CREATOR_TAG)
    else:
        save_image(Image.fromarray(render_explanation_strip(explanation)), output_path)


def to_image_url(pixels: np.ndarray) -> str:
    """Returns a JPEG `data:` URL for the uint8 [H, W, 3] image `pixels`."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=85)
    return to_data_url("image/jpeg", buffer.getvalue())


def plot_training_curves(metric_rows: Sequence[Mapping[str, float]], results: Mapping[str, Any]) -> str:
    """Plots the training and validation values of each metric in its own panel, with the losses first.

    Args:
        metric_rows: The rows of `metrics.jsonl`.
        results: The run's results. They supply the chance level that is drawn for the order accuracy.

    Returns:
        A PNG `data:` URL.
    """
    metric_names = {name.removeprefix("validation_") for row in metric_rows for name in row} - {"step"}
    sorted_names = sorted(metric_names, key=lambda name: (name != "loss", not name.endswith("loss"), name))
    row_count = math.ceil(len(metric_names) / _CURVE_COLUMN_COUNT)
    figure = Figure((3 * _CURVE_COLUMN_COUNT, 2.2 * row_count), layout="constrained")
    for panel_number, name in enumerate(sorted_names, start=1):
        axes = figure.add_subplot(row_count, _CURVE_COLUMN_COUNT, panel_number, xlabel="step")
        axes.set_title(name.replace("_", " "), fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        for key, label, style in ((name, "training", "C0-"), (f"validation_{name}", "validation", "C1.-")):
            rows = [row for row in metric_rows if key in row]
            if rows:
                axes.plot([row["step"] for row in rows], [row[key] for row in rows], style, label=label, linewidth=1)
        has_chance_level = name.startswith("order") and f"baseline_{name}" in results
        if has_chance_level:
            axes.axhline(results[f"baseline_{name}"], color="gray", linestyle=":", label="on noise")
        if panel_number == 1 or has_chance_level:
            axes.legend(frameon=False, fontsize=9)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return to_data_url("image/png", buffer.getvalue())
