"""Cache blocking: splits a convolution into equal blocks whose matrix operands fit in the CPU cache.

Without it, a step of the default pretraining takes 1.15 times as long and twice as much scratch memory.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from tcgl_jax.ops.geometry import ConvAxes, Shape

_MAX_OPERAND_ELEMENT_COUNT = 1 << 20
# Each block reads the whole kernel, so a wide layer needs larger blocks to amortize that.
_MIN_TILES_PER_OUTPUT_CHANNEL = 2


class BlockPlan(NamedTuple):
    """The blocks of a convolution. Shapes and start indices have the five axes (N, T, H, W, channels).

    Attributes:
        input_starts: The start index of each block in the padded input, [blocks, 5].
        output_starts: The start index of each block in the output, [blocks, 5].
        input_block_shape: The shape that a block reads.
        output_block_shape: The shape that a block writes.
        output_shape: The shape of the whole output, rounded up to complete tiles.
    """

    input_starts: np.ndarray
    output_starts: np.ndarray
    input_block_shape: Shape
    output_block_shape: Shape
    output_shape: Shape


def _find_largest_divisor(number: int, max_divisor: int) -> int:
    return max(divisor for divisor in range(1, min(max_divisor, number) + 1) if number % divisor == 0)


def plan_blocks(input_shape: Shape, output_channels: int, axes: ConvAxes) -> BlockPlan:
    """Chooses the blocks of a convolution. The W axis is never split.

    Args:
        input_shape: The shape [N, T, H, W, C] of the input, already padded to complete tiles.
        output_channels: The output channel count.
        axes: The geometry of T, H and W.

    Returns:
        Equal blocks that cover the output exactly once.
    """
    batch_size, *input_lengths, input_channels = input_shape
    # These counts are for (N, T, H, W). Along N, a tile is one clip.
    tile_counts = [batch_size, *(axis.count_tiles(length) for axis, length in zip(axes, input_lengths, strict=True))]
    elements_per_tile = input_channels * math.prod(axis.get_input_length(1) for axis in axes)
    max_tile_count = max(
        _MAX_OPERAND_ELEMENT_COUNT // elements_per_tile, _MIN_TILES_PER_OUTPUT_CHANNEL * output_channels
    )

    # The block grows from the innermost axis outward.
    block_tile_counts = tile_counts[-1:]
    for tile_count in reversed(tile_counts[:-1]):
        max_count = max(1, max_tile_count // math.prod(block_tile_counts))
        block_tile_counts.insert(0, _find_largest_divisor(tile_count, max_count))

    start_ranges = (range(0, count, step) for count, step in zip(tile_counts, block_tile_counts, strict=True))
    start_tiles = np.array(list(itertools.product(*start_ranges, [0])))
    input_strides = (1, *(axis.tile_stride for axis in axes), 1)
    tile_sizes = (1, *(axis.tile_size for axis in axes), 1)
    input_block_lengths = (axis.get_input_length(block_tile_counts[1 + axis.index]) for axis in axes)

    def get_output_shape(counts: list[int]) -> Shape:
        return tuple(count * size for count, size in zip([*counts, output_channels], tile_sizes, strict=True))

    return BlockPlan(
        # The indices are unsigned so that JAX emits no wraparound for negative ones.
        input_starts=(start_tiles * input_strides).astype(np.uint32),
        output_starts=(start_tiles * tile_sizes).astype(np.uint32),
        input_block_shape=(block_tile_counts[0], *input_block_lengths, input_channels),
        output_block_shape=get_output_shape(block_tile_counts),
        output_shape=get_output_shape(tile_counts),
    )
