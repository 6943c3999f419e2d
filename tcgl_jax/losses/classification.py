"""The supervised loss for action recognition."""

import jax
import optax


def classification_loss(logits: jax.Array, labels: jax.Array, label_smoothing: float = 0.0) -> jax.Array:
    """Computes the mean softmax cross-entropy with label smoothing.

    Args:
        logits: Class logits [B, C].
        labels: Class indices [B].
        label_smoothing: The fraction of each target's probability that is spread uniformly over the C classes.

    Returns:
        The scalar loss.

    Example:
        Uniform logits over 4 classes give ln 4.

        >>> loss = classification_loss(jnp.zeros((2, 4)), labels=jnp.array([0, 3]))
        >>> print(f"{loss:.3f}")
        1.386
    """
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), label_smoothing)
    return optax.softmax_cross_entropy(logits, targets).mean()
