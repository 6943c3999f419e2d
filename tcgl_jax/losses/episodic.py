"""The episode loss of TARN (Bishay et al., 2019, Eq. 2).

Shapes: B episodes of C classes with K shots each. An episode has C queries, and query `i` belongs to class `i`.
"""

import jax
import jax.numpy as jnp
import optax


def compute_class_scores(relations: jax.Array, prior: jax.Array | None = None) -> jax.Array:
    """Averages the relations of each query over the shots of each class.

    Args:
        relations: Relation logits [B, C, C, K], indexed by episode, query, class and shot.
        prior: Class logits [B, C, C] of another classifier, for which `relations` are a residual correction.

    Returns:
        Scores [B, C, C]: mean relation probabilities without `prior`, and corrected class logits with it.
    """
    if prior is None:
        return jax.nn.sigmoid(relations).mean(-1)
    return prior + relations.mean(-1)


def episode_loss(relations: jax.Array, prior: jax.Array | None = None) -> jax.Array:
    """Computes the mean loss of a batch of few-shot or zero-shot episodes.

    Args:
        relations: Relation logits [B, C, C, K], indexed by episode, query, class and shot.
        prior: Class logits [B, C, C] of another classifier, for which `relations` are a residual correction.

    Returns:
        The scalar loss. Without `prior`, it is the binary cross-entropy of every relation (Eq. 2). With `prior`, it is
        the softmax cross-entropy of the corrected class logits.

    Example:
        In a 5-way 1-shot episode, relation logits of zero give ln 2.

        >>> loss = episode_loss(jnp.zeros((1, 5, 5, 1)))
        >>> print(f"{loss:.3f}")
        0.693
    """
    targets = jnp.eye(relations.shape[1])
    if prior is None:
        return optax.sigmoid_binary_cross_entropy(relations, targets[..., None]).mean()
    return optax.softmax_cross_entropy(compute_class_scores(relations, prior), targets).mean()
