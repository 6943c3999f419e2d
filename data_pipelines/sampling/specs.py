"""Specifications of the frames and crops that an encoder takes from a segment.

A sampler maps a segment's frame count and duration to frame indices `[clips, T]`. Specs are part of the feature cache's
keys, so a new field must also be added to `features/cache_keys.py`.
"""

import dataclasses
import math

import numpy as np

from tcgl_jax.data_pipelines.sampling.clips import get_clip_indices, get_evenly_spaced_clips
from tcgl_jax.data_pipelines.video.formats import FrameFormat


def _subsample_indices(count: int, max_count: int) -> np.ndarray:
    """Returns at most `max_count` indices from `range(count)`, at the centers of equal intervals."""
    sample_count = min(count, max_count)
    return (2 * np.arange(sample_count) + 1) * count // (2 * sample_count)


@dataclasses.dataclass(frozen=True)
class MultiClipSampler:
    """Samples evenly spaced clips of consecutive frames, as in the standard evaluation protocol.

    Attributes:
        frame_count: The number of frames per clip.
        clip_count: The number of clips.
        keep_speed: Whether a segment shorter than a clip repeats its last frame, instead of being slowed down.
    """

    frame_count: int
    clip_count: int
    keep_speed: bool = False

    def __call__(self, total_frames: int, duration_seconds: float) -> np.ndarray:
        """Returns frame indices `[clip_count, frame_count]`."""
        return np.array(get_evenly_spaced_clips(total_frames, self.frame_count, self.clip_count, self.keep_speed))


@dataclasses.dataclass(frozen=True)
class WindowSampler:
    """Samples consecutive windows, which are TARN's segments. The last is shifted back to end on the last frame.

    Attributes:
        frame_count: The length of a window, before `stride` is applied.
        max_clips: The maximum number of windows. If there are more, an evenly spaced subset is used.
        stride: The step between the frames that are taken from a window.
        keep_speed: Whether a segment shorter than a window repeats its last frame, instead of being slowed down.
    """

    frame_count: int
    max_clips: int
    stride: int = 1
    keep_speed: bool = False

    def __call__(self, total_frames: int, duration_seconds: float) -> np.ndarray:
        """Returns frame indices `[windows, T]`, where T is about `frame_count / stride`."""
        window_count = math.ceil(total_frames / self.frame_count)
        starts = _subsample_indices(window_count, self.max_clips) * self.frame_count
        starts = np.minimum(starts, max(0, total_frames - self.frame_count))
        windows = [get_clip_indices(start, self.frame_count, total_frames, self.keep_speed) for start in starts]
        return np.array(windows)[:, self.stride // 2 :: self.stride]


@dataclasses.dataclass(frozen=True)
class UniformSampler:
    """Splits a segment into equal windows, and samples uniformly spaced frames across each.

    Attributes:
        frame_count: The number of frames per window.
        max_clips: The maximum number of windows. If there are more, an evenly spaced subset is used.
        window_seconds: The approximate length of a window.
    """

    frame_count: int
    max_clips: int
    window_seconds: float = 10.0

    def __call__(self, total_frames: int, duration_seconds: float) -> np.ndarray:
        """Returns frame indices `[windows, frame_count]`."""
        window_count = max(1, min(round(duration_seconds / self.window_seconds), total_frames // self.frame_count))
        window_indices = _subsample_indices(window_count, self.max_clips)
        offsets_in_window = (np.arange(self.frame_count) + 0.5) / self.frame_count
        return ((window_indices[:, None] + offsets_in_window) * total_frames / window_count).astype(int)


FrameSampler = MultiClipSampler | WindowSampler | UniformSampler


@dataclasses.dataclass(frozen=True)
class ClipSamplingSpec:
    """Everything that determines the pixels that an encoder receives.

    Attributes:
        frame_format: The frame rate and size at which the video is decoded.
        crop_size: The side of the square crop in pixels.
        sampler: Selects the frames of each clip.
        crop_offset: The crop's `(top, left)`, or None for a center crop.
    """

    frame_format: FrameFormat
    crop_size: int
    sampler: FrameSampler
    crop_offset: tuple[int, int] | None = None


@dataclasses.dataclass(frozen=True)
class TiledSamplingSpec(ClipSamplingSpec):
    """A spec that removes uniform borders and covers the rest of the frame with one or more tiles.

    Each clip contains two views of its tile, so that encoders that need either can share one decoding pass: a center
    crop of all T sampled frames, followed by the full tile, resized to a square, for every second frame.
    """

    @property
    def full_view_slice(self) -> slice:
        """The frames of a clip that show the full tile."""
        return slice(self.sampler.frame_count, 3 * self.sampler.frame_count // 2)


@dataclasses.dataclass(frozen=True)
class JpegSamplingSpec(ClipSamplingSpec):
    """A spec that applies JPEG compression, so that its frames equal those in the frame cache."""
