"""Temporal graphs, their augmentation (Eq. 1 and 2) and the graph convolution, built on Jraph.

The functions take a single graph. Callers batch them with `vmap`, so a batch of graphs shards like any other array.
"""

import dataclasses

import jax
import jax.numpy as jnp
import jraph
from flax import linen as nn

# Replaces the node features X of a graph with D^-1/2 (A + I) D^-1/2 X.
aggregate_neighbors = jraph.GraphConvolution(lambda nodes: nodes, add_self_edges=True, symmetric_normalization=True)


def build_chain_graph(nodes: jax.Array) -> jraph.GraphsTuple:
    """Builds the undirected graph that connects each node to the next one in time.

    Args:
        nodes: Node features [N, F], in chronological order.

    Returns:
        A graph with N - 1 forward edges, followed by their reverses. Its `globals` is a node mask [N], all true.
    """
    edge_starts = jnp.arange(len(nodes) - 1)
    return jraph.GraphsTuple(
        nodes=nodes,
        edges=None,
        senders=jnp.concatenate([edge_starts, edge_starts + 1]),
        receivers=jnp.concatenate([edge_starts + 1, edge_starts]),
        globals=jnp.ones(len(nodes), bool),
        n_node=jnp.array([len(nodes)]),
        n_edge=jnp.array([2 * len(edge_starts)]),
    )


def mask_edges(graph: jraph.GraphsTuple, edge_mask: jax.Array) -> jraph.GraphsTuple:
    """Removes edges from a chain graph (Eq. 1).

    Jraph's convolution ignores edge features, so a mask stored there would have no effect. Instead, both endpoints of a
    removed edge are set to the out-of-range index N, which segment sums discard.

    Args:
        graph: A result of `build_chain_graph`, with N nodes.
        edge_mask: Booleans [N - 1]. False at `i` removes both edges between nodes `i` and `i + 1`.

    Returns:
        A graph with the same array shapes.
    """
    directed_edge_mask = jnp.tile(edge_mask, 2)
    out_of_range_index = len(graph.nodes)
    return graph._replace(
        senders=jnp.where(directed_edge_mask, graph.senders, out_of_range_index),
        receivers=jnp.where(directed_edge_mask, graph.receivers, out_of_range_index),
    )


@dataclasses.dataclass(frozen=True)
class GraphAugmentation:
    """A random corruption that generates one view of a chain graph.

    The paper's method uses the first two attributes. It compares them with the other two in an ablation.

    Attributes:
        edge_removal: The probability p_r of removing an edge (Eq. 1).
        feature_masking: The probability p_m of zeroing a feature dimension in all nodes (Eq. 2).
        node_removal: The probability of removing a node, which loses its edges and is excluded from the loss.
        gaussian_noise: The standard deviation of the noise that is added to every feature.
    """

    edge_removal: float = 0.0
    feature_masking: float = 0.0
    node_removal: float = 0.0
    gaussian_noise: float = 0.0

    def __call__(self, key: jax.Array, graph: jraph.GraphsTuple) -> jraph.GraphsTuple:
        """Returns a random view of the chain `graph`. Its `globals` is false for the removed nodes."""
        edge_key, feature_key, node_key, noise_key = jax.random.split(key, 4)
        node_count, feature_count = graph.nodes.shape
        edge_mask = jax.random.bernoulli(edge_key, 1 - self.edge_removal, (node_count - 1,))
        nodes = graph.nodes * jax.random.bernoulli(feature_key, 1 - self.feature_masking, (feature_count,))
        if self.gaussian_noise:
            nodes += self.gaussian_noise * jax.random.normal(noise_key, nodes.shape)
        if self.node_removal:
            node_mask = jax.random.bernoulli(node_key, 1 - self.node_removal, (node_count,))
            edge_mask &= node_mask[:-1] & node_mask[1:]
            graph = graph._replace(globals=node_mask)
        return mask_edges(graph._replace(nodes=nodes), edge_mask)


class GraphConvolution(nn.Module):
    """The graph convolution `D^-1/2 (A + I) D^-1/2 X W + b`, with no activation.

    Attributes:
        features: The output size of each node.
    """

    features: int

    @nn.compact
    def __call__(self, graphs: jraph.GraphsTuple) -> jax.Array:
        """Maps G `graphs` of N nodes, stacked along a leading axis, to node embeddings [G, N, features]."""
        # The dense layer comes last so that its bias is added after the aggregation.
        dense = nn.Dense(self.features, kernel_init=nn.initializers.glorot_uniform(), name="dense")
        return dense(jax.vmap(aggregate_neighbors)(graphs).nodes)
