"""The features of one segment of a video."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tcgl_jax.data_pipelines.video.formats import Segment
from tcgl_jax.utils.arrays import resample_rows

# Named arrays whose first axis is the clip. "features" is [clips, steps, D], where a step is a frame or a whole clip.
# An encoder may add other outputs that it needs later, such as X-CLIP's "context".
type EncoderOutputs = dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class SegmentFeatures:
    """An encoder's outputs for one segment of a video.

    Attributes:
        segment: The segment's time range, frame count and tile count.
        features: [clips, steps, D]. The clips of each tile are contiguous.
        load_outputs: Returns all encoder outputs. They load lazily, because they are too large to hold for every video.
        is_newly_encoded: Whether the features came from the network, rather than from the cache.
    """

    segment: Segment
    features: np.ndarray
    load_outputs: Callable[[], EncoderOutputs]
    is_newly_encoded: bool = False

    @property
    def embedding(self) -> np.ndarray:
        """The mean of `features` over clips and steps, [D]."""
        return self.features.mean((0, 1))

    def get_timeline(self, step_count: int = 0) -> np.ndarray:
        """Returns the features over time, averaged over tiles.

        Args:
            step_count: The number of equal intervals to average over. 0 keeps every step of every clip.

        Returns:
            An array [step_count, D].
        """
        timeline = self.features.reshape(self.segment.tile_count, -1, self.features.shape[-1]).mean(0)
        return resample_rows(timeline, step_count or len(timeline))

    def split_tiles(self) -> list["SegmentFeatures"]:
        """Returns one single-tile instance for each spatial tile of a wide or tall video."""
        tile_count = self.segment.tile_count
        if tile_count == 1:
            return [self]

        def load_tile_outputs(tile_index: int) -> EncoderOutputs:
            outputs = self.load_outputs()
            return {name: np.split(np.asarray(array), tile_count)[tile_index] for name, array in outputs.items()}

        segment = self.segment._replace(tile_count=1)
        return [
            SegmentFeatures(segment, features, functools.partial(load_tile_outputs, tile_index), self.is_newly_encoded)
            for tile_index, features in enumerate(np.split(self.features, tile_count))
        ]
