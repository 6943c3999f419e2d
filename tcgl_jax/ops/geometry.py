"""Index arithmetic of 3D convolutions."""

import dataclasses

Shape = tuple[int, ...]
# The padding (before, after) of the time, height and width axes.
Padding = tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True)
class ConvAxis:
    """How one axis of a convolution maps inputs to outputs.

    Attributes:
        index: 0 for time, 1 for height and 2 for width.
        kernel_size: The kernel's length along this axis.
        stride: The convolution's stride along this axis.
        tile_size: The number of consecutive outputs that are computed together. Above 1, Winograd's algorithm is used.
    """

    index: int
    kernel_size: int
    stride: int
    tile_size: int = 1

    @property
    def tile_stride(self) -> int:
        """The distance in the input from one tile to the next."""
        return self.tile_size * self.stride

    def get_input_length(self, tile_count: int) -> int:
        """Returns the input length that `tile_count` consecutive tiles read."""
        return (tile_count * self.tile_size - 1) * self.stride + self.kernel_size

    def count_tiles(self, input_length: int) -> int:
        """Returns the number of complete tiles in a padded input of `input_length`."""
        return (input_length - self.get_input_length(1)) // self.tile_stride + 1


ConvAxes = tuple[ConvAxis, ...]


def compute_output_size(input_shape: Shape, kernel_shape: Shape, strides: Shape, padding: Padding) -> Shape:
    """Returns the output's (T, H, W) for an input of shape [N, T, H, W, C] and a kernel of shape [kT, kH, kW, ...]."""
    return tuple(
        ConvAxis(axis, kernel_shape[axis], strides[axis]).count_tiles(input_shape[1 + axis] + sum(padding[axis]))
        for axis in range(3)
    )
