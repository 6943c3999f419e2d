"""Array operations for encoders that are built on other encoders."""

import itertools
from collections.abc import Sequence

import numpy as np

from tcgl_jax.encoders.base import ClipSelection, Encoder
from tcgl_jax.features.segment_features import SegmentFeatures


def get_member_columns(encoder: Encoder) -> list[slice]:
    """Returns the columns of each member in an ensemble's embedding. Any other encoder is its own only member."""
    member_dimensions = [member.dimensions for member in encoder.members or [encoder]]
    boundaries = itertools.accumulate(member_dimensions, initial=0)
    return [slice(start, stop) for start, stop in itertools.pairwise(boundaries)]


def pad_columns(vectors: np.ndarray, columns: slice, dimensions: int) -> np.ndarray:
    """Returns a float32 array [..., dimensions] that has `vectors` in `columns`, and zeros elsewhere."""
    padded_vectors = np.zeros((*vectors.shape[:-1], dimensions), np.float32)
    padded_vectors[..., columns] = vectors
    return padded_vectors


def compute_timelines(encoder: Encoder, tiles: Sequence[SegmentFeatures], clip_selection: ClipSelection) -> np.ndarray:
    """Returns the features of each tile over time.

    Args:
        encoder: The encoder that extracted the features.
        tiles: The result of `SegmentFeatures.split_tiles`.
        clip_selection: The selection that they were extracted with. If it asks for segments, a step is a TARN segment.

    Returns:
        An array [tiles, steps, D].
    """
    if max_segments := clip_selection.max_segments:
        return np.stack([encoder.to_segment_features(tile.features, max_segments).mean(1) for tile in tiles])
    return np.stack([tile.get_timeline() for tile in tiles])
