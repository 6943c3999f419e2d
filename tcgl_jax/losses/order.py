"""The snippet order prediction loss (TCGL, Eq. 10).

An order [n] is a permutation: `order[i]` is the chronological index of the snippet at position `i` of a shuffled tuple.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax


def enumerate_orders(snippet_count: int) -> np.ndarray:
    """Returns all orders [n!, n] of n = `snippet_count` snippets, sorted lexicographically. Row `c` is class `c`."""
    return np.array(list(itertools.permutations(range(snippet_count))), np.int32)


def get_order_labels(order: jax.Array) -> jax.Array:
    """Returns the class index [...] of each `order` [..., n], which is its row in `enumerate_orders(n)`."""
    return jnp.all(order[..., None, :] == enumerate_orders(order.shape[-1]), -1).argmax(-1)


def order_prediction_loss(logits: jax.Array, order: jax.Array) -> jax.Array:
    """Computes the mean cross-entropy of predicting the order of shuffled snippets (Eq. 10).

    Args:
        logits: Logits [..., n!] over the orders in `enumerate_orders(n)`.
        order: The true order of each tuple, [..., n].

    Returns:
        The scalar loss.

    Example:
        Uniform logits over the 6 orders of 3 snippets give ln 6.

        >>> loss = order_prediction_loss(jnp.zeros((1, 6)), order=jnp.array([[2, 0, 1]]))
        >>> print(f"{loss:.3f}")
        1.792
    """
    return optax.softmax_cross_entropy_with_integer_labels(logits, get_order_labels(order)).mean()
