"""Removes letterbox borders, and covers a frame of any aspect ratio with square network inputs."""

from typing import NamedTuple

import numpy as np
from PIL import Image

# A border's pixel values may vary by this much, because of compression.
_MAX_BORDER_VARIATION = 12
# Content narrower than this fraction of the frame is an object on a plain background, so nothing is removed.
_MIN_CONTENT_FRACTION = 0.2

# Aspect ratios are the long side divided by the short side. A frame above the maximum is split into tiles.
_TARGET_ASPECT_RATIO = 1.45
_MAX_ASPECT_RATIO = 1.9
_MAX_TILE_COUNT = 6
# Added before rounding the tile count, to favor more tiles over wider ones.
_TILE_COUNT_BIAS = 0.3
# Tiles are widened to overlap, so that an object at the edge of one is nearly complete in the next.
_TILE_OVERLAP_FACTOR = 1.2
# Below this aspect ratio, a tile's center view is its inscribed square.
_MAX_INSCRIBED_ASPECT_RATIO = 1.36

# A pixel is moving if its value varies by more than this over time.
_MOTION_THRESHOLD = 32
_MIN_MOVING_FRACTION = 0.002
# A close-up's side relative to the moving region, and its bounds relative to the frame.
_CLOSE_UP_MARGIN_FACTOR = 1.2
_MIN_CLOSE_UP_HEIGHT_FRACTION = 0.6
_MAX_CLOSE_UP_WIDTH_FRACTION = 0.6


class _Box(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


def _count_border_lines(min_colors: np.ndarray, max_colors: np.ndarray) -> int:
    """Returns the number of leading lines that all have one color."""
    variation = np.maximum.accumulate(max_colors) - np.minimum.accumulate(min_colors)
    return int(np.count_nonzero(variation.max(-1) <= _MAX_BORDER_VARIATION))


def _find_content_slice(min_colors: np.ndarray, max_colors: np.ndarray) -> slice:
    """Returns the rows or columns between two borders, given each line's minimum and maximum color `[N, 3]`."""
    line_count = len(min_colors)
    start = _count_border_lines(min_colors, max_colors)
    end = line_count - _count_border_lines(min_colors[::-1], max_colors[::-1])
    return slice(start, end) if end - start >= _MIN_CONTENT_FRACTION * line_count else slice(None)


def remove_borders(frames: np.ndarray) -> np.ndarray:
    """Returns a view of uint8 `frames [T, H, W, 3]` without the margins that have one color in all frames."""
    min_colors, max_colors = frames.min(0), frames.max(0)
    rows = _find_content_slice(min_colors.min(1), max_colors.max(1))
    columns = _find_content_slice(min_colors[rows].min(0), max_colors[rows].max(0))
    return frames[:, rows, columns]


def _find_close_up(frames: np.ndarray) -> _Box | None:
    """Returns a square around the motion in landscape `frames`, or None if there is none or it is too widespread."""
    height, width = frames.shape[1:3]
    green = frames[..., 1]
    rows, columns = np.nonzero(green.max(0) - green.min(0) > _MOTION_THRESHOLD)
    if len(rows) < _MIN_MOVING_FRACTION * height * width:
        return None
    top, bottom = np.percentile(rows, (1, 99))
    left, right = np.percentile(columns, (1, 99))
    side = max(_CLOSE_UP_MARGIN_FACTOR * max(bottom - top, right - left), _MIN_CLOSE_UP_HEIGHT_FRACTION * height)
    if side > _MAX_CLOSE_UP_WIDTH_FRACTION * width:
        return None
    side = min(side, height)
    left = np.clip((left + right - side) / 2, 0, width - side)
    top = np.clip((top + bottom - side) / 2, 0, height - side)
    return _Box(int(left), int(top), int(left + side), int(top + side))


def _compute_tile_boxes(frames: np.ndarray) -> list[_Box]:
    """Returns the whole frame, optionally with a close-up, or overlapping tiles if the frame is very elongated."""
    height, width = frames.shape[1:3]
    if height > width:
        transposed_boxes = _compute_tile_boxes(frames.swapaxes(1, 2))
        return [_Box(left=box.top, top=box.left, right=box.bottom, bottom=box.right) for box in transposed_boxes]
    if width <= _MAX_ASPECT_RATIO * height:
        whole_frame = _Box(0, 0, width, height)
        close_up = _find_close_up(frames) if width > _TARGET_ASPECT_RATIO * height else None
        return [whole_frame] if close_up is None else [whole_frame, close_up]
    tile_count = min(_MAX_TILE_COUNT, max(2, round(width / height / _TARGET_ASPECT_RATIO + _TILE_COUNT_BIAS)))
    tile_width = int(_TILE_OVERLAP_FACTOR * width / tile_count)
    left_edges = np.linspace(0, width - tile_width, tile_count).astype(int).tolist()
    return [_Box(left, 0, left + tile_width, height) for left in left_edges]


def _get_center_square(box: _Box) -> _Box:
    """Returns a centered square. For an elongated `box` it covers 3/4 of the long side, and so extends past the box."""
    short_side, long_side = sorted((box.right - box.left, box.bottom - box.top))
    side = short_side if long_side < _MAX_INSCRIBED_ASPECT_RATIO * short_side else 3 * long_side // 4
    left = (box.left + box.right - side) // 2
    top = (box.top + box.bottom - side) // 2
    return _Box(left, top, left + side, top + side)


def _crop_and_resize(images: list[Image.Image], box: _Box, size: int) -> list[Image.Image]:
    """Any part of `box` that is outside the image is black."""
    return [image.crop(box).resize((size, size), Image.Resampling.BILINEAR) for image in images]


def split_into_tiles(clips: np.ndarray, size: int) -> np.ndarray:
    """Removes borders and extracts both views of every tile, as `TiledSamplingSpec` describes.

    Args:
        clips: uint8 `[clips, T, H, W, 3]`.
        size: The side of the output frames.

    Returns:
        uint8 `[tiles, clips, T + T // 2, size, size, 3]`.
    """
    frames = remove_borders(clips.reshape(-1, *clips.shape[2:]))
    images_per_clip = [list(map(Image.fromarray, clip)) for clip in np.split(frames, len(clips))]
    tiles = []
    for box in _compute_tile_boxes(frames):
        tile_clips = []
        for images in images_per_clip:
            center_views = _crop_and_resize(images, _get_center_square(box), size)
            full_views = _crop_and_resize(images[1::2], box, size)
            tile_clips.append(center_views + full_views)
        tiles.append(tile_clips)
    return np.array(tiles)
