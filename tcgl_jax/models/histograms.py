"""A parameter-free clip descriptor, from orientation histograms of optical flow, edges and color.

Shapes: N clips, each with T time steps of two frames, on a grid of 8x8 cells. A cell has one histogram of 8 orientation
bins for each vector field in `_MIRRORED_BINS`. A channel is one bin of one field.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from tcgl_jax.models.preprocessing.motion_region import compute_moments
from tcgl_jax.models.preprocessing.pyramid_flow import (
    compute_pyramid_flow,
    estimate_camera_motion,
    normalize_contrast,
    normalize_exposure,
)
from tcgl_jax.models.preprocessing.resampling import resize_square
from tcgl_jax.models.preprocessing.transforms import to_gray
from tcgl_jax.ops.cpu.fusion_barrier import prevent_cpu_fusion

_MAX_FRAME_SIZE = 64
_MAX_FIELD_SIZE = 32
_CELLS_PER_SIDE = 8
_BIN_COUNT = 8

# The permutations of the orientation bins that leave a vector unchanged, negate its x or negate its y.
_IDENTITY = np.arange(_BIN_COUNT)
_NEGATE_X = (_BIN_COUNT // 2 - _IDENTITY) % _BIN_COUNT
_NEGATE_Y = -_IDENTITY % _BIN_COUNT
# Each field in channel order, and the permutation that a left-right mirror applies to its bins.
_MIRRORED_BINS = {
    "flow": _NEGATE_X,
    "gradient_of_u": _NEGATE_Y,
    "gradient_of_v": _NEGATE_X,
    "acceleration": _NEGATE_X,
    "moving_edges": _NEGATE_Y,
    "edges": _NEGATE_Y,
    "color": _IDENTITY,
}
_MIRRORED_CHANNELS = np.concatenate([_BIN_COUNT * field + bins for field, bins in enumerate(_MIRRORED_BINS.values())])
_MOTION_FIELD_COUNT = 5
_MOTION_CHANNELS = np.arange(_MOTION_FIELD_COUNT * _BIN_COUNT)
_EDGE_CHANNELS = len(_MOTION_CHANNELS) + np.arange(_BIN_COUNT)
_COLOR_CHANNELS = _EDGE_CHANNELS + _BIN_COUNT

# Smaller magnitudes are treated as noise.
_MIN_SPEED = 0.15
_MIN_FLOW_GRADIENT = 0.03
_MIN_ACCELERATION = 0.1
_BRIGHTNESS_OFFSET = 8  # In levels out of 255. It bounds the chroma of a nearly black clip.

# The centers and the width of the Gaussian pooling regions, in standard deviations of the position of the motion.
_REGION_OFFSETS = np.array([-1.3, -0.43, 0.43, 1.3], np.float32)
_REGION_SIGMA = 0.4
_POSITION_VARIANCE_OFFSET = 0.2  # In squared cells. It keeps the regions apart if only one cell moves.

_MAX_SPEED_FIELD_SIZE = 16
_LOG_SPEED_BIN_CENTERS = np.linspace(-1.5, 2, _BIN_COUNT, dtype=np.float32)
_LOG_SPEED_BIN_WIDTH = 0.5

# The L2 norm to which each block of the descriptor is scaled.
_BLOCK_WEIGHTS = {
    "dynamics": 1.0,
    "texture": 0.7,
    "variation": 1.4,
    "mean_motion": 0.9,
    "mean_edges": 0.8,
    "mean_color": 0.25,
    "speed": 0.3,
    "camera": 0.2,
}


def _bin_orientations(x: jax.Array, y: jax.Array, weights: jax.Array) -> jax.Array:
    """Softly bins the vector field (`x`, `y`) [..., S, S] by direction, giving [..., bins, cells, cells]."""
    inverse_length = jax.lax.rsqrt(x * x + y * y + 1e-8)
    fields = prevent_cpu_fusion((x * inverse_length, y * inverse_length, weights))
    unit_x, unit_y, weights = (field[..., None, :, :] for field in fields)
    bin_angles = (2 * np.pi * np.arange(_BIN_COUNT) / _BIN_COUNT).astype(np.float32)[:, None, None]
    cosines = unit_x * np.cos(bin_angles) + unit_y * np.sin(bin_angles)
    return resize_square(jnp.maximum(cosines, 0) ** 4 * weights, _CELLS_PER_SIDE)


def _bin_vectors(x: jax.Array, y: jax.Array, threshold: float) -> jax.Array:
    """Returns `_bin_orientations`, weighted by how far each vector's length exceeds `threshold`."""
    return _bin_orientations(x, y, jnp.maximum(jnp.sqrt(x * x + y * y) - threshold, 0))


