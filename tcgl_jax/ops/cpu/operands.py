"""Converts a convolution's input, kernel and output to and from the operands of a batched matrix multiplication.

An axis with a tile size of 1 uses im2col: its kernel positions are appended to the channels, over which the matrix
multiplication sums. An axis with a larger tile size uses Winograd's algorithm: each of its transform points is an
independent multiplication in the batch. Intermediate arrays are [points, N, T, H, W, C].

The transposed transforms are written by hand, because those that JAX derives use strided padding, which is slow on a
CPU. Optimization barriers separate the transforms of different axes. Without them XLA would fuse those transforms, and
recompute each element of one for every use in the next.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from tcgl_jax.ops.cpu.mixed_precision import round_to_dtype
from tcgl_jax.ops.cpu.windows import overlap_add, transform_windows
from tcgl_jax.ops.cpu.winograd import WinogradTransforms, get_winograd_transforms
from tcgl_jax.ops.geometry import ConvAxes, ConvAxis

_TIME_AXIS = 2  # In [points, N, T, H, W, C].


class _AxisTransform(NamedTuple):
    """A matrix that is applied to sliding windows along the convolution axis with index `axis_index`."""

    axis_index: int
    matrix: np.ndarray
    stride: int


def _get_winograd_axes(axes: ConvAxes) -> list[tuple[ConvAxis, WinogradTransforms]]:
    return [(axis, get_winograd_transforms(axis.tile_size, axis.kernel_size)) for axis in axes if axis.tile_size > 1]


def _get_input_transforms(axes: ConvAxes) -> list[_AxisTransform]:
    return [
        _AxisTransform(axis.index, matrices.inputs, axis.tile_stride) for axis, matrices in _get_winograd_axes(axes)
    ]


def _get_kernel_transforms(axes: ConvAxes) -> list[_AxisTransform]:
    return [
        _AxisTransform(axis.index, matrices.kernel, axis.kernel_size) for axis, matrices in _get_winograd_axes(axes)
    ]


def _get_output_transforms(axes: ConvAxes) -> list[_AxisTransform]:
    return [_AxisTransform(axis.index, matrices.outputs, axis.tile_size) for axis, matrices in _get_winograd_axes(axes)]


def _apply_transforms(x: jax.Array, transforms: list[_AxisTransform], dtype: DTypeLike) -> jax.Array:
    """Maps `x` [N, T, H, W, C] to [points, N, t, h, w, C]. Only the last transform rounds its result to `dtype`."""
    x = x[None]
    for transform in transforms:
        points = transform_windows(x, _TIME_AXIS + transform.axis_index, transform.matrix, transform.stride)
        if transform is transforms[-1]:
            points = [round_to_dtype(point, dtype) for point in points]
        x = lax.optimization_barrier(jnp.concatenate(points))
    return round_to_dtype(x, dtype)


def _apply_transposed_transforms(x: jax.Array, transforms: list[_AxisTransform]) -> jax.Array:
    """Maps `x` [points, N, t, h, w, C] to [N, T, H, W, C], as the transpose of `_apply_transforms`."""
    for axis_index, matrix, stride in reversed(transforms):
        x = lax.optimization_barrier(overlap_add(jnp.split(x, len(matrix)), _TIME_AXIS + axis_index, matrix, stride))
    return x[0]


def _im2col(x: jax.Array, axes: ConvAxes) -> jax.Array:
    """Flattens into the channels every kernel window of `x` [points, N, T, H, W, C] along the im2col axes."""
    axes = tuple(axis if axis.tile_size == 1 else ConvAxis(axis.index, kernel_size=1, stride=1) for axis in axes)
    if all(axis.kernel_size == 1 for axis in axes):
        return x
    time_axis, height_axis, width_axis = axes
    point_count, batch_size, frame_count, height, width, channel_count = x.shape
    window_counts = [axis.count_tiles(length) for axis, length in zip(axes, (frame_count, height, width), strict=True)]

    # The indices are a constant table, because XLA would recompute traced indices for every element that it copies.
    strides = (1, time_axis.stride, height_axis.stride, width_axis.stride * channel_count)
    start_indices = np.indices((point_count * batch_size, *window_counts)).reshape(4, -1).T * strides
    # With W and C merged into one axis, each row of a window is contiguous in memory.
    windows = lax.gather(
        x.reshape(point_count * batch_size, frame_count, height, width * channel_count),
        start_indices.astype(np.uint32),
        lax.GatherDimensionNumbers(offset_dims=(1, 2, 3), collapsed_slice_dims=(0,), start_index_map=(0, 1, 2, 3)),
        slice_sizes=(1, time_axis.kernel_size, height_axis.kernel_size, width_axis.kernel_size * channel_count),
        mode="promise_in_bounds",
    )
    # If the gather were fused with the reshape, it would compute each element's index by division and copy it alone.
    # Axes of length 1 are squeezed because they would change the layout at the barrier, which costs a second copy.
    return lax.optimization_barrier(windows.squeeze()).reshape(point_count, batch_size, *window_counts, -1)


def transform_input(block: jax.Array, axes: ConvAxes, dtype: DTypeLike) -> jax.Array:
    """Maps an input `block` [N, T, H, W, C] to left operands [points, N, t, h, w, im2col window * C] in `dtype`."""
    return _im2col(_apply_transforms(block, _get_input_transforms(axes), dtype), axes)


def transform_kernel(kernel: jax.Array, axes: ConvAxes, dtype: DTypeLike) -> jax.Array:
    """Maps `kernel` [kT, kH, kW, C, D] to right operands [points, im2col window * C, D] in `dtype`."""
    operands = _apply_transforms(kernel[None], _get_kernel_transforms(axes), dtype)
    return operands.reshape(len(operands), -1, operands.shape[-1])


def transform_kernel_gradient(gradient: jax.Array, axes: ConvAxes) -> jax.Array:
    """Maps the `gradient` of the right operands to that of the kernel. It is the transpose of `transform_kernel`."""
    im2col_window = [axis.kernel_size if axis.tile_size == 1 else 1 for axis in axes]
    gradient = gradient.reshape(len(gradient), 1, *im2col_window, -1, gradient.shape[-1])
    return _apply_transposed_transforms(gradient, _get_kernel_transforms(axes))[0]


def transform_output(products: jax.Array, axes: ConvAxes) -> jax.Array:
    """Maps the matrix `products` [points, N, t, h, w, D] to an output block [N, T, H, W, D]."""
    return _apply_transposed_transforms(products, _get_output_transforms(axes))


def transform_output_gradient(gradient: jax.Array, axes: ConvAxes) -> jax.Array:
    """Maps the `gradient` of an output block to that of the products. It is the transpose of `transform_output`."""
    return _apply_transforms(gradient, _get_output_transforms(axes), gradient.dtype)
