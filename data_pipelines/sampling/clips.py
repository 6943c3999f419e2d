"""Samples frame indices and crops. All functions are deterministic given their arguments, and none reads pixels."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tcgl_jax.data_pipelines.datasets.dataset import Video
from tcgl_jax.data_pipelines.video.formats import ClipFormat

# A random crop's width divided by its height.
_MIN_ASPECT_RATIO = 0.8
_MAX_ASPECT_RATIO = 1.3
# These separate the random streams that share one seed.
_SHUFFLE_STREAM = 0
_EXAMPLE_STREAM = 1


class Crop(NamedTuple):
    """A rectangle in a frame, in pixels.

    Attributes:
        top: The first row.
        left: The first column.
        height: The number of rows.
        width: The number of columns.
        flip: Whether the crop is flipped horizontally.
    """

    top: int
    left: int
    height: int
    width: int
    flip: bool = False

    def compute_grid(self, size: int) -> np.ndarray:
        """Returns float32 `[2, size]`: the row and column coordinates that resize the crop to `size` and flip it."""
        lengths = np.array([[self.height], [self.width]])
        rows, columns = ((np.arange(size) + 0.5) * lengths / size - 0.5).clip(0, lengths - 1)
        return np.array([rows, columns[::-1] if self.flip else columns], np.float32)


class Clip(NamedTuple):
    """The pixels to load from a `Video`.

    Attributes:
        frame_indices: `[T]`, relative to the video's `first_frame`.
        crop: The region of every frame.
    """

    frame_indices: np.ndarray
    crop: Crop


@dataclasses.dataclass(frozen=True)
class CropSampler:
    """Samples random crops and flips for training.

    The host only crops. The device resizes and flips, by sampling the crop at a grid of coordinates. If
    `clip_format.crops_to_motion`, the host loads the center square, and the grid is relative to its moving region.

    Attributes:
        clip_format: The network's input.
        mode: "resized" for one crop of random size per tuple, or "fixed" for an unscaled crop per snippet.
        min_scale: The minimum height of a "resized" crop, as a fraction of the frame's short side.
        random_flip: Whether to flip horizontally with probability 0.5.
        input_size: The side of the network's input, or 0 for `clip_format.size`.
        needs_color: Whether to load RGB even for an optical flow input.
    """

    clip_format: ClipFormat
    mode: str
    min_scale: float
    random_flip: bool
    input_size: int = 0
    needs_color: bool = False

    @classmethod
    def from_config(cls, config: Any, needs_color: bool = False) -> "CropSampler":
        """Returns the sampler for a run's config, with the attribute `needs_color`."""
        clip_format = ClipFormat(**config.clip)
        return cls(
            clip_format,
            mode=config.augment.crop,
            min_scale=config.augment.smallest_crop,
            random_flip=config.augment.flip,
            input_size=config.model.region_size if clip_format.crops_to_motion else 0,
            needs_color=needs_color,
        )

    @property
    def needs_grid(self) -> bool:
        """Whether the device must resize or flip the crops."""
        return self.mode != "fixed" or self.random_flip or self.clip_format.crops_to_motion

    @property
    def fills_canvas(self) -> bool:
        """Whether every crop has exactly `canvas_shape`, and so needs no padding."""
        return self.mode == "fixed" or self.clip_format.crops_to_motion

    @property
    def grid_size(self) -> int:
        """The number of grid coordinates per axis."""
        return self.input_size or self.clip_format.size

    @property
    def canvas_shape(self) -> tuple[int, int, int]:
        """The `[H, W, C]` to which every crop is padded."""
        # Optical flow uses only luminance, which decodes in half the time.
        is_grayscale = self.clip_format.input in ("flow", "region_flow") and not self.needs_color
        channel_count = 1 if is_grayscale else 3
        if self.fills_canvas:
            return self.clip_format.size, self.clip_format.size, channel_count
        short_side = self.clip_format.short_side
        return short_side, math.ceil(short_side * _MAX_ASPECT_RATIO), channel_count

    def sample_flip(self, rng: np.random.Generator) -> bool:
        """Returns whether to flip an example. It draws from `rng` only if `random_flip` is set."""
        return self.random_flip and rng.random() < 0.5

    def sample_crops(
        self, rng: np.random.Generator, video: Video, snippet_count: int, flip: bool
    ) -> tuple[list[Crop], np.ndarray]:
        """Samples the crops of one tuple of snippets.

        Args:
            rng: The example's random generator.
            video: Provides the frame size.
            snippet_count: The number of crops.
            flip: Whether to flip them horizontally.

        Returns:
            One crop per snippet, and the grid `[2, grid_size]` at which the device samples all of them.
        """
        size = self.clip_format.size
        if self.clip_format.crops_to_motion:
            center_crop = get_center_crop(video.height, video.width, size)
            return [center_crop] * snippet_count, self._sample_region_grid(rng, flip)

        def sample_position(height: int, width: int) -> Crop:
            top, left = rng.integers((video.height - height + 1, video.width - width + 1))
            return Crop(top, left, height, width, flip)

        if self.mode == "fixed":
            crops = [sample_position(size, size) for _ in range(snippet_count)]
        else:
            height = math.ceil(rng.uniform(self.min_scale, 1) * min(video.height, video.width))
            width = min(video.width, math.ceil(height * rng.uniform(_MIN_ASPECT_RATIO, _MAX_ASPECT_RATIO)))
            crops = [sample_position(height, width)] * snippet_count
        return crops, crops[0].compute_grid(size)

    def _sample_region_grid(self, rng: np.random.Generator, flip: bool) -> np.ndarray:
        """Returns row and column coordinates in [0, 1], relative to the moving region."""
        height = rng.uniform(self.min_scale, 1) if self.mode == "resized" else 1.0
        width = min(1.0, height * rng.uniform(_MIN_ASPECT_RATIO, _MAX_ASPECT_RATIO))
        centers = (np.arange(self.grid_size, dtype=np.float32) + 0.5) / self.grid_size
        rows = rng.random() * (1 - height) + height * centers
        columns = rng.random() * (1 - width) + width * centers
        return np.array([rows, columns[::-1] if flip else columns], np.float32)