def _compute_spatial_gradient(field: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the derivatives of `field` [..., S, S] along x and along y."""
    dx, dy = jnp.gradient(field, axis=(-1, -2))
    return dx, dy


def _bin_chroma(clips: jax.Array) -> jax.Array:
    """Bins each cell of uint8 `clips` [N, T, H, W, 3] by hue, in an opponent color space relative to the brightness."""
    red, green, blue = resize_square(jnp.moveaxis(clips, -1, 0).astype(jnp.float32), _CELLS_PER_SIDE)
    brightness = ((red + green + blue) / 3).mean((1, 2, 3), keepdims=True) + _BRIGHTNESS_OFFSET
    return _bin_vectors((red - green) / brightness, ((red + green) / 2 - blue) / brightness, threshold=0)


def _compute_cell_histograms(clips: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns histograms [N, T, 8, 8, fields, bins], speeds [N, T, S, S] and the camera's histogram [N, bins]."""
    frame_size = min(_MAX_FRAME_SIZE, *clips.shape[2:4])
    field_size = min(_MAX_FIELD_SIZE, frame_size)
    if clips.shape[1] % 2:
        clips = jnp.concatenate([clips, clips[:, -1:]], 1)
    frames = normalize_exposure(resize_square(to_gray(clips.astype(jnp.float32))[..., 0] / 255, frame_size))

    u, v = compute_pyramid_flow(frames, field_size)
    camera_u, camera_v = estimate_camera_motion(u, v)
    u, v = u - camera_u, v - camera_v
    # A time step has two flow fields. Their difference is its acceleration, and their mean is its flow.
    acceleration = u[:, 1::2] - u[:, ::2], v[:, 1::2] - v[:, ::2]
    u, v = prevent_cpu_fusion(((u[:, 1::2] + u[:, ::2]) / 2, (v[:, 1::2] + v[:, ::2]) / 2))
    speeds = jnp.sqrt(u * u + v * v)

    dx, dy = _compute_spatial_gradient(resize_square(normalize_contrast(frames[:, ::2]), field_size))
    edge_strength = jnp.sqrt(dx * dx + dy * dy)
    edge_direction = dx * dx - dy * dy, 2 * dx * dy  # The doubled angle does not depend on which side is brighter.

    field_histograms = [
        _bin_vectors(u, v, _MIN_SPEED),
        _bin_vectors(*_compute_spatial_gradient(u), _MIN_FLOW_GRADIENT),
        _bin_vectors(*_compute_spatial_gradient(v), _MIN_FLOW_GRADIENT),
        _bin_vectors(*acceleration, _MIN_ACCELERATION),
        _bin_orientations(*edge_direction, edge_strength * jnp.clip(speeds - _MIN_SPEED, 0, 1)),
        _bin_orientations(*edge_direction, edge_strength),
        _bin_chroma(clips[:, ::2]),
    ]
    histograms = prevent_cpu_fusion(jnp.stack(field_histograms, 2).transpose(0, 1, 4, 5, 2, 3))
    camera_histogram = _bin_vectors(camera_u, camera_v, _MIN_SPEED).mean((1, 3, 4))
    return histograms, speeds, camera_histogram


def _normalize_cells(histograms: jax.Array, speed_exponent: float, epsilon: float) -> jax.Array:
    """Returns the motion fields' normalized histograms [N, T, cells, channels], weighted by each cell's speed."""
    histograms = histograms[..., :_MOTION_FIELD_COUNT, :]
    totals = histograms.sum(-1, keepdims=True)
    flow_totals = totals[..., :1, :]
    # The square root is the Hellinger normalization, and the offset roughly centers its values.
    cells = (jnp.sqrt(histograms / (totals + epsilon)) - 0.25) * flow_totals**speed_exponent
    return cells.reshape(*cells.shape[:2], _CELLS_PER_SIDE**2, -1)


def _correlate_over_time(cells: jax.Array, lag: int) -> jax.Array:
    """Returns the signed square root of each channel's product with each channel `lag` steps earlier, [N, C, C].

    The matrix is not symmetric, so it records the order of movements.
    """
    step_count = cells.shape[1]
    lag = min(lag, step_count - 1)
    products = jnp.einsum("ntpc,ntpd->ncd", cells[:, lag:], cells[:, : step_count - lag], precision="highest")
    return products * jax.lax.rsqrt(jnp.abs(products) + 1e-8)


def _pool_around_motion(histograms: jax.Array) -> jax.Array:
    """Pools the cells into 4x4 regions that are centered on and scaled to the motion, [N, T, 4, 4, channels]."""
    flow_histograms = histograms[..., 0, :]
    mean, variance = compute_moments(flow_histograms.sum((1, -1)) + 1e-6)
    inverse_std = jax.lax.rsqrt(variance + _POSITION_VARIANCE_OFFSET)
    cell_offsets = (np.arange(_CELLS_PER_SIDE) - mean[..., None]) * inverse_std[..., None]
    weights = jnp.exp(-0.5 * ((cell_offsets[..., None, :] - _REGION_OFFSETS[:, None]) / _REGION_SIGMA) ** 2)
    row_weights, column_weights = weights[:, 0], weights[:, 1]
    regions = jnp.einsum("nih,nthwfb,njw->ntijfb", row_weights, histograms, column_weights, precision="highest")
    field_totals = regions.mean(1, keepdims=True).sum((2, 3, 5), keepdims=True)
    return jnp.sqrt(regions / (field_totals + 1e-5)).reshape(*regions.shape[:4], -1)


def _bin_speeds(speeds: jax.Array) -> jax.Array:
    """Returns a histogram [N, bins] of the logarithm of `speeds` [N, T, S, S], weighted by their squares."""
    speeds = resize_square(speeds, min(_MAX_SPEED_FIELD_SIZE, speeds.shape[-1])).reshape(len(speeds), 1, -1)
    distances = jnp.abs(jnp.log(speeds + 1e-6) - _LOG_SPEED_BIN_CENTERS[:, None])
    return (jnp.maximum(1 - distances / _LOG_SPEED_BIN_WIDTH, 0) * speeds**2).sum(-1)


def _compute_blocks(clips: jax.Array) -> dict[str, jax.Array]:
    """Returns the unnormalized blocks [N, ...] of the descriptor, in the order of `_BLOCK_WEIGHTS`."""
    histograms, speeds, camera_histogram = _compute_cell_histograms(clips)
    dynamics_cells = _normalize_cells(histograms, speed_exponent=0.5, epsilon=0.02)
    dynamics_cells -= 0.5 * dynamics_cells.mean(1, keepdims=True)
    texture_cells = _normalize_cells(histograms, speed_exponent=0.25, epsilon=0.1)
    regions = _pool_around_motion(histograms)
    mean_regions = regions.mean(1)
    return {
        "dynamics": jnp.stack([_correlate_over_time(dynamics_cells, lag) for lag in (1, 2)], 1),
        "texture": _correlate_over_time(texture_cells, lag=1),
        "variation": regions[..., _MOTION_CHANNELS].std(1),
        "mean_motion": mean_regions[..., _MOTION_CHANNELS],
        "mean_edges": mean_regions[..., _EDGE_CHANNELS],
        "mean_color": mean_regions[..., _COLOR_CHANNELS],
        "speed": jnp.sqrt(_bin_speeds(speeds)),
        "camera": jnp.sqrt(camera_histogram),
    }


def compute_descriptors(clips: jax.Array) -> jax.Array:
    """Maps uint8 RGB `clips` [N, frames, H, W, 3] to float32 descriptors [N, DESCRIPTOR_SIZE]."""
    normalized_blocks = []
    for name, block in _compute_blocks(clips).items():
        block = block.reshape(len(clips), -1)
        # A static camera leaves its block near zero, where a small epsilon would amplify noise.
        epsilon = 0.5 if name == "camera" else 1e-4
        inverse_norm = jax.lax.rsqrt((block * block).sum(-1, keepdims=True) + epsilon)
        normalized_blocks.append(_BLOCK_WEIGHTS[name] * block * inverse_norm)
    return jnp.concatenate(normalized_blocks, -1)


def _get_correlation_permutation(matrix_count: int) -> np.ndarray:
    """Returns the mirror permutation of a block of `matrix_count` results of `_correlate_over_time`."""
    channels = _MIRRORED_CHANNELS[_MOTION_CHANNELS]
    indices = np.arange(matrix_count * len(channels) ** 2).reshape(matrix_count, len(channels), -1)
    return indices[:, channels][..., channels]


def _get_region_permutation(channels: np.ndarray) -> np.ndarray:
    """Returns the mirror permutation of a block that holds the consecutive `channels` of each pooling region."""
    regions_per_side = len(_REGION_OFFSETS)
    indices = np.arange(regions_per_side**2 * len(channels)).reshape(regions_per_side, regions_per_side, -1)
    return indices[:, ::-1, _MIRRORED_CHANNELS[channels] - channels[0]]


@functools.cache
def get_mirror_permutation() -> np.ndarray:
    """Returns the indices with which `descriptors[..., indices]` describes the left-right mirrored clips."""
    block_permutations = {
        "dynamics": _get_correlation_permutation(matrix_count=2),
        "texture": _get_correlation_permutation(matrix_count=1),
        "variation": _get_region_permutation(_MOTION_CHANNELS),
        "mean_motion": _get_region_permutation(_MOTION_CHANNELS),
        "mean_edges": _get_region_permutation(_EDGE_CHANNELS),
        "mean_color": _get_region_permutation(_COLOR_CHANNELS),
        "speed": _IDENTITY,
        "camera": _NEGATE_X,
    }
    permutation = np.empty(0, int)
    for block_permutation in block_permutations.values():
        permutation = np.append(permutation, len(permutation) + block_permutation)
    return permutation


DESCRIPTOR_SIZE = len(get_mirror_permutation())
