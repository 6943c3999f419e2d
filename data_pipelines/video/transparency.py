"""Composites frames that have an alpha channel over an opaque background."""

import av
import numpy as np
from PIL import Image

from tcgl_jax.data_pipelines.video.color_conversion import convert_to_rgb

# Mid-gray, so that both black and white foregrounds stay visible.
BACKGROUND_RGB = (128, 128, 128)


def supports_alpha(pixel_format: av.VideoFormat) -> bool:
    """Returns whether `pixel_format` has an alpha component or a palette, whose entries may be transparent."""
    return pixel_format.has_palette or any(component.is_alpha for component in pixel_format.components)


def extract_alpha(frame: av.VideoFrame) -> np.ndarray | None:
    """Returns the uint8 alpha channel `[H, W]`, or None if `frame` is opaque."""
    if not supports_alpha(frame.format):
        return None
    # FFmpeg's scaler rejects some color matrices, and the matrix does not affect alpha.
    rgba = frame.reformat(format="rgba", src_colorspace="DEFAULT", threads=1).to_ndarray()
    alpha = rgba[..., 3]
    # Screen captures and 32-bit bitmaps leave the fourth byte at 0 as padding.
    is_padding = frame.format.name == "bgra" and not alpha.any() and (rgba != rgba[0, 0]).any()
    return None if is_padding or alpha.min() == 255 else alpha


def composite_frame(frame: av.VideoFrame) -> av.VideoFrame:
    """Returns `frame` over `BACKGROUND_RGB` at full size, so that scaling cannot mix in transparent pixels' colors."""
    alpha = extract_alpha(frame)
    if alpha is None:
        return frame
    image = Image.new("RGB", (frame.width, frame.height), BACKGROUND_RGB)
    image.paste(Image.fromarray(convert_to_rgb(frame, frame.width, frame.height)), mask=Image.fromarray(alpha))
    return av.VideoFrame.from_ndarray(np.asarray(image), "rgb24")
