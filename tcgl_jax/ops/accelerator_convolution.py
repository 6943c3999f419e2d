"""The 3D convolution for GPUs and TPUs: XLA's convolution, with operands reshaped to suit their matrix units."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from tcgl_jax.ops.geometry import Padding, Shape, compute_output_size
from tcgl_jax.runtime import devices

# Tensor cores need channel counts that are multiples of this.
_CHANNEL_MULTIPLE = 8
# Many cuDNN kernels use 32-bit indices. C3D's first feature map exceeds this at a batch of 28 videos.
_MAX_ELEMENT_COUNT = 2**31 - 1
_NO_PADDING = ((0, 0),) * 3
_UNIT_STRIDES = (1, 1, 1)


def _space_to_depth(x: jax.Array, block_height: int, block_width: int) -> jax.Array:
    """Maps `x` [..., H, W, C] to [..., H / block_height, W / block_width, block_height * block_width * C]."""
    *batch_shape, height, width, channel_count = x.shape
    blocks = x.reshape(
        *batch_shape, height // block_height, block_height, width // block_width, block_width * channel_count
    ).swapaxes(-3, -2)
    return blocks.reshape(*blocks.shape[:-2], -1)


def _pad_channels_to_multiple(x: jax.Array, channel_axis_count: int) -> jax.Array:
    """Pads the last `channel_axis_count` axes of `x` with zeros, to multiples of `_CHANNEL_MULTIPLE`."""
    channel_padding = [(0, -size % _CHANNEL_MULTIPLE) for size in x.shape[-channel_axis_count:]]
    return jnp.pad(x, [(0, 0)] * (x.ndim - channel_axis_count) + channel_padding)


def _convolve_with_xla(x: jax.Array, kernel: jax.Array, strides: Shape, padding: Padding) -> jax.Array:
    """Calls XLA's convolution with padded channels, in 2D if the kernel spans one frame."""
    batch_shape = x.shape[:1]
    spatial_axes = "THW"
    if len(kernel) == 1 and (strides[0] == 1 or x.shape[1] == 1):
        # In 3D, XLA would mistake the kernel gradient of a single frame for a forward pass with a huge kernel.
        batch_shape = x.shape[:2]
        spatial_axes = "HW"
        x = x.reshape(-1, *x.shape[2:])
        kernel = kernel[0]
    y = lax.conv_general_dilated(
        _pad_channels_to_multiple(x, channel_axis_count=1),
        _pad_channels_to_multiple(kernel, channel_axis_count=2),
        strides[-len(spatial_axes) :],
        padding[-len(spatial_axes) :],
        dimension_numbers=(f"N{spatial_axes}C", f"{spatial_axes}IO", f"N{spatial_axes}C"),
        # Accelerators would otherwise round float32 operands to 10 mantissa bits or fewer.
        precision=lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT,
    )
    return y.reshape(*batch_shape, *y.shape[1:])[..., : kernel.shape[-1]]


def _convolve_with_space_to_depth(x: jax.Array, kernel: jax.Array, strides: Shape, padding: Padding) -> jax.Array:
    """Computes a spatially strided convolution at spatial stride 1, by moving blocks of pixels into the channels.

    For R3D's stem, that halves the multiplications compared with padding its 3 input channels to 8.
    """
    output_size = compute_output_size(x.shape, kernel.shape, strides, padding)
    input_padding = [(0, 0, 0)] * x.ndim
    kernel_padding = [(0, 0)] * kernel.ndim
    for axis in (1, 2):
        kernel_length = math.ceil(kernel.shape[axis] / strides[axis]) * strides[axis]
        input_length = (output_size[axis] - 1) * strides[axis] + kernel_length
        padding_before, _ = padding[axis]
        kernel_padding[axis] = (0, kernel_length - kernel.shape[axis])
        input_padding[1 + axis] = (padding_before, input_length - x.shape[1 + axis] - padding_before, 0)

    x = _space_to_depth(lax.pad(x, jnp.zeros((), x.dtype), input_padding), *strides[1:])
    filters = jnp.moveaxis(jnp.pad(kernel, kernel_padding), -1, 0)
    kernel = jnp.moveaxis(_space_to_depth(filters, *strides[1:]), 0, -1)
    return _convolve_with_xla(x, kernel, (strides[0], 1, 1), (padding[0], (0, 0), (0, 0)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _convolve_pointwise(x: jax.Array, kernel: jax.Array, strides: Shape) -> jax.Array:
    return _convolve_with_xla(x, kernel, strides, _NO_PADDING)


@_convolve_pointwise.defjvp
def _convolve_pointwise_jvp(
    strides: Shape, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Subsamples the tangent first, so a strided shortcut's input gradient is written without interleaved zeros."""
    x, kernel = primals
    dx, d_kernel = tangents
    subsampled_dx = lax.slice(dx, (0,) * dx.ndim, dx.shape, (1, *strides, 1))
    dy = _convolve_with_xla(subsampled_dx, kernel, _UNIT_STRIDES, _NO_PADDING)
    dy += _convolve_with_xla(x, d_kernel, strides, _NO_PADDING)
    return _convolve_pointwise(x, kernel, strides), dy


def _convolve_chunk(x: jax.Array, kernel: jax.Array, strides: Shape, padding: Padding) -> jax.Array:
    if kernel.shape[:3] == (1, 1, 1):
        return _convolve_pointwise(x, kernel, strides)
    if x.shape[-1] < _CHANNEL_MULTIPLE and max(strides[1:]) > 1:
        return _convolve_with_space_to_depth(x, kernel, strides, padding)
    return _convolve_with_xla(x, kernel, strides, padding)


def _count_padded_elements(shape: Shape) -> int:
    *spatial_shape, channel_count = shape
    return math.prod(spatial_shape) * math.ceil(channel_count / _CHANNEL_MULTIPLE) * _CHANNEL_MULTIPLE


def convolve(x: jax.Array, kernel: jax.Array, strides: Shape, padding: Padding) -> jax.Array:
    """Computes a 3D convolution. On a GPU, a batch with too many elements for cuDNN is split into chunks.

    Args:
        x: The input [N, T, H, W, C].
        kernel: The weights [kT, kH, kW, C, D], in the dtype of `x`.
        strides: The strides (T, H, W).
        padding: The zero padding (before, after) of T, H and W.

    Returns:
        The output [N, T', H', W', D].
    """
    input_shape = x.shape[1:]
    output_shape = (*compute_output_size(x.shape, kernel.shape, strides, padding), kernel.shape[-1])
    elements_per_clip = max(_count_padded_elements(input_shape), _count_padded_elements(output_shape))
    max_clips_per_device = max(1, _MAX_ELEMENT_COUNT // elements_per_clip)
    shard_count = math.gcd(len(x), len(devices.get_devices()))
    chunk_count = math.ceil(len(x) // shard_count / max_clips_per_device)
    if chunk_count == 1 or devices.get_platform() == "tpu":
        return _convolve_chunk(x, kernel, strides, padding)

    # Every chunk has clips from every device, so that the work stays balanced.
    outputs = []
    for chunk in jnp.array_split(x.reshape(shard_count, -1, *input_shape), chunk_count, 1):
        y = _convolve_chunk(chunk.reshape(-1, *input_shape), kernel, strides, padding)
        outputs.append(y.reshape(shard_count, -1, *output_shape))
    return jnp.concatenate(outputs, 1).reshape(-1, *output_shape)
