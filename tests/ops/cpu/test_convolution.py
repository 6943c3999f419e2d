import functools

import pytest

from tcgl_jax.ops.cpu import blocking
from tcgl_jax.ops.cpu.convolution import convolve
from tests.ops.reference_convolution import assert_matches_reference, get_half_padding

CASES = {
    "winograd": ((2, 5, 7, 9, 6), (3, 3, 3), (1, 1, 1), (4, 4, 4)),
    "winograd_tile_size_2": ((1, 2, 5, 3, 8), (3, 3, 3), (1, 1, 1), (2, 2, 4)),
    "spatial_winograd": ((3, 3, 6, 7, 5), (1, 3, 3), (1, 1, 1), (1, 4, 4)),
    "winograd_with_im2col_along_height": ((2, 3, 7, 7, 8), (3, 3, 3), (1, 1, 1), (2, 1, 4)),
    "stem": ((2, 5, 13, 14, 3), (3, 7, 7), (1, 2, 2), (4, 1, 1)),
    "im2col": ((2, 3, 5, 4, 3), (3, 3, 3), (1, 1, 1), (1, 1, 1)),
    "strided_im2col": ((3, 5, 8, 7, 7), (3, 3, 3), (2, 2, 2), (1, 1, 1)),
    "temporal_stride": ((2, 6, 3, 5, 11), (3, 1, 1), (2, 1, 1), (1, 1, 1)),
    "shortcut": ((2, 5, 6, 7, 4), (1, 1, 1), (2, 2, 2), (1, 1, 1)),
}


@pytest.mark.parametrize(("input_shape", "kernel_size", "strides", "tile_sizes"), CASES.values(), ids=CASES)
def test_convolve_matches_reference_with_many_blocks(input_shape, kernel_size, strides, tile_sizes, monkeypatch):
    monkeypatch.setattr(blocking, "_MAX_OPERAND_ELEMENT_COUNT", 1)
    monkeypatch.setattr(blocking, "_MIN_TILES_PER_OUTPUT_CHANNEL", 1)
    padding = get_half_padding(kernel_size)
    convolve_fn = functools.partial(convolve, strides=strides, padding=padding, tile_sizes=tile_sizes)
    assert_matches_reference(convolve_fn, input_shape, kernel_size, strides)
