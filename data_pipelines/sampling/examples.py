"""Defines the examples for pretraining, fine-tuning and evaluation.

An example specifies frame indices and crops. `input_pipeline.py` loads its pixels.
"""

import dataclasses
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from tcgl_jax.config.validation import get_snippet_frames
from tcgl_jax.data_pipelines.datasets.dataset import Video
from tcgl_jax.data_pipelines.sampling.clips import (
    Clip,
    CropSampler,
    create_example_rng,
    get_center_crop,
    get_evenly_spaced_clips,
    get_shuffled_index,
    sample_snippets,
)
from tcgl_jax.data_pipelines.video.formats import ClipFormat

BatchIterator = Generator[dict[str, np.ndarray]]


class Example(NamedTuple):
    """One example, before its pixels are loaded.

    Attributes:
        videos: The video of each clip.
        clips: The frames and crops to load.
        extras: int32 or float32 arrays that are added to the batch, such as labels.
    """

    videos: list[Video]
    clips: list[Clip]
    extras: dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class ExampleSource:
    """A random-access sequence of examples. Each loads as uint8 "clips" `[*leading_shape, *canvas_shape]` and extras.

    Attributes:
        get_example: A pure function from a position to its example.
        leading_shape: The shape in which all frames of an example's clips are arranged.
        canvas_shape: The `[H, W, C]` of a frame. A crop is placed unscaled at its top left, and the device resizes and
            flips it with the extra "grid".
        crops_fill_canvas: Whether every crop has exactly the canvas's size.
        exact_decoding: Whether to decode JPEGs exactly as Pillow does, for evaluation, instead of with a faster DCT.
    """

    get_example: Callable[[int], Example]
    leading_shape: tuple[int, ...]
    canvas_shape: tuple[int, int, int]
    crops_fill_canvas: bool = True
    exact_decoding: bool = False


class NeighborPositives(NamedTuple):
    """Nearest neighbors that serve as additional positives in pretraining.

    Attributes:
        neighbors: Each video's neighbors `[N, k]`, in [0, 2N). Index N + i is video i, flipped horizontally.
        probability: The probability that each tuple after an example's first is sampled from a neighbor.
    """

    neighbors: np.ndarray
    probability: float


def create_pretraining_examples(
    videos: Sequence[Video],
    sampling_config: ConfigDict,
    crop_sampler: CropSampler,
    seed: int,
    positives: NeighborPositives | None = None,
) -> ExampleSource:
    """Creates an infinite, shuffled source of snippet tuples for TCGL.

    An example has K tuples of n shuffled snippets, and each snippet has m frame-sets of L frames. All tuples of an
    example are flipped together, so that no loss teaches invariance to the direction of motion.

    Args:
        videos: The training videos.
        sampling_config: A config's `sampling` section.
        crop_sampler: The spatial augmentation.
        seed: The random seed.
        positives: Other videos from which the tuples after the first may be sampled.

    Returns:
        Examples with "clips" `[K, n, m, L, H, W, C]`, "order" `[K, n]` (each snippet's temporal rank), "sources" (the
        index of the first tuple's video) and, if `crop_sampler.needs_grid`, "grid" `[K, 2, grid_size]`.
    """
    tuple_count = sampling_config.tuples
    snippet_count = sampling_config.snippets
    frame_set_count = sampling_config.frame_sets
    interval = sampling_config.interval
    snippet_length = get_snippet_frames(sampling_config, crop_sampler.clip_format.frames)
    keep_speed = crop_sampler.clip_format.crops_to_motion

    def get_example(position: int) -> Example:
        anchor_index = get_shuffled_index(seed, position, len(videos))
        rng = create_example_rng(seed, position)
        orders = np.array([rng.permutation(snippet_count) for _ in range(tuple_count)], np.int32)
        flip = crop_sampler.sample_flip(rng)
        clip_videos, clips, grids = [], [], []
        for tuple_index, order in enumerate(orders):
            source_index = anchor_index
            if tuple_index > 0 and positives and rng.random() < positives.probability:
                neighbors = positives.neighbors[anchor_index]
                source_index = int(neighbors[rng.integers(len(neighbors))])
            video = videos[source_index % len(videos)]
            is_mirrored = source_index >= len(videos)
            snippets = sample_snippets(rng, video.frame_count, snippet_length, snippet_count, interval, keep_speed)
            crops, grid = crop_sampler.sample_crops(rng, video, snippet_count, flip != is_mirrored)
            clip_videos += [video] * snippet_count
            clips += [Clip(snippets[rank], crop) for rank, crop in zip(order, crops, strict=True)]
            grids.append(grid)
        extras = {"order": orders, "sources": np.array(anchor_index, np.int32)}
        if crop_sampler.needs_grid:
            extras["grid"] = np.array(grids)
        return Example(clip_videos, clips, extras)

    leading_shape = (tuple_count, snippet_count, frame_set_count, snippet_length // frame_set_count)
    return ExampleSource(get_example, leading_shape, crop_sampler.canvas_shape, crop_sampler.fills_canvas)


def create_evaluation_examples(videos: Sequence[Video], clip_format: ClipFormat, clip_count: int) -> ExampleSource:
    """Creates one example per video, in order, with evenly spaced, center-cropped clips.

    Args:
        videos: The videos to evaluate.
        clip_format: The clip length and crop size.
        clip_count: The number of clips per video.

    Returns:
        Examples with "clips" `[clip_count, T, H, W, 3]`.
    """

    def get_example(position: int) -> Example:
        video = videos[position]
        crop = get_center_crop(video.height, video.width, clip_format.size)
        clip_indices = get_evenly_spaced_clips(
            video.frame_count, clip_format.frames, clip_count, keep_speed=clip_format.crops_to_motion
        )
        return Example([video] * clip_count, [Clip(frame_indices, crop) for frame_indices in clip_indices], {})

    canvas_shape = (clip_format.size, clip_format.size, 3)
    return ExampleSource(get_example, (clip_count, clip_format.frames), canvas_shape, exact_decoding=True)


def create_labeled_examples(
    videos: Sequence[Video], classes: Sequence[str], crop_sampler: CropSampler, seed: int
) -> ExampleSource:
    """Creates an infinite, shuffled source with one random clip per video and epoch.

    Args:
        videos: The training videos, which must all be labeled.
        classes: The class names.
        crop_sampler: The spatial augmentation.
        seed: The random seed.

    Returns:
        Examples with "clips" `[T, H, W, C]`, "labels" (an index into `classes`) and, if `crop_sampler.needs_grid`,
        "grid" `[2, grid_size]`.
    """
    class_indices: dict[str | None, int] = {name: index for index, name in enumerate(classes)}
    clip_length = crop_sampler.clip_format.frames
    keep_speed = crop_sampler.clip_format.crops_to_motion

    def get_example(position: int) -> Example:
        video = videos[get_shuffled_index(seed, position, len(videos))]
        rng = create_example_rng(seed, position)
        (frame_indices,) = sample_snippets(
            rng, video.frame_count, clip_length, snippet_count=1, interval=0, keep_speed=keep_speed
        )
        flip = crop_sampler.sample_flip(rng)
        (crop,), grid = crop_sampler.sample_crops(rng, video, snippet_count=1, flip=flip)
        extras = {"labels": np.array(class_indices[video.label], np.int32)}
        if crop_sampler.needs_grid:
            extras["grid"] = grid
        return Example([video], [Clip(frame_indices, crop)], extras)

    return ExampleSource(get_example, (clip_length,), crop_sampler.canvas_shape, crop_sampler.fills_canvas)
