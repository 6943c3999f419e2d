"""An in-memory cache of decoded frames. Training on a small collection would otherwise decode each many times."""

import io

import numpy as np
from PIL import Image

from tcgl_jax.data_pipelines.frame_cache.reader import FrameCacheReader
from tcgl_jax.data_pipelines.sampling.clips import Clip

MAX_CACHE_BYTES = 1 << 30


def fits_in_memory(reader: FrameCacheReader, channel_count: int) -> bool:
    """Returns whether all frames of `reader`, decoded to `channel_count` channels, fit in `MAX_CACHE_BYTES`."""
    pixel_count = sum(video.frame_count * video.height * video.width for video in reader.videos.values())
    return channel_count * pixel_count <= MAX_CACHE_BYTES


class DecodedFrameCache:
    """Decodes each prepared frame on first use and keeps it.

    It is thread-safe without a lock, because threads that decode the same frame write the same pixels.

    Args:
        reader: The prepared frames.
        channel_count: 1 for luminance, or 3 for RGB.
    """

    def __init__(self, reader: FrameCacheReader, channel_count: int) -> None:
        self._reader = reader
        self._image_mode = "L" if channel_count == 1 else "RGB"
        self._pixels = {
            path: np.empty((video.frame_count, video.height, video.width, channel_count), np.uint8)
            for path, video in reader.videos.items()
        }
        self._is_decoded = {path: np.zeros(video.frame_count, bool) for path, video in reader.videos.items()}

    def read_clip(self, path: str, first_frame: int, clip: Clip) -> np.ndarray:
        """Reads a cropped clip, and decodes its frames that are not cached yet.

        Args:
            path: A key of the reader's `videos`.
            first_frame: The offset to add to the clip's frame indices.
            clip: The frames and the crop.

        Returns:
            uint8 `[T, crop.height, crop.width, channel_count]`. The crop's flip is not applied.
        """
        pixels, is_decoded = self._pixels[path], self._is_decoded[path]
        frame_indices = first_frame + clip.frame_indices
        missing_indices = frame_indices[~is_decoded[frame_indices]]
        if missing_indices.size:
            for index, jpeg in zip(missing_indices, self._reader.read_jpegs(path, missing_indices), strict=True):
                image = Image.open(io.BytesIO(jpeg), formats=["JPEG"])
                image.draft(self._image_mode, None)  # In mode "L", this skips decoding the chroma.
                pixels[index] = np.atleast_3d(np.asarray(image))
            is_decoded[missing_indices] = True
        top, left, height, width, _ = clip.crop
        return pixels[frame_indices, top : top + height, left : left + width]
