"""The projection heads of the contrastive losses: between views of a graph (Eq. 3 to 5), and between videos."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from tcgl_jax.losses.contrastive import graph_contrast_loss, video_contrast_loss
from tcgl_jax.models.heads.graphs import GraphAugmentation, GraphConvolution, build_chain_graph
from tcgl_jax.models.normalization import Mode, batch_norm_relu


class GraphContrastHead(nn.Module):
    """A temporal contrastive graph: two augmented views, a shared GCN and the projection head g.

    Attributes:
        augmentations: The augmentation that generates each view.
        temperature: The paper's tau.
    """

    augmentations: tuple[GraphAugmentation, GraphAugmentation]
    temperature: float

    @nn.compact
    def __call__(self, nodes: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Contrasts two random views of each chain graph, drawn from the `views` RNG stream.

        Args:
            nodes: Node features [G, N, F] of G graphs, in chronological order.

        Returns:
            The loss of each graph [G], and the GCN's node embeddings of the second view [G, N, F].
        """
        graph_count, _, feature_count = nodes.shape
        gcn = GraphConvolution(feature_count, name="gcn")
        project = nn.Sequential(
            [nn.Dense(feature_count, name="hidden"), nn.elu, nn.Dense(feature_count, name="projection")]
        )
        graphs = jax.vmap(build_chain_graph)(nodes)
        keys = jax.random.split(self.make_rng("views"), (2, graph_count))
        views = [jax.vmap(augment)(keys[index], graphs) for index, augment in enumerate(self.augmentations)]
        u, v = map(gcn, views)
        node_mask = jnp.concatenate([view.globals for view in views], -1)
        return graph_contrast_loss(project(u), project(v), node_mask, self.temperature), v


class VideoContrastHead(nn.Module):
    """The contrast between videos, with an optional projection head.

    Attributes:
        temperature: The value by which cosine similarities are divided.
        use_projection: Whether to contrast the outputs of a two-layer MLP. Otherwise the features themselves are
            contrasted, with each channel standardized over the batch.
    """

    temperature: float
    use_projection: bool

    @nn.compact
    def __call__(self, snippets: jax.Array, sources: jax.Array, mode: Mode) -> jax.Array:
        """Returns the scalar `video_contrast_loss` of `snippets` [B, K, n, F] with the source IDs `sources` [B]."""
        if self.use_projection:
            feature_count = snippets.shape[-1]
            hidden = nn.Dense(2 * feature_count, use_bias=False, name="hidden")(snippets)
            embeddings = nn.Dense(feature_count, name="projection")(batch_norm_relu(hidden, mode, "bn"))
        else:
            embeddings = jax.nn.standardize(snippets, (0, 1, 2))
        return video_contrast_loss(embeddings, sources, self.temperature)
