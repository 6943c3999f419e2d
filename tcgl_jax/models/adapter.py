"""A residual MLP adapter that is trained with the TCGL losses on cached features of a frozen encoder.

Its positive pairs are neighbors in the nearest-neighbor graph of a video collection.

Shapes: B pairs of neighboring segments. A segment has P consecutive parts, each with D features.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from tcgl_jax.losses.contrastive import graph_contrast_loss, l2_normalize
from tcgl_jax.losses.order import enumerate_orders, order_prediction_loss
from tcgl_jax.models.heads.graphs import GraphAugmentation, aggregate_neighbors, build_chain_graph
from tcgl_jax.models.heads.order import AdaptiveOrderHead, standardize_tuple

# The order head predicts the order of this many leading parts of a segment.
_ORDER_PART_COUNT = 3
_ORDER_DROPOUT = 0.1


def get_adapter_shapes(feature_count: int, width: int) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the abstract parameters of an adapter with `feature_count` inputs and `width` hidden units."""
    shapes = {"hidden": (feature_count, width), "bias": (width,), "output": (width, feature_count)}
    return {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}


def apply_adapter[Array: (np.ndarray, jax.Array)](params: Any, features: Array) -> Array:
    """Adds the output of a two-layer MLP to its input, in NumPy or JAX.

    Args:
        params: Parameters with the shapes from `get_adapter_shapes`.
        features: L2-normalized features [..., D].

    Returns:
        The adapted features [..., D], which are not normalized.
    """
    scale = features.shape[-1] ** 0.5  # Gives the MLP inputs of about unit variance.
    hidden = scale * features @ params["hidden"] + params["bias"]
    return features + (hidden * (hidden > 0)) @ params["output"] / scale


class AdapterModel(nn.Module):
    """The adapter with its training losses. The adapter is initialized to the identity.

    The contrastive loss alone would also separate similar segments if the collection is small or has few classes.
    The anchor loss prevents that: it keeps the output close to the graph-diffused features, which need no training.

    Attributes:
        width: The hidden size of the adapter.
        augmentation: The augmentation of each segment's graph.
        temperature: The temperature of the contrastive loss.
        anchor_weight: The weight of the anchor loss.
        use_frame_graph: Whether a segment's graph is the chain of its parts. Otherwise it is one node, their mean.
        lambda_order: The weight of the order prediction loss. 0 omits the order head.
    """

    width: int
    augmentation: GraphAugmentation
    temperature: float
    anchor_weight: float
    use_frame_graph: bool
    lambda_order: float

    def _pool_augmented_graphs(self, parts: jax.Array) -> jax.Array:
        """Maps `parts` [N, P, D] to [N, D]: the L2-normalized mean node of a random view of each segment's graph."""
        nodes = parts if self.use_frame_graph else parts.mean(1, keepdims=True)
        keys = jax.random.split(self.make_rng("views"), len(parts))
        views = jax.vmap(self.augmentation)(keys, jax.vmap(build_chain_graph)(nodes))
        return l2_normalize(jax.vmap(aggregate_neighbors)(views).nodes.mean(1))

    @nn.compact
    def __call__(self, parts: jax.Array, targets: jax.Array, train: bool) -> dict[str, jax.Array]:
        """Computes the losses of a batch of positive pairs.

        Args:
            parts: Frozen features [B, 2, P, D].
            targets: The graph-diffused features of the same segments, [B, 2, D].
            train: Whether the order head applies dropout.

        Returns:
            The scalars `graph_loss`, `anchor_loss`, `order_loss` if it is enabled, and their weighted sum `loss`.
        """

        def initialize_adapter(key: jax.Array) -> dict[str, jax.Array]:
            shapes = get_adapter_shapes(parts.shape[-1], self.width)
            zeros = {name: jnp.zeros(abstract_param.shape) for name, abstract_param in shapes.items()}
            return zeros | {"hidden": nn.initializers.lecun_normal()(key, shapes["hidden"].shape)}

        params = self.param("adapter", initialize_adapter)
        pooled_features = self._pool_augmented_graphs(parts.reshape(-1, *parts.shape[2:]))
        embeddings = l2_normalize(apply_adapter(params, pooled_features)).reshape(targets.shape)

        # The batch is treated as one graph of B nodes, whose two views are the two sides of the pairs.
        u, v = embeddings[None, :, 0], embeddings[None, :, 1]
        node_mask = jnp.ones((1, 2 * len(embeddings)), bool)
        metrics = {
            "graph_loss": graph_contrast_loss(u, v, node_mask, self.temperature)[0],
            "anchor_loss": 1 - (embeddings * targets).sum(-1).mean(),
        }
        loss = metrics["graph_loss"] + self.anchor_weight * metrics["anchor_loss"]

        if self.lambda_order:
            snippets = standardize_tuple(apply_adapter(params, l2_normalize(parts[:, 0, :_ORDER_PART_COUNT])))
            orders = enumerate_orders(_ORDER_PART_COUNT)
            logits = AdaptiveOrderHead(_ORDER_DROPOUT, name="order")(snippets[:, orders], train)
            metrics["order_loss"] = order_prediction_loss(logits, jnp.broadcast_to(orders, (len(parts), *orders.shape)))
            loss += self.lambda_order * metrics["order_loss"]
        return {"loss": loss, **metrics}
