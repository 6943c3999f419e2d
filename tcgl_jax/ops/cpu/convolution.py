"""The 3D convolution for CPUs: Winograd's algorithm and im2col on cache-sized blocks, with hand-written gradients.

XLA's CPU matrix multiplication runs near peak throughput, and its 3D convolution far below it: with the latter, a step
of the default pretraining takes 16 times as long. Winograd's algorithm halves the time of an R3D or C3D step.

Full-size arrays are float32, because XLA would convert the whole of a 16-bit array for every block. Only the operands
of the matrix multiplications are rounded to the compute dtype.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from tcgl_jax.ops.cpu import operands
from tcgl_jax.ops.cpu.blocking import plan_blocks
from tcgl_jax.ops.cpu.mixed_precision import mixed_precision_einsum
from tcgl_jax.ops.geometry import ConvAxes, ConvAxis, Padding, Shape, compute_output_size

_ArrayPair = tuple[jax.Array, jax.Array]

_TIME, _HEIGHT, _WIDTH = range(3)
_WINOGRAD_KERNEL_SIZE = 3
_MAX_TILE_SIZE = 4
_MIN_MATMUL_ROW_COUNT = 64
_MIN_CHANNELS_FOR_2D_WINOGRAD = 16
_MIN_CHANNELS_FOR_3D_WINOGRAD = 64
_MIN_CHANNELS_FOR_FUSED_GRADIENTS = 8


@dataclasses.dataclass(frozen=True)
class _ConvSpec:
    """The static arguments of a convolution. `dtype` is that of the matrix multiplications' operands."""

    axes: ConvAxes
    padding: Padding
    dtype: DTypeLike

    def get_output_size(self, input_shape: Shape) -> Shape:
        kernel_size = tuple(axis.kernel_size for axis in self.axes)
        strides = tuple(axis.stride for axis in self.axes)
        return compute_output_size(input_shape, kernel_size, strides, self.padding)

    def pad_input(self, x: jax.Array) -> jax.Array:
        """Applies `padding` to `x`, and adjusts the end of each axis to hold complete tiles."""
        padding_config = [(0, 0, 0)] * x.ndim
        for axis, output_length in zip(self.axes, self.get_output_size(x.shape), strict=True):
            padded_length = axis.get_input_length(math.ceil(output_length / axis.tile_size))
            before, _ = self.padding[axis.index]
            padding_config[1 + axis.index] = (before, padded_length - x.shape[1 + axis.index] - before, 0)
        return lax.pad(x, jnp.zeros((), x.dtype), padding_config)


