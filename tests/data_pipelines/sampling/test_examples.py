"""The default sampling preserves the direction, order and speed of motion."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tcgl_jax import load_config
from tcgl_jax.data_pipelines.datasets.dataset import Video
from tcgl_jax.data_pipelines.sampling.clips import CropSampler
from tcgl_jax.data_pipelines.sampling.examples import (
    NeighborPositives,
    create_evaluation_examples,
    create_labeled_examples,
    create_pretraining_examples,
)

PRETRAIN_CONFIG = load_config("pretrain")


def make_videos(video_count, frame_count=60):
    """Returns videos whose paths are their indices."""
    return [Video(str(index), 0, frame_count, 128, 128, "a", (), 12.5) for index in range(video_count)]


def is_flipped(grid):
    columns = grid[..., 1, :]
    return columns[..., 0] > columns[..., -1]


@pytest.mark.parametrize("input_kind", ["region_flow", "flow"])
def test_pretraining_flips_both_tuples_together(input_kind):
    config = load_config("pretrain", {"clip.input": input_kind})
    source = create_pretraining_examples(make_videos(3), config.sampling, CropSampler.from_config(config), seed=0)
    flips = np.array([is_flipped(source.get_example(position).extras["grid"]) for position in range(100)])
    assert (flips[:, 0] == flips[:, 1]).all()
    assert 0.35 < flips.mean() < 0.65


def test_pretraining_samples_neighbors_and_flips_mirrored_ones():
    video_count = 3
    positives = NeighborPositives(np.array([[1, 5], [2, 3], [0, 4]]), probability=0.6)
    crop_sampler = CropSampler.from_config(PRETRAIN_CONFIG)
    source = create_pretraining_examples(make_videos(video_count), PRETRAIN_CONFIG.sampling, crop_sampler, 0, positives)
    neighbor_count = 0
    for videos, _, extras in map(source.get_example, range(300)):
        anchor_index, positive_index = int(videos[0].path), int(videos[-1].path)
        is_anchor_flipped, is_positive_flipped = is_flipped(extras["grid"])
        if is_positive_flipped != is_anchor_flipped:
            positive_index += video_count
        assert positive_index in (anchor_index, *positives.neighbors[anchor_index])
        neighbor_count += positive_index != anchor_index
    assert neighbor_count == pytest.approx(180, abs=25)


def test_fine_tuning_does_not_flip():
    source = create_labeled_examples(make_videos(3), ["a"], CropSampler.from_config(load_config("finetune")), seed=0)
    assert not any(is_flipped(source.get_example(position).extras["grid"]) for position in range(40))


@given(frame_count=st.integers(1, 40), position=st.integers(0, 1000))
def test_short_video_keeps_its_speed(frame_count, position):
    videos = make_videos(1, frame_count)
    crop_sampler = CropSampler.from_config(PRETRAIN_CONFIG)
    clips = [
        *create_pretraining_examples(videos, PRETRAIN_CONFIG.sampling, crop_sampler, 0).get_example(position).clips,
        *create_labeled_examples(videos, ["a"], crop_sampler, 0).get_example(position).clips,
        *create_evaluation_examples(videos, crop_sampler.clip_format, 3).get_example(0).clips,
    ]
    for frame_indices, _ in clips:
        expected = [min(frame_indices[0] + offset, frame_count - 1) for offset in range(len(frame_indices))]
        assert frame_indices.tolist() == expected
