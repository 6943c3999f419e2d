"""Temporal Contrastive Graph Learning: the two graphs and the order head (Eq. 6, 10 and 11).

Shapes: B videos, each with K tuples of n snippets. A snippet has m frame-sets. F is the feature size.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from tcgl_jax.losses.order import enumerate_orders, get_order_labels, order_prediction_loss
from tcgl_jax.models.heads.contrastive import GraphContrastHead, VideoContrastHead
from tcgl_jax.models.heads.graphs import GraphAugmentation
from tcgl_jax.models.heads.order import AdaptiveOrderHead, compute_boundary_logits, standardize_tuple
from tcgl_jax.models.normalization import Mode

Metrics = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class TCGLObjective:
    """The hyperparameters of the pretraining loss. They are named as in the `loss` section of a config.

    Attributes:
        alpha: The weight of the intra-snippet graph losses in Eq. 6.
        beta: The weight of the inter-snippet graph loss in Eq. 6.
        lambda_graph: The weight of the graph loss in Eq. 11.
        lambda_order: The weight of the order prediction loss in Eq. 11.
        lambda_video: The weight of the contrast between videos, which is not in the paper. 0 omits it.
        graph_temperature: The temperature tau in Eq. 3.
        video_temperature: The temperature of the contrast between videos.
        video_projection: Whether the contrast between videos has a projection head.
        views: The augmentations that generate the two views of each graph.
        intra_reads_map: Whether frame-set features are pooled from the snippet's feature map. Otherwise the backbone
            encodes each frame-set in a second pass, as in the paper.
        order_reads_graph: Whether the order head reads the output of the inter-snippet graph, as in the paper. That
            leaks the label. Otherwise it reads standardized snippet features.
        order_reads_joins: Whether the similarities from `BoundaryMatcher` are added to the order logits.
        order_gate: Whether the order head applies the gate of Eq. 7 to 9.
        dropout: The dropout rate of the order head.
    """

    alpha: float
    beta: float
    lambda_graph: float
    lambda_order: float
    lambda_video: float
    graph_temperature: float
    video_temperature: float
    video_projection: bool
    views: tuple[GraphAugmentation, GraphAugmentation]
    intra_reads_map: bool
    order_reads_graph: bool
    order_reads_joins: bool
    order_gate: bool
    dropout: float


class SnippetFeatures(NamedTuple):
    """The outputs of an encoder that the TCGL losses read. Snippets are in shuffled order.

    Attributes:
        snippets: Snippet features [B, K, n, F].
        frame_sets: Frame-set features [B, n, m, F] of each video's first tuple. None omits the intra-snippet graphs.
        joins: Similarities [B, K, n, n] from `BoundaryMatcher`, or None.
    """

    snippets: jax.Array
    frame_sets: jax.Array | None = None
    joins: jax.Array | None = None


class TCGL(nn.Module):
    """The heads and the loss of TCGL, on the snippet features of any encoder.

    Attributes:
        objective: The hyperparameters of the loss.
    """

    objective: TCGLObjective

    def __call__(self, features: SnippetFeatures, order: jax.Array, sources: jax.Array, train: bool) -> Metrics:
        """Returns `compute_losses` of precomputed features. A subclass overrides this to compute the features."""
        return self.compute_losses(features, order, sources, train)

    @nn.compact
    def compute_losses(self, features: SnippetFeatures, order: jax.Array, sources: jax.Array, train: bool) -> Metrics:
        """Computes the pretraining loss (Eq. 11) and its terms.

        Args:
            features: The features of the shuffled snippets.
            order: The chronological index of each snippet within its tuple, [B, K, n].
            sources: Source IDs [B]. Videos with the same ID are not negatives of each other.
            train: Whether to apply dropout and to update batch statistics.

        Returns:
            The scalars `loss`, `inter_loss`, `order_loss`, and `order_accuracy` or `order_accuracy_given_graph`.
            `intra_loss` and `video_loss` are included if they are computed.
        """
        objective = self.objective
        snippet_count, feature_count = features.snippets.shape[-2:]
        order = order.reshape(-1, snippet_count)
        snippets = features.snippets.reshape(-1, snippet_count, feature_count)

        inter_head = GraphContrastHead(objective.views, objective.graph_temperature, name="inter")
        chronological_snippets = jnp.take_along_axis(snippets, order.argsort()[..., None], 1)
        inter_losses, node_embeddings = inter_head(chronological_snippets)
        metrics = {"inter_loss": inter_losses.mean()}
        graph_loss = objective.beta * metrics["inter_loss"]
        if features.frame_sets is not None:
            intra_head = GraphContrastHead(objective.views, objective.graph_temperature, name="intra")
            intra_losses, _ = intra_head(features.frame_sets.reshape(-1, *features.frame_sets.shape[-2:]))
            metrics["intra_loss"] = intra_losses.mean()
            # Eq. 6 sums over the intra-snippet graphs of a tuple.
            graph_loss += objective.alpha * snippet_count * metrics["intra_loss"]

        if objective.order_reads_graph:
            # The edges follow the true order, so these features reveal that order up to its direction.
            shuffled_nodes = jnp.take_along_axis(node_embeddings, order[..., None], 1)
            metrics["order_loss"], metrics["order_accuracy_given_graph"] = self._evaluate_order_head(
                shuffled_nodes, features.joins, order, np.arange(snippet_count), train
            )
        else:
            metrics["order_loss"], metrics["order_accuracy"] = self._evaluate_order_head(
                standardize_tuple(snippets), features.joins, order, enumerate_orders(snippet_count), train
            )

        loss = objective.lambda_graph * graph_loss + objective.lambda_order * metrics["order_loss"]  # Eq. 11
        if objective.lambda_video:
            video_head = VideoContrastHead(objective.video_temperature, objective.video_projection, name="video")
            metrics["video_loss"] = video_head(features.snippets, sources, Mode.TRAIN if train else Mode.EVAL)
            loss += objective.lambda_video * metrics["video_loss"]
        return {"loss": loss, **metrics}

    def _evaluate_order_head(
        self, snippets: jax.Array, joins: jax.Array | None, order: jax.Array, permutations: np.ndarray, train: bool
    ) -> tuple[jax.Array, jax.Array]:
        """Predicts the order of each tuple under each of `permutations`.

        Args:
            snippets: The features of the shuffled snippets, [B * K, n, F].
            joins: Boundary similarities [B, K, n, n], or None.
            order: The true orders [B * K, n].
            permutations: Permutations [..., n] that are applied to every tuple, on top of its shuffle.
            train: Whether to apply dropout.

        Returns:
            The loss (Eq. 10) and the accuracy.
        """
        head = AdaptiveOrderHead(self.objective.dropout, self.objective.order_gate, name="order")
        logits = head(snippets[:, permutations], train)
        if joins is not None:
            joins = joins.reshape(-1, *joins.shape[-2:])
            logits += compute_boundary_logits(joins[:, permutations[..., None], permutations[..., None, :]])
        permuted_order = order[:, permutations]
        accuracy = jnp.mean(logits.argmax(-1) == get_order_labels(permuted_order))
        return order_prediction_loss(logits, permuted_order), accuracy
