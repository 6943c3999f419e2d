"""Transforms from uint8 clips [..., T, H, W, 3] to the input of a backbone. They run on the device."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from tcgl_jax.models.preprocessing.motion_region import crop_to_positions, locate_motion
from tcgl_jax.models.preprocessing.optical_flow import compute_optical_flow
from tcgl_jax.models.preprocessing.pyramid_flow import (
    compute_pyramid_flow,
    estimate_camera_motion,
    normalize_exposure,
    repeat_last_frame,
)
from tcgl_jax.models.preprocessing.resampling import apply_batched_separable_filter
from tcgl_jax.ops.cpu.fusion_barrier import prevent_cpu_fusion

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_KINETICS_MEAN = (0.43216, 0.394666, 0.37645)
_KINETICS_STD = (0.22803, 0.22145, 0.216989)
_MAGNITUDE_EPSILON = 1e-3
_SATURATION_JITTER_SCALE = 1.5
# Changes of up to this many levels out of 255 are attributed to compression noise.
_MOTION_THRESHOLD = 8
_DARK_MOTION_THRESHOLD = 2


def to_gray(pixels: jax.Array) -> jax.Array:
    """Maps RGB or grayscale `pixels` [..., C] to their brightness [..., 1]."""
    if pixels.shape[-1] == 1:
        return pixels
    red, green, blue = (weight * pixels[..., channel : channel + 1] for channel, weight in enumerate(_LUMA_WEIGHTS))
    return red + green + blue


def subtract_temporal_mean(pixels: jax.Array) -> jax.Array:
    """Subtracts from `pixels` [..., T, H, W, C] their mean over the T frames."""
    # On a CPU, a mean with a last axis of size 3 is slow, and so is any operation that is fused with it.
    frames = prevent_cpu_fusion(pixels.reshape(*pixels.shape[:-3], -1))
    return (frames - prevent_cpu_fusion(frames.mean(-2, keepdims=True))).reshape(pixels.shape)


def _compress_magnitude(*components: jax.Array) -> list[jax.Array]:
    """Scales each vector to about the square root of its length, so that fast motion does not dominate slow motion."""
    squared_length = sum(component * component for component in components)
    scale = jax.lax.rsqrt(jnp.sqrt(squared_length + _MAGNITUDE_EPSILON))
    return [scale * component for component in components]


def _stack_motion_channels(flow: list[jax.Array], gray: jax.Array) -> jax.Array:
    """Stacks both `flow` components and the change in `gray` from its temporal mean, giving [..., T, H, W, 3]."""
    brightness_change = _compress_magnitude(subtract_temporal_mean(gray[..., None])[..., 0])
    # On a CPU, the arithmetic is vectorized only while the channels are separate arrays.
    return jnp.stack(prevent_cpu_fusion(flow + brightness_change), -1)


def compute_flow_channels(pixels: jax.Array) -> jax.Array:
    """Computes the `flow` input.

    Args:
        pixels: Frames [..., T, H, W, C] in [0, 1].

    Returns:
        The horizontal flow, the vertical flow and the change in brightness, [..., T, H, W, 3]. The last frame repeats
        the flow before it.
    """
    gray = prevent_cpu_fusion(to_gray(pixels)[..., 0])
    flow = _compress_magnitude(*compute_optical_flow(gray))
    return _stack_motion_channels([repeat_last_frame(component) for component in flow], gray)


def compute_region_flow_channels(pixels: jax.Array) -> jax.Array:
    """Computes the `region_flow` input, which is invariant to exposure and to camera translation.

    Args:
        pixels: Square frames [..., T, S, S, C] in [0, 1].

    Returns:
        The horizontal and the vertical flow relative to the background, and the change in brightness,
        [..., T, S, S, 3].
    """
    gray = normalize_exposure(to_gray(pixels)[..., 0])
    u, v = compute_pyramid_flow(gray, gray.shape[-1])
    camera_u, camera_v = estimate_camera_motion(u, v)
    return _stack_motion_channels(_compress_magnitude((u - camera_u) / 2, (v - camera_v) / 2), gray)


def resample_clips(clips: jax.Array, grid: jax.Array) -> jax.Array:
    """Samples each clip bilinearly. It uses matrix multiplications, because gathers are slow on accelerators.

    Args:
        clips: Frames [N, ..., H, W, C].
        grid: The row and the column positions to sample from each clip, [N, 2, size], in pixels.

    Returns:
        Float32 frames [N, ..., size, size, C].
    """

    def make_weights(positions: jax.Array, input_size: int) -> jax.Array:
        return jnp.maximum(1 - jnp.abs(positions[..., None] - jnp.arange(input_size)), 0)

    height, width = clips.shape[-3:-1]
    planes = jnp.moveaxis(clips, -1, 1).astype(jnp.float32)
    planes = apply_batched_separable_filter(planes, make_weights(grid[:, 0], height), make_weights(grid[:, 1], width))
    return jnp.moveaxis(planes, 1, -1)


def jitter_color(key: jax.Array, pixels: jax.Array, strength: float, gray_rate: float) -> jax.Array:
    """Applies one random change of saturation, contrast and brightness to all frames of each example.

    Args:
        key: A PRNG key.
        pixels: N examples [N, ..., C] in [0, 1].
        strength: The maximum relative change in contrast and brightness. Saturation changes 1.5 times as much.
        gray_rate: The probability of converting an example to grayscale.

    Returns:
        An array of the same shape, clipped to [0, 1].
    """
    shape = (len(pixels),) + (1,) * (pixels.ndim - 1)
    jitter_key, gray_key = jax.random.split(key)
    saturation, contrast, brightness = jax.random.uniform(jitter_key, (3, *shape), minval=-strength, maxval=strength)
    is_gray = jax.random.bernoulli(gray_key, gray_rate, shape)
    saturation_factor = jnp.where(is_gray, 0, 1 + _SATURATION_JITTER_SCALE * saturation)

    gray = to_gray(pixels)
    mean = jnp.mean(gray, tuple(range(1, pixels.ndim)), keepdims=True)
    pixels = gray + saturation_factor * (pixels - gray)
    pixels = mean + (1 + contrast) * (pixels - mean)
    return jnp.clip(pixels * (1 + brightness), 0, 1)


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """The transform from uint8 clips to the input of a backbone: `crop`, followed by `compute_channels`.

    Attributes:
        kind: The value of `clip.input`. `rgb` divides the pixels by 255. `motion` then subtracts their temporal mean,
            and `kinetics` standardizes them as torchvision does. `flow` is `compute_flow_channels`. `region_flow` is
            `compute_region_flow_channels` of the moving region. Both flow kinds also accept grayscale clips.
        dtype: The dtype that the backbone computes in. The preprocessing itself is always float32.
        color_jitter: The `strength` of `jitter_color`.
        gray_rate: The probability of converting an example to grayscale.
        region_size: The side, in pixels, to which `region_flow` resizes the moving region.
    """

    kind: str
    dtype: DTypeLike = jnp.float32
    color_jitter: float = 0.0
    gray_rate: float = 0.0
    region_size: int = 0

    def __call__(self, clips: jax.Array, key: jax.Array | None = None, grid: jax.Array | None = None) -> jax.Array:
        """Maps uint8 `clips` [N, ..., T, H, W, C] to the backbone's float32 input. `key` and `grid` augment it."""
        return self.compute_channels(self.crop(clips, grid), key)

    def crop(self, clips: jax.Array, grid: jax.Array | None = None) -> jax.Array:
        """Crops, resizes and flips clips.

        Args:
            clips: uint8 frames [N, ..., T, H, W, C].
            grid: Row and column positions [N, 2, size], or None for no augmentation. They are fractions of the moving
                region for `region_flow`, and pixels for the other kinds.

        Returns:
            Float32 frames in [0, 1]. For `region_flow` they have a single channel.
        """
        if self.kind == "region_flow":
            gray = prevent_cpu_fusion(to_gray(clips.astype(jnp.float32))[..., 0] / 255)
            return crop_to_positions(gray, locate_motion(gray, self.region_size, grid))[..., None]
        pixels = clips.astype(jnp.float32) if grid is None else resample_clips(clips, grid)
        return pixels / 255

    def compute_channels(self, pixels: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """Maps the result of `crop` to the backbone's input. Colors are jittered only if `key` is given."""
        if key is not None and (self.color_jitter or self.gray_rate):
            pixels = jitter_color(key, pixels, self.color_jitter, self.gray_rate)
        match self.kind:
            case "motion":
                return subtract_temporal_mean(pixels)
            case "kinetics":
                return (pixels - jnp.array(_KINETICS_MEAN)) / jnp.array(_KINETICS_STD)
            case "flow":
                return compute_flow_channels(pixels)
            case "region_flow":
                return compute_region_flow_channels(pixels)
            case _:
                return pixels

    def to_frame_set_input(self, x: jax.Array) -> jax.Array:
        """Converts a snippet's input, split into m frame-sets as [..., m, L, H, W, 3], to the input of each frame-set.

        The `motion` input is centered again within each frame-set, unless L is 1, which would make it all zeros.
        """
        frames_per_set = x.shape[-4]
        return subtract_temporal_mean(x) if self.kind == "motion" and frames_per_set > 1 else x

    def has_motion[Array: (jax.Array, np.ndarray)](self, clips: Array) -> Array:
        """Returns [...] whether any pixel of uint8 `clips` [..., T, H, W, C] varies by more than compression noise."""
        temporal_max = clips.max(-4)
        max_change = (temporal_max - clips.min(-4)).mean(-1).max((-2, -1))
        if self.kind != "region_flow":
            return max_change > _MOTION_THRESHOLD
        # This input normalizes exposure, so in a dark clip the threshold is a quarter of the brightness.
        brightness = temporal_max.mean((-3, -2, -1))
        return max_change > (brightness / 4).clip(_DARK_MOTION_THRESHOLD, _MOTION_THRESHOLD)
