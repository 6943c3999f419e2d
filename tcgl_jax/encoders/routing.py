"""Query routing: which part of an index's encoder embeds a query, and which columns of the index it is compared to."""

import dataclasses

import numpy as np

from tcgl_jax.encoders.adapted import TEXT_FEATURE_NORM, AdaptedEncoder
from tcgl_jax.encoders.base import Encoder
from tcgl_jax.encoders.calibration import Calibration, QueryKind
from tcgl_jax.encoders.composition import get_member_columns, pad_columns
from tcgl_jax.encoders.text import find_text_members


@dataclasses.dataclass(frozen=True)
class QueryRoute:
    """The encoder that embeds a query, and the position of its embedding within the index's.

    Attributes:
        encoder: The index's encoder, or one that it is built on.
        columns: The columns of an indexed vector that hold `encoder`'s embedding.
        index_dimensions: The length of an indexed vector.
        scale: The reciprocal of the norm that `columns` have in a unit-length indexed vector.
    """

    encoder: Encoder
    columns: slice
    index_dimensions: int
    scale: float

    @classmethod
    def from_encoder(cls, encoder: Encoder) -> "QueryRoute":
        """Returns the route on which `encoder` embeds the query itself."""
        return cls(encoder, slice(0, encoder.dimensions), encoder.dimensions, 1.0)

    def to_query_vector(self, embedding: np.ndarray) -> np.ndarray:
        """Converts a query's embedding to the space of the index.

        Args:
            embedding: An embedding from `encoder`, [encoder.dimensions].

        Returns:
            A vector [index_dimensions] whose dot product with an indexed vector is the cosine similarity in `columns`.
        """
        unit_vector = self.encoder.normalize_embeddings(embedding)
        return pad_columns(unit_vector, self.columns, self.index_dimensions) * self.scale


def _nest_route(child_route: QueryRoute, parent: Encoder, column_offset: int, scale: float) -> QueryRoute:
    """Returns `child_route` within `parent`, whose embedding has the child's from `column_offset` on."""
    columns = slice(column_offset + child_route.columns.start, column_offset + child_route.columns.stop)
    return QueryRoute(child_route.encoder, columns, parent.dimensions, child_route.scale * scale)


def _nest_member_route(member_route: QueryRoute, ensemble: Encoder, member: Encoder) -> QueryRoute:
    columns = get_member_columns(ensemble)[ensemble.members.index(member)]
    return _nest_route(member_route, ensemble, columns.start, scale=len(ensemble.members) ** 0.5)


def _select_member(ensemble: Encoder, kind: QueryKind) -> Encoder | None:
    if kind == "text" and ensemble.supports_text:
        return find_text_members(ensemble)[0]
    if not all(member.search_profile.preferred_queries for member in ensemble.members):
        return None
    return next((member for member in ensemble.members if kind in member.search_profile.preferred_queries), None)


def route_query(encoder: Encoder, kind: QueryKind) -> QueryRoute:
    """Selects the encoder that embeds a query against an index.

    An ensemble routes text to its first text member. It routes another query to a member that prefers that kind, but
    only if every member has preferred queries. An adapted encoder routes text, and images if its text member prefers
    them, to that member's unadapted columns. In all other cases the index's encoder embeds the query itself.

    Args:
        encoder: The index's encoder.
        kind: The kind of query.

    Returns:
        The route. For a text query, its encoder supports text if `encoder` does.
    """
    if encoder.members:
        if member := _select_member(encoder, kind):
            return _nest_member_route(route_query(member, kind), encoder, member)
    elif isinstance(encoder, AdaptedEncoder) and encoder.text_member:
        member = encoder.text_member
        if kind == "text" or (kind == "image" and kind in member.search_profile.preferred_queries):
            scale = (1 + TEXT_FEATURE_NORM**-2) ** 0.5
            return _nest_route(route_query(member, kind), encoder, encoder.base.dimensions, scale)
    return QueryRoute.from_encoder(encoder)


def route_to_member(ensemble: Encoder, member: Encoder) -> QueryRoute:
    """Returns the route for an embedding from `member`, which is one of `ensemble.members`."""
    return _nest_member_route(QueryRoute.from_encoder(member), ensemble, member)


def get_calibration(encoder: Encoder, kind: QueryKind) -> Calibration | None:
    """Returns `encoder`'s calibration for queries of `kind`, or None if the score is the cosine similarity itself."""
    return encoder.search_profile.calibrations.get(kind)
