"""Value types that describe decoded frames, network input clips and video segments."""

import dataclasses
from typing import NamedTuple


@dataclasses.dataclass(frozen=True)
class FrameFormat:
    """The frame rate and size at which a video is decoded. The default is every frame, upright, at its stored size.

    Attributes:
        frame_rate: Frames per second, or 0 to keep every frame.
        short_side: The length of the shorter side in pixels, or 0 to keep the size.
        squash_width: If not 0, frames are resized to `short_side` x `squash_width`, ignoring their aspect ratio.
    """

    frame_rate: float = 0.0
    short_side: int = 0
    squash_width: int = 0


@dataclasses.dataclass(frozen=True)
class ClipFormat:
    """A backbone's input clip. The fields are the keys of a config's `clip` section.

    Attributes:
        frames: The number of consecutive frames in a clip.
        size: The side of the square crop in pixels.
        input: The representation that the network receives, such as "rgb" or "flow".
        frame_rate: As in `FrameFormat`.
        short_side: As in `FrameFormat`.
        squash_width: As in `FrameFormat`.
    """

    frames: int
    size: int
    input: str
    frame_rate: float
    short_side: int
    squash_width: int

    @property
    def is_motion_only(self) -> bool:
        """Whether the network receives only motion, so that a static clip carries no information."""
        return self.input in ("motion", "flow", "region_flow")

    @property
    def crops_to_motion(self) -> bool:
        """Whether the device crops each clip to its moving region. Such a clip always keeps its recorded speed."""
        return self.input == "region_flow"

    @property
    def frame_format(self) -> FrameFormat:
        """The format in which the clip's frames are decoded."""
        return FrameFormat(float(self.frame_rate), self.short_side, self.squash_width)


class Segment(NamedTuple):
    """A contiguous piece of a video that is encoded as a unit.

    Attributes:
        segment_index: Its position in the video, or the index of the time range that requested it.
        start: Its start time in seconds.
        end: Its end time in seconds.
        frame_count: Its length in frames, at the sampling spec's frame rate.
        tile_count: The number of spatial tiles into which its frames are split.
    """

    segment_index: int
    start: float
    end: float
    frame_count: int
    tile_count: int = 1