def _choose_tile_sizes(
    input_shape: Shape, kernel_shape: Shape, output_size: Shape, strides: Shape, dtype: DTypeLike
) -> Shape:
    """Returns the Winograd tile size for T, H and W, or 1 for an axis along which im2col is faster."""
    batch_size, *_, channel_count = input_shape
    # Each Winograd axis multiplies the rounding error by 2.4, and in 16 bits a third axis saves no time.
    if channel_count >= _MIN_CHANNELS_FOR_3D_WINOGRAD and dtype == jnp.float32:
        candidate_axes = [_TIME, _WIDTH, _HEIGHT]
    elif channel_count >= _MIN_CHANNELS_FOR_2D_WINOGRAD:
        candidate_axes = [_TIME, _HEIGHT]
    else:  # The spatial transforms do not vectorize over so few channels.
        candidate_axes = [_TIME]

    # With fewer rows in the matrix multiplication, transforming the kernel costs more than it saves.
    min_row_count = max(_MIN_MATMUL_ROW_COUNT, channel_count // 3)
    row_count = batch_size * math.prod(output_size)
    tile_sizes = [1, 1, 1]
    for axis in candidate_axes:
        length = output_size[axis]
        tile_size = _MAX_TILE_SIZE if length > 2 else length
        tiled_row_count = row_count // length * math.ceil(length / tile_size)
        if kernel_shape[axis] == _WINOGRAD_KERNEL_SIZE and strides[axis] == 1 and tiled_row_count >= min_row_count:
            tile_sizes[axis] = tile_size
            row_count = tiled_row_count
    return tuple(tile_sizes)


def _pad_or_crop(x: jax.Array, shape: Shape) -> jax.Array:
    """Pads `x` with zeros, or crops it, at the end of each axis so that it has `shape`."""
    padding_config = [(0, new_length - length, 0) for new_length, length in zip(shape, x.shape, strict=True)]
    return lax.pad(x, jnp.zeros((), x.dtype), padding_config)


def _copy_block(x: jax.Array, start_indices: jax.Array, shape: Shape) -> jax.Array:
    """Slices `x` into a separate buffer, because XLA does not vectorize a transform that is fused with the slice."""
    return lax.optimization_barrier(lax.dynamic_slice(x, start_indices, shape))


def _flatten_rows(operand: jax.Array) -> jax.Array:
    """Reshapes `operand` [points, ..., C] to [points, rows, C]."""
    return operand.reshape(len(operand), -1, operand.shape[-1])


def _copy_transpose(operand: jax.Array) -> jax.Array:
    """Transposes `operand` [points, ..., C] into a separate buffer [points, C, rows]."""
    transpose = _flatten_rows(operand).mT
    return lax.optimization_barrier(transpose.ravel()).reshape(transpose.shape)


def _batch_matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    """Multiplies `left` [points, ..., C] by `right` [points, C, D] in the dtype of `right`, to [points, ..., D]."""
    products = mixed_precision_einsum("pnc,pcd->pnd", _flatten_rows(left), right, right.dtype)
    return products.reshape(*left.shape[:-1], -1)


def _convolve_blocks(
    x: jax.Array, kernel: jax.Array, spec: _ConvSpec, dy: jax.Array | None = None
) -> tuple[jax.Array, jax.Array | None]:
    """Returns the output and, if its gradient `dy` is given, the kernel gradient. They share the transformed input."""
    axes = spec.axes
    padded_x = spec.pad_input(x)
    kernel_operand = operands.transform_kernel(kernel, axes, spec.dtype)
    if dy is None and kernel.shape[:3] == (1, 1, 1):  # Blocking would only copy the input.
        return _batch_matmul(padded_x[None], kernel_operand)[0], None

    plan = plan_blocks(padded_x.shape, kernel.shape[-1], axes)
    padded_dy = None if dy is None else _pad_or_crop(dy, plan.output_shape)
    # XLA cannot contract the rows of a 16-bit left operand, so one operand has to be transposed in memory. The output
    # gradient is the smaller one, and multiplying its transpose gives the transpose of the kernel gradient.
    is_gradient_transposed = spec.dtype != jnp.float32

    def process_block(carry: _ArrayPair, starts: _ArrayPair) -> tuple[_ArrayPair, None]:
        y, d_kernel_operand = carry
        input_start, output_start = starts
        x_operand = operands.transform_input(
            _copy_block(padded_x, input_start, plan.input_block_shape), axes, spec.dtype
        )
        if padded_dy is not None:
            dy_block = _copy_block(padded_dy, output_start, plan.output_block_shape)
            dy_operand = operands.transform_output_gradient(dy_block, axes)
            if is_gradient_transposed:
                d_kernel_operand += _batch_matmul(_copy_transpose(dy_operand), _flatten_rows(x_operand))
            else:
                d_kernel_operand += jnp.einsum("pnc,pnd->pcd", _flatten_rows(x_operand), _flatten_rows(dy_operand))
        y_block = operands.transform_output(_batch_matmul(x_operand, kernel_operand), axes)
        return (lax.dynamic_update_slice(y, y_block, output_start), d_kernel_operand), None

    gradient_shape = kernel_operand.mT.shape if is_gradient_transposed else kernel_operand.shape
    initial_carry = lax.empty(plan.output_shape, jnp.float32), jnp.zeros(gradient_shape)
    block_starts = jnp.asarray(plan.input_starts), jnp.asarray(plan.output_starts)
    (y, d_kernel_operand), _ = lax.scan(process_block, initial_carry, block_starts)
    y = _pad_or_crop(y, (len(x), *spec.get_output_size(x.shape), y.shape[-1]))
    if dy is None:
        return y, None

    # With a single block, XLA would fold the transpose into the multiplication, which it then cannot run in bfloat16.
    d_kernel_operand = lax.optimization_barrier(d_kernel_operand)
    if is_gradient_transposed:
        d_kernel_operand = _copy_transpose(d_kernel_operand)
    return y, operands.transform_kernel_gradient(d_kernel_operand, axes)


def _compute_input_gradient(x: jax.Array, kernel: jax.Array, spec: _ConvSpec, dy: jax.Array) -> jax.Array:
    """Returns the gradient of `x` by the transpose of im2col, which works for any strides."""
    axes = tuple(dataclasses.replace(axis, tile_size=1) for axis in spec.axes)
    padded_x, unpad = jax.vjp(dataclasses.replace(spec, axes=axes).pad_input, x)
    plan = plan_blocks(padded_x.shape, dy.shape[-1], axes)
    transposed_kernel = operands.transform_kernel(kernel, axes, spec.dtype).mT

    def process_block(padded_dx: jax.Array, starts: _ArrayPair) -> tuple[jax.Array, None]:
        input_start, output_start = starts
        dy_block = _copy_block(dy, output_start, plan.output_block_shape)
        dx_block = lax.dynamic_slice(padded_dx, input_start, plan.input_block_shape)
        col2im = jax.linear_transpose(lambda block: operands.transform_input(block, axes, block.dtype), dx_block)
        (dx_update,) = col2im(_batch_matmul(dy_block[None], transposed_kernel))
        return lax.dynamic_update_slice(padded_dx, dx_block + dx_update, input_start), None

    block_starts = jnp.asarray(plan.input_starts), jnp.asarray(plan.output_starts)
    padded_dx, _ = lax.scan(process_block, jnp.zeros_like(padded_x), block_starts)
    (dx,) = unpad(padded_dx)
    return dx


def _flip_kernel(kernel: jax.Array) -> jax.Array:
    """Reverses T, H and W of `kernel`, and swaps its input and output channels."""
    return kernel[::-1, ::-1, ::-1].mT


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve(x: jax.Array, kernel: jax.Array, spec: _ConvSpec) -> jax.Array:
    y, _ = _convolve_blocks(x, kernel, spec)
    return y


def _convolve_forward(x: jax.Array, kernel: jax.Array, spec: _ConvSpec) -> tuple[jax.Array, _ArrayPair]:
    y, _ = _convolve_blocks(x, kernel, spec)
    return y, (x, kernel)


def _convolve_backward(spec: _ConvSpec, residuals: _ArrayPair, dy: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    x, kernel = residuals
    if any(axis.stride > 1 for axis in spec.axes) or x.shape[-1] < _MIN_CHANNELS_FOR_FUSED_GRADIENTS:
        _, d_kernel = _convolve_blocks(x, kernel, spec, dy)
        return _compute_input_gradient(x, kernel, spec, dy), d_kernel

    # At stride 1, <dy, conv(x, kernel)> = <x, conv(dy, flipped kernel)>, so one pass over dy gives both gradients.
    # That saves a quarter of the time of an R3D step.
    transposed_padding = tuple(
        (axis.kernel_size - 1 - before, axis.kernel_size - 1 - after)
        for axis, (before, after) in zip(spec.axes, spec.padding, strict=True)
    )
    transposed_spec = dataclasses.replace(spec, padding=transposed_padding)
    dx, d_flipped_kernel = _convolve_blocks(dy, _flip_kernel(kernel), transposed_spec, x)
    assert d_flipped_kernel is not None
    return dx, _flip_kernel(d_flipped_kernel)


_convolve.defvjp(_convolve_forward, _convolve_backward)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def convolve(
    x: jax.Array, kernel: jax.Array, strides: Shape, padding: Padding, tile_sizes: Shape | None = None
) -> jax.Array:
    """Computes a 3D convolution.

    Args:
        x: The input [N, T, H, W, C], in the dtype to compute in.
        kernel: The weights [kT, kH, kW, C, D].
        strides: The strides (T, H, W).
        padding: The zero padding (before, after) of T, H and W.
        tile_sizes: The Winograd tile sizes (T, H, W), or None to choose them from the shapes. A size above 1 requires
            a kernel size of 3 and a stride of 1 along its axis.

    Returns:
        The output [N, T', H', W', D], in the dtype of `x`.
    """
    if tile_sizes is None:
        output_size = compute_output_size(x.shape, kernel.shape, strides, padding)
        tile_sizes = _choose_tile_sizes(x.shape, kernel.shape, output_size, strides, x.dtype)
    # Along an axis with a kernel size of 1, a strided convolution is a subsampling followed by one at stride 1.
    subsampling = [strides[axis] if kernel.shape[axis] == 1 else 1 for axis in range(3)]
    subsampled_x = lax.slice(x, (0,) * x.ndim, x.shape, (1, *subsampling, 1))
    axes = tuple(
        ConvAxis(axis, kernel.shape[axis], strides[axis] // subsampling[axis], tile_sizes[axis]) for axis in range(3)
    )
    spec = _ConvSpec(axes, padding, x.dtype)
    return _convolve(subsampled_x.astype(jnp.float32), kernel.astype(jnp.float32), spec).astype(x.dtype)
