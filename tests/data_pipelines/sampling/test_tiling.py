import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tcgl_jax.data_pipelines.sampling.tiling import remove_borders, split_into_tiles
from tests.support import make_seeded_clips


def make_dark_static_clip(height, width):
    """Returns one clip of two identical frames, `[1, 2, height, width, 3]`, with values below 64."""
    return make_seeded_clips((1, 1, height, width, 3)).repeat(2, 1) // 4


def find_views_with_white(tiles):
    """Returns whether any tile shows a white pixel in the second frame: in its center crop, and in its full view."""
    return tiles[:, 0, 1:].max((0, 2, 3, 4)) > 200


@given(border_sizes=st.tuples(*[st.integers(0, 30)] * 4), gray_level=st.integers(0, 255))
def test_remove_borders_handles_any_size_and_gray_level(border_sizes, gray_level):
    top, bottom, left, right = border_sizes
    frames = make_seeded_clips((3, 20, 26, 3))
    padded_frames = np.pad(frames, ((0, 0), (top, bottom), (left, right), (0, 0)), constant_values=gray_level)
    np.testing.assert_array_equal(remove_borders(padded_frames), frames)


@pytest.mark.parametrize(("height", "width"), [(24, 32), (27, 48), (20, 47), (16, 64), (64, 16), (10, 100)])
def test_split_into_tiles_keeps_moving_region_in_a_center_crop(height, width):
    size = min(height, width) // 2
    for top, left in itertools.product((0, height - size), (0, (width - size) // 2, width - size)):
        clips = make_dark_static_clip(height, width)
        clips[0, 1, top : top + size, left : left + size] = 255
        tiles = split_into_tiles(clips, 16)
        assert tiles.shape[1:] == (1, 3, 16, 16, 3)
        assert find_views_with_white(tiles).all()


def test_split_into_tiles_covers_every_column_of_wide_frame():
    """Six tiles of 30 columns start every 24 columns. Their center crops have the middle 22, so they leave gaps."""
    background = make_dark_static_clip(10, 150)
    for column in range(150):
        clips = background.copy()
        clips[0, 1, :, column] = 255
        is_in_center_crop, is_in_full_view = find_views_with_white(split_into_tiles(clips, 64))
        assert is_in_full_view
        assert is_in_center_crop == (4 <= column < 146 and (column - 4) % 24 < 22)
