"""Converts a decoded frame for display: deinterlaces, composites alpha, scales, converts to RGB and rotates."""

from fractions import Fraction
from typing import NamedTuple

import av
import av.filter
import numpy as np
from av.sidedata.sidedata import SideDataContainer

from tcgl_jax.data_pipelines.video.color_conversion import convert_to_rgb
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.data_pipelines.video.in_memory import VideoSource
from tcgl_jax.data_pipelines.video.transparency import composite_frame
from tcgl_jax.errors import UnreadableVideoError

MAX_ASPECT_RATIO = 16


class Orientation(NamedTuple):
    """One of the eight combinations of a right-angle rotation and a mirroring.

    Attributes:
        is_transposed: Whether rows and columns are swapped first.
        row_step: -1 to then flip vertically, otherwise 1.
        column_step: -1 to then flip horizontally, otherwise 1.
    """

    is_transposed: bool = False
    row_step: int = 1
    column_step: int = 1

    @classmethod
    def from_frame(cls, frame: av.VideoFrame) -> "Orientation":
        """Returns the orientation in the display matrix of `frame`, or the identity if it has none."""
        # `frame.side_data` would create a reference cycle that keeps the frame in memory.
        matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
        if matrix is None:
            return cls()
        # The matrix maps the point (x, y) to (ax + cy, bx + dy).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        is_transposed = abs(b) + abs(c) > abs(a) + abs(d)
        row_factor, column_factor = (b, c) if is_transposed else (d, a)
        return cls(is_transposed, row_step=-1 if row_factor < 0 else 1, column_step=-1 if column_factor < 0 else 1)

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """Returns a view of `pixels [H, W, ...]` in this orientation."""
        if self.is_transposed:
            pixels = pixels.swapaxes(0, 1)
        return pixels[:: self.row_step, :: self.column_step]


def _extract_top_field(frame: av.VideoFrame) -> av.VideoFrame:
    """Deinterlaces `frame` by keeping every other line. Half the lines still exceed a network's input resolution."""
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add_buffer(None, frame.width, frame.height, frame.format, time_base=Fraction(1))
    graph.link_nodes(source, graph.add("field", "top"), graph.add("buffersink")).configure()
    graph.vpush(frame)
    return graph.vpull()


class FrameConverter:
    """Converts every frame of a video to RGB, with the size and orientation that its first frame defines.

    Args:
        source: The video, for error messages.
        first_frame: Frame 0 of the video.
        pixel_aspect_ratio: The displayed width of one pixel divided by its height.
        frame_format: The requested output size.

    Attributes:
        bytes_per_frame: The size of one converted frame.

    Raises:
        UnreadableVideoError: If the displayed aspect ratio exceeds `MAX_ASPECT_RATIO`.
    """

    def __init__(
        self, source: VideoSource, first_frame: av.VideoFrame, pixel_aspect_ratio: float, frame_format: FrameFormat
    ) -> None:
        self._source = source
        self._orientation = Orientation.from_frame(first_frame)
        # Frames are scaled before they are rotated, so all sizes here are before rotation.
        display_height, display_width = first_frame.height, first_frame.width * pixel_aspect_ratio
        short_side, long_side = sorted((display_height, display_width))
        if long_side > MAX_ASPECT_RATIO * short_side:
            raise UnreadableVideoError(source, f"one side is over {MAX_ASPECT_RATIO} times the other")
        if frame_format.squash_width:
            self._height, self._width = frame_format.short_side, frame_format.squash_width
            if self._orientation.is_transposed:
                self._height, self._width = self._width, self._height
        elif frame_format.short_side:
            scale = frame_format.short_side / short_side
            self._height, self._width = round(display_height * scale), round(display_width * scale)
        else:
            self._height, self._width = first_frame.height, first_frame.width
        self.bytes_per_frame = 3 * self._height * self._width

    def __call__(self, frame: av.VideoFrame) -> np.ndarray:
        """Returns `frame` as uint8 RGB `[H, W, 3]`, or raises `UnreadableVideoError` if FFmpeg cannot convert it."""
        try:
            progressive_frame = _extract_top_field(frame) if frame.interlaced_frame else frame
            rgb = convert_to_rgb(composite_frame(progressive_frame), self._width, self._height)
            return self._orientation.apply(rgb)
        except (av.FFmpegError, ValueError) as error:
            raise UnreadableVideoError(self._source, f"its {frame.format.name} pixels cannot be converted") from error
