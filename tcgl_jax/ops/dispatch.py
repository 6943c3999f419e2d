"""Selects the CPU or the accelerator implementation of an operation. Their results differ only by rounding."""

from collections.abc import Callable

import jax
from jax import lax

from tcgl_jax.ops import accelerator_convolution
from tcgl_jax.ops.cpu import convolution as cpu_convolution
from tcgl_jax.ops.cpu.rematerialization import mark_saved_activation
from tcgl_jax.ops.geometry import ConvAxis, Padding, Shape
from tcgl_jax.runtime import devices


def map_over_clips(function: Callable[[jax.Array], jax.Array], clips: jax.Array) -> jax.Array:
    """Applies a batched function to every clip of every video.

    To limit memory use, a CPU processes one clip of each video at a time.

    Args:
        function: A function from a batch of clips [N, ...] to features [N, D].
        clips: The clips of each video, [videos, clips, ...].

    Returns:
        Features [videos, clips, D].
    """
    if devices.is_cpu_path_enabled():
        return lax.map(function, clips.swapaxes(0, 1)).swapaxes(0, 1)
    return function(clips.reshape(-1, *clips.shape[2:])).reshape(*clips.shape[:2], -1)


def _trim_kernel(kernel: jax.Array, input_size: Shape, strides: Shape) -> tuple[jax.Array, Padding]:
    """Removes the slices of `kernel` that only ever multiply padding, and returns it with the padding that remains.

    For an input with one frame, that is two thirds of a 3x3x3 kernel.
    """
    padding = []
    for axis, (input_length, stride) in enumerate(zip(input_size, strides, strict=True)):
        kernel_size = kernel.shape[axis]
        half_size = kernel_size // 2
        output_length = ConvAxis(axis, kernel_size, stride).count_tiles(input_length + 2 * half_size)
        last_window_start = (output_length - 1) * stride
        start = max(0, half_size - last_window_start)
        end = min(kernel_size, half_size + input_length)
        kernel = lax.slice_in_dim(kernel, start, end, axis=axis)
        padding.append((half_size - start, half_size - (kernel_size - end)))
    return kernel, tuple(padding)


def convolve(x: jax.Array, kernel: jax.Array, strides: Shape, is_shape_inference: bool) -> jax.Array:
    """Computes a 3D convolution, with both ends of each axis padded by half the kernel size.

    Args:
        x: The input [N, T, H, W, C].
        kernel: The weights [kT, kH, kW, C, D], in the dtype of `x`.
        strides: The strides (T, H, W).
        is_shape_inference: Whether only the output's shape is needed, as during initialization. XLA's convolution is
            then used on a CPU too, since it is much faster to trace.

    Returns:
        The output [N, T', H', W', D].
    """
    kernel, padding = _trim_kernel(kernel, x.shape[1:4], strides)
    if devices.is_cpu_path_enabled() and not is_shape_inference:
        y = cpu_convolution.convolve(x, kernel, strides, padding)
    else:
        y = accelerator_convolution.convolve(x, kernel, strides, padding)
    return mark_saved_activation(y)
