"""The JPEG encoding of the frame cache."""

import io

import numpy as np
from PIL import Image

_QUALITY = 90
# Smaller frames lose too much color detail to chroma subsampling.
_MIN_SIDE_FOR_SUBSAMPLING = 100


def encode_jpeg(pixels: np.ndarray) -> bytes:
    """Encodes uint8 RGB `pixels [H, W, 3]` as the frame cache stores them."""
    subsampling = "4:2:0" if min(pixels.shape[:2]) >= _MIN_SIDE_FOR_SUBSAMPLING else "4:4:4"
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=_QUALITY, subsampling=subsampling)
    return buffer.getvalue()


def apply_jpeg_compression(pixels: np.ndarray) -> np.ndarray:
    """Encodes and decodes a frame, to reproduce what training and evaluation read from the frame cache.

    The difference matters: in a video with little motion, compression noise is a large part of a motion input.

    Args:
        pixels: uint8 RGB `[H, W, 3]`.

    Returns:
        uint8 RGB `[H, W, 3]`.
    """
    return np.asarray(Image.open(io.BytesIO(encode_jpeg(pixels))))
