"""How an encoder performs in search: the calibration of its cosine similarities, and the queries that it is best at."""

import dataclasses
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

# An "example" is a labeled video of a class in few-shot classification.
QueryKind = Literal["text", "video", "image", "example"]

GOOD_MATCH_SCORE = 0.5


class Calibration(NamedTuple):
    """A logistic function from cosine similarity to a score in [0, 1] that is comparable across queries.

    Attributes:
        midpoint: The cosine similarity that scores `GOOD_MATCH_SCORE`.
        width: The increase in cosine similarity that multiplies the odds by e.
    """

    midpoint: float
    width: float

    def __call__(self, cosine: float) -> float:
        """Returns the score of the cosine similarity `cosine`."""
        return float(0.5 + 0.5 * np.tanh((cosine - self.midpoint) / self.width / 2))


@dataclasses.dataclass(frozen=True)
class SearchProfile:
    """Measured properties of an encoder's embeddings. The defaults suit an encoder that has not been measured.

    Attributes:
        calibrations: By query kind. For a kind that has none, the score is the cosine similarity itself.
        preferred_queries: The query kinds that an ensemble routes to this member. See `routing.route_query`.
        adapter_weight: The relative weight of this member's features in the input of an adapter.
        has_reliable_neighbors: Whether a video's nearest neighbors are nearly always of its own class.
    """

    calibrations: Mapping[QueryKind, Calibration] = dataclasses.field(default_factory=dict)
    preferred_queries: tuple[QueryKind, ...] = ()
    adapter_weight: float = 0.5
    has_reliable_neighbors: bool = False
