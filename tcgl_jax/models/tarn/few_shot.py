"""Few-shot TARN, which scores each query video against each support video.

Shapes: B episodes with Q query videos of M segments and S support videos of N segments. A segment embedding has size d.
"""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn

from tcgl_jax.models.tarn.gru import GRU
from tcgl_jax.models.tarn.layers import (
    ComparisonLayer,
    Dense,
    ScoreLayer,
    TARNConfig,
    VideoEmbedding,
    compute_episode_metrics,
    compute_euccos,
    masked_softmax,
)


class EmbeddedVideos(NamedTuple):
    """The values that depend on a single video. Evaluation computes them once and reuses them in every episode.

    Attributes:
        states: Segment embeddings [..., N, d].
        lengths: The number of valid segments in each video, [...].
        keys: The attention keys `S W + b` of Eq. 1, [..., N, d]. None with `single` matching, and unused for queries.
    """

    states: jax.Array
    lengths: jax.Array
    keys: jax.Array | None


class FewShotTARN(nn.Module):
    """The embedding module and the relation module for few-shot action recognition.

    Attributes:
        config: The variant of TARN.
        IS_RECURRENT: Tells the training step to use XLA's default compiler options, which suit small sequential steps.
    """

    config: TARNConfig

    IS_RECURRENT: ClassVar[bool] = True

    def setup(self) -> None:
        """Defines the submodules. The attributes' names are their keys in stored parameters."""
        config = self.config
        self.embedding = VideoEmbedding(config)
        self.attention = Dense(config.hidden if config.embedding == "frames" else 2 * config.hidden)
        self.comparison = ComparisonLayer(config)
        self.metric: nn.Module = Dense(config.hidden) if config.matching == "single" else GRU(config.hidden)
        self.score = ScoreLayer(config)

    def _compute_attention_keys(self, states: jax.Array) -> jax.Array | None:
        return None if self.config.matching == "single" else self.attention(states)

    def embed_videos(self, features: jax.Array, lengths: jax.Array) -> EmbeddedVideos:
        """Embeds videos from their padded `features` [..., N, frames, D] and their segment counts `lengths` [...]."""
        states = self.embedding(features, lengths)
        return EmbeddedVideos(states, lengths, self._compute_attention_keys(states))

    def compute_relations(self, queries: EmbeddedVideos, support: EmbeddedVideos) -> jax.Array:
        """Aligns each support video to each query (Eq. 1), compares their segments and applies the deep metric.

        Args:
            queries: The query videos, with states [B, Q, M, d].
            support: The support videos, with states [B, S, N, d].

        Returns:
            Relation logits [B, Q, S].
        """
        q, s = queries.states, support.states
        if support.keys is None:  # With `single` matching, M = N = 1.
            comparisons = self.comparison(q, s.swapaxes(1, 2))
            return self.score(nn.relu(self.metric(comparisons)))

        attention_logits = jnp.einsum("bqmd,bsnd->bsqmn", q, support.keys)
        attention = masked_softmax(attention_logits, support.lengths[:, :, None, None])  # A in Eq. 1
        if self.config.comparison == "euccos":
            # H = A^T S is not materialized, since its inner products follow from those of the segments. The distance
            # is a small difference of these products, so an accelerator must compute them in full precision.
            with jax.default_matmul_precision("highest"):
                q_dot_h = jnp.sum(attention * jnp.einsum("bqmd,bsnd->bsqmn", q, s), -1)
                support_gram = s @ s.swapaxes(2, 3)
                h_dot_h = jnp.sum(attention * jnp.einsum("bsqmk,bskn->bsqmn", attention, support_gram), -1)
            comparisons = compute_euccos(jnp.sum(q * q, -1)[:, None], q_dot_h, h_dot_h)
        else:
            h = jnp.einsum("bsqmn,bsnd->bsqmd", attention, s)
            comparisons = self.comparison(q[:, None], h)
        final_state, _ = self.metric(comparisons, queries.lengths[:, None])
        return self.score(final_state).swapaxes(1, 2)

    def __call__(
        self, features: jax.Array, lengths: jax.Array, train: bool, prior: jax.Array | None = None
    ) -> dict[str, jax.Array]:
        """Computes the loss of a batch of C-way K-shot episodes.

        Args:
            features: Encoder features [B, C, 1 + K, N, frames, D]: for each class, one query and then K support videos.
            lengths: The number of valid segments in each video, [B, C, 1 + K].
            train: Unused. The training step passes it to every model.
            prior: The class logits [B, C, C] of each query that the model corrects, or None.

        Returns:
            The scalars `loss` and `accuracy`.
        """
        episode_count, class_count = lengths.shape[:2]
        states = self.embedding(features, lengths)
        support_states = states[:, :, 1:].reshape(episode_count, -1, *states.shape[3:])
        support_lengths = lengths[:, :, 1:].reshape(episode_count, -1)
        support = EmbeddedVideos(support_states, support_lengths, self._compute_attention_keys(support_states))
        queries = EmbeddedVideos(states[:, :, 0], lengths[:, :, 0], keys=None)
        relations = self.compute_relations(queries, support)
        return compute_episode_metrics(relations.reshape(episode_count, class_count, class_count, -1), prior)