def get_center_crop(height: int, width: int, size: int) -> Crop:
    """Returns the centered `size` x `size` square of a `height` x `width` frame."""
    return Crop((height - size) // 2, (width - size) // 2, size, size)


def crop_center(frames: np.ndarray, size: int) -> np.ndarray:
    """Returns the center `[T, size, size, C]` of `frames [T, H, W, C]`."""
    top, left, height, width, _ = get_center_crop(frames.shape[1], frames.shape[2], size)
    return frames[:, top : top + height, left : left + width]


def split_into_segments(videos: Iterable[Video], segment_frames: int) -> list[Video]:
    """Splits each video into equal segments of about `segment_frames`, so that sampling is proportional to length."""
    segments = []
    for video in videos:
        segment_count = max(1, round(video.frame_count / segment_frames))
        boundaries = np.linspace(0, video.frame_count, segment_count + 1).astype(int).tolist()
        segments += [
            dataclasses.replace(video, first_frame=video.first_frame + start, frame_count=end - start)
            for start, end in itertools.pairwise(boundaries)
        ]
    return segments


def get_clip_indices(start: int, clip_length: int, total_frames: int, keep_speed: bool = False) -> np.ndarray:
    """Computes the frame indices of one clip.

    Args:
        start: The first index.
        clip_length: The number of indices.
        total_frames: The video's length.
        keep_speed: How to fill the clip from a shorter video: True repeats the last frame, and False slows it down.

    Returns:
        Indices `[clip_length]`, which are consecutive if the video is long enough.
    """
    if keep_speed:
        return np.minimum(start + np.arange(clip_length), total_frames - 1)
    return start + np.arange(clip_length) * min(total_frames, clip_length) // clip_length


def get_evenly_spaced_clips(
    total_frames: int, clip_length: int, clip_count: int, keep_speed: bool = False
) -> list[np.ndarray]:
    """Computes the clips of the multi-clip evaluation protocol.

    Args:
        total_frames: The video's length.
        clip_length: The number of frames per clip.
        clip_count: The number of clips. They start at `floor(linspace(0, total_frames - clip_length, clip_count))`,
            except that a single clip is centered.
        keep_speed: See `get_clip_indices`.

    Returns:
        The indices `[clip_length]` of each clip.
    """
    max_start = max(0, total_frames - clip_length)
    starts = np.linspace(0, max_start, clip_count).astype(int) if clip_count > 1 else [max_start // 2]
    return [get_clip_indices(start, clip_length, total_frames, keep_speed) for start in starts]


def sample_snippets(
    rng: np.random.Generator,
    total_frames: int,
    snippet_length: int,
    snippet_count: int,
    interval: int,
    keep_speed: bool = False,
) -> list[np.ndarray]:
    """Samples equally spaced snippets from a random position in a video.

    Args:
        rng: The example's random generator.
        total_frames: The video's length.
        snippet_length: The number of frames per snippet.
        snippet_count: The number of snippets.
        interval: The number of frames between snippets. In a short video it shrinks, until the snippets overlap.
        keep_speed: See `get_clip_indices`.

    Returns:
        The indices `[snippet_length]` of each snippet, in temporal order.
    """
    max_start = max(0, total_frames - snippet_length)
    stride = min(snippet_length + interval, max_start // max(1, snippet_count - 1))
    first_start = int(rng.integers(max_start - stride * (snippet_count - 1) + 1))
    starts = [first_start + index * stride for index in range(snippet_count)]
    return [get_clip_indices(start, snippet_length, total_frames, keep_speed) for start in starts]


@functools.lru_cache(maxsize=4)
def _get_epoch_permutation(seed: int, epoch: int, item_count: int) -> np.ndarray:
    return np.random.default_rng([seed, _SHUFFLE_STREAM, epoch]).permutation(item_count)


def get_shuffled_index(seed: int, position: int, item_count: int) -> int:
    """Returns the item at `position` in an infinite sequence of epochs, each a permutation of `item_count` items."""
    epoch, index_in_epoch = divmod(position, item_count)
    return int(_get_epoch_permutation(seed, epoch, item_count)[index_in_epoch])


def create_example_rng(seed: int, position: int) -> np.random.Generator:
    """Returns the random generator of the example at `position`, which is independent of all other examples."""
    return np.random.default_rng([seed, _EXAMPLE_STREAM, position])
