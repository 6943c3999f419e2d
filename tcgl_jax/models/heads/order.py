"""Adaptive snippet order prediction (Eq. 7 to 9), and boundary matching as an additional cue to the order.

Shapes: a tuple has n shuffled snippets, and a snippet has m frame-sets.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from tcgl_jax.losses.contrastive import l2_normalize
from tcgl_jax.losses.order import enumerate_orders

_BOUNDARY_CHANNELS = 16
_BOUNDARY_LOGIT_SCALE = 30.0  # Cosine similarities span too small a range to serve as logits.
_VARIANCE_EPSILON = 1e-6


def get_chance_order_accuracy(snippet_count: int, given_graph: bool) -> float:
    """Returns the order accuracy that can be reached with features that are pure noise.

    Args:
        snippet_count: The number of snippets in a tuple.
        given_graph: Whether the head reads the output of the inter-snippet graph. Its edges follow the true order, so
            they reveal that order up to its direction.

    Returns:
        An accuracy from 0 to 1.
    """
    return 0.5 if given_graph else 1 / math.factorial(snippet_count)


def standardize_tuple(features: jax.Array) -> jax.Array:
    """Subtracts from `features` [..., n, F] their mean over the n snippets, and scales each tuple to unit variance.

    The operation is permutation equivariant, so it reveals nothing about the order.
    """
    deviations = features - features.mean(-2, keepdims=True)
    return deviations * jax.lax.rsqrt(jnp.mean(deviations**2, (-2, -1), keepdims=True) + _VARIANCE_EPSILON)


def compute_boundary_logits(similarities: jax.Array) -> jax.Array:
    """Scores each order by the boundary similarities of the snippets that it makes consecutive.

    Args:
        similarities: The output of `BoundaryMatcher`, [..., n, n].

    Returns:
        Logits [..., n!] over the orders in `enumerate_orders(n)`.
    """
    orders = enumerate_orders(similarities.shape[-1])
    is_successor = orders[:, None, :] - orders[:, :, None] == 1  # [c, i, j]: in order c, snippet j follows snippet i.
    return _BOUNDARY_LOGIT_SCALE * jnp.einsum("...ij,cij->...c", similarities, is_successor.astype(np.float32))


class BoundaryMatcher(nn.Module):
    """Compares the end of each snippet with the start of each other one. The config calls these similarities joins.

    It compares feature maps cell by cell, because pooled features have no spatial information. It is permutation
    equivariant, so it does not leak the order. It is not part of the paper.
    """

    @nn.compact
    def __call__(self, frame_set_maps: jax.Array) -> jax.Array:
        """Computes the boundary similarities of each tuple.

        Args:
            frame_set_maps: The feature map of each frame-set, [..., n, m, h, w, channels].

        Returns:
            Cosine similarities [..., n, n]. Entry (i, j) compares the last frame-set of snippet i with the first
            frame-set of snippet j.
        """

        def embed_frame_set(index: int, name: str) -> jax.Array:
            cells = nn.Dense(_BOUNDARY_CHANNELS, name=name)(frame_set_maps[..., index, :, :, :])
            return l2_normalize(cells.reshape(*cells.shape[:-3], -1))

        return jnp.einsum("...if,...jf->...ij", embed_frame_set(-1, "end"), embed_frame_set(0, "start"))


class AdaptiveOrderHead(nn.Module):
    """Recalibrates the snippet features with a gate that is computed from all of them, and classifies their order.

    Attributes:
        dropout: The dropout rate of the hidden layer.
        use_gate: Whether to apply Eq. 7 to 9. Otherwise the features are only concatenated.
    """

    dropout: float
    use_gate: bool = True

    @nn.compact
    def __call__(self, features: jax.Array, train: bool) -> jax.Array:
        """Maps the `features` [..., n, c] of shuffled snippets to logits [..., n!] over `enumerate_orders(n)`."""
        *batch_shape, snippet_count, channel_count = features.shape
        concatenated_shape = (*batch_shape, snippet_count * channel_count)
        if self.use_gate:
            joint = nn.Dense(channel_count // 2, name="joint")(features.reshape(concatenated_shape))  # Z in Eq. 7
            excitation = nn.Dense(channel_count, name="excitation")(joint)  # E in Eq. 8
            features = nn.relu(excitation)[..., None, :] * features  # Eq. 9
        hidden = nn.relu(nn.Dense(channel_count, name="hidden")(features.reshape(concatenated_shape)))
        hidden = nn.Dropout(self.dropout, deterministic=not train)(hidden)
        return nn.Dense(math.factorial(snippet_count), name="logits")(hidden)
