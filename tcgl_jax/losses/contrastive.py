"""InfoNCE losses: between two views of a temporal graph (TCGL, Eq. 3 to 5), and between videos."""

import jax
import jax.numpy as jnp

_NORM_EPSILON = 1e-12


def l2_normalize(vectors: jax.Array) -> jax.Array:
    """Scales `vectors` [..., F] to unit length. The value and the gradient are finite at the zero vector."""
    return vectors * jax.lax.rsqrt(jnp.sum(vectors * vectors, -1, keepdims=True) + _NORM_EPSILON)


def _compute_similarity_logits(embeddings: jax.Array, temperature: float) -> jax.Array:
    """Returns the pairwise cosine similarities [..., N, N] of `embeddings` [..., N, F], divided by `temperature`."""
    embeddings = l2_normalize(embeddings)
    return jnp.einsum("...if,...jf->...ij", embeddings, embeddings) / temperature


def _info_nce_loss(logits: jax.Array, is_positive: jax.Array, is_negative: jax.Array) -> jax.Array:
    """Averages -log softmax over each anchor's positives, and then over the anchors that have a positive.

    All arguments are [..., anchors, candidates], and the result is [...].
    """
    positive_counts = is_positive.sum(-1)
    has_positive = positive_counts > 0
    # An anchor without positives is dropped below. It keeps all candidates so that its gradient is finite.
    is_candidate = is_positive | is_negative | ~has_positive[..., None]
    log_denominator = jax.nn.logsumexp(logits, -1, where=is_candidate)
    anchor_losses = log_denominator - jnp.sum(logits, -1, where=is_positive) / jnp.maximum(positive_counts, 1)
    return jnp.sum(anchor_losses, -1, where=has_positive) / jnp.maximum(has_positive.sum(-1), 1)


def graph_contrast_loss(u: jax.Array, v: jax.Array, node_mask: jax.Array, temperature: float) -> jax.Array:
    """Computes the contrastive loss between two views of each graph: Eq. 4, with the -log that Eq. 3 omits.

    A node's positive is the same node in the other view. Its negatives are all other nodes of both views.

    Args:
        u: Projected node embeddings of the first view, [G, N, F], for G graphs of N nodes.
        v: Projected node embeddings of the second view, [G, N, F].
        node_mask: Booleans [G, 2N] for the nodes of `u` followed by those of `v`. False excludes a node from the loss.
        temperature: The paper's tau, by which cosine similarities are divided.

    Returns:
        The loss of each graph, [G].

    Example:
        If the 3 nodes collapse to one embedding, all 5 candidates are equally likely, so the loss is ln 5.

        >>> nodes = jnp.ones((1, 3, 8))
        >>> losses = graph_contrast_loss(nodes, nodes, node_mask=jnp.ones((1, 6), bool), temperature=0.5)
        >>> print(f"{losses[0]:.3f}")
        1.609
    """
    node_count = u.shape[-2]
    is_self = jnp.eye(2 * node_count, dtype=bool)
    is_counterpart = jnp.roll(is_self, node_count, 1)
    pair_mask = node_mask[:, None] & node_mask[:, :, None]
    logits = _compute_similarity_logits(jnp.concatenate([u, v], -2), temperature)
    return _info_nce_loss(logits, pair_mask & is_counterpart, pair_mask & ~(is_self | is_counterpart))


def video_contrast_loss(embeddings: jax.Array, sources: jax.Array, temperature: float) -> jax.Array:
    """Computes the contrastive loss between the snippets of different videos. It is not part of the paper.

    A snippet's positives are the snippets in the other tuples of its video. Its negatives are those of other videos.

    Args:
        embeddings: Snippet embeddings [B, K, n, F], for B videos with K tuples of n snippets each.
        sources: Integer source IDs [B]. Videos with the same ID are not negatives of each other.
        temperature: The value by which cosine similarities are divided.

    Returns:
        The scalar loss.

    Example:
        With identical embeddings, a snippet has 1 positive and 2 negatives, so the loss is ln 3.

        >>> loss = video_contrast_loss(jnp.ones((2, 2, 1, 8)), sources=jnp.array([0, 1]), temperature=0.1)
        >>> print(f"{loss:.3f}")
        1.099
    """
    video_index, tuple_index, _ = jnp.indices(embeddings.shape[:3]).reshape(3, -1)
    is_positive = (video_index[:, None] == video_index) & (tuple_index[:, None] != tuple_index)
    snippet_sources = sources[video_index]
    is_negative = snippet_sources[:, None] != snippet_sources
    logits = _compute_similarity_logits(embeddings.reshape(len(video_index), -1), temperature)
    return _info_nce_loss(logits, is_positive, is_negative)
