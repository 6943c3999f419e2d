"""Zero-shot TARN, which scores each video against each class embedding, in the three settings of Table 3.

Shapes: V videos of M segments, and C classes.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn

from tcgl_jax.models.tarn.layers import (
    ComparisonLayer,
    Dense,
    ScoreLayer,
    TARNConfig,
    VideoEmbedding,
    compute_episode_metrics,
    make_sequence_mask,
    masked_softmax,
)


class ZeroShotTARN(nn.Module):
    """The video and semantic embedding modules and the relation module for zero-shot action recognition.

    Attributes:
        config: The variant of TARN.
        IS_RECURRENT: Tells the training step to use XLA's default compiler options, which suit small sequential steps.
    """

    config: TARNConfig

    IS_RECURRENT: ClassVar[bool] = True

    @nn.compact
    def compute_relations(self, features: jax.Array, lengths: jax.Array, class_embeddings: jax.Array) -> jax.Array:
        """Scores each video against each class.

        Args:
            features: Padded encoder features [..., V, M, frames, D].
            lengths: The number of valid segments in each video, [..., V].
            class_embeddings: L2-normalized attribute or word vectors [..., C, E].

        Returns:
            Relation logits [..., V, C].
        """
        config = self.config
        q = VideoEmbedding(config, name="embedding")(features, lengths)  # [..., V, M, d]
        embedding_size = q.shape[-1]
        semantic_hidden = nn.relu(Dense(config.semantic_hidden, name="semantic_hidden")(class_embeddings))
        s = Dense(embedding_size, name="semantic")(semantic_hidden)  # [..., C, d]

        # These are expanded to broadcast over videos and classes.
        segments = q[..., None, :, :]  # [..., V, 1, M, d]
        classes = s[..., None, :, None, :]  # [..., 1, C, 1, d]
        lengths = lengths[..., None]  # [..., V, 1]

        compare = ComparisonLayer(config, name="comparison")
        if config.matching == "single":
            comparisons = compare(segments, classes)
        elif config.matching == "attended":
            # Attention pools the segments into one vector per class, which is compared with that class.
            keys = Dense(embedding_size, name="attention")(q)
            attention = masked_softmax(jnp.einsum("...vmd,...cd->...vcm", keys, s), lengths)
            comparisons = compare(classes, jnp.einsum("...vcm,...vmd->...vcd", attention, q)[..., None, :])
        else:
            # Each segment is compared with the class embedding, scaled by that segment's attention weight.
            keys = Dense(embedding_size, name="attention")(s)
            attention = masked_softmax(jnp.einsum("...vmd,...cd->...vcm", q, keys), lengths)
            comparisons = compare(segments, attention[..., None] * classes)

        hidden = nn.relu(Dense(config.hidden, name="metric")(comparisons))
        segment_logits = ScoreLayer(config, name="score")(hidden)
        return jnp.mean(segment_logits, -1, where=make_sequence_mask(lengths, segment_logits.shape[-1]))

    def __call__(
        self,
        features: jax.Array,
        lengths: jax.Array,
        class_embeddings: jax.Array,
        train: bool,
        prior: jax.Array | None = None,
    ) -> dict[str, jax.Array]:
        """Computes the loss of B episodes, each with one video and one embedding for each of C classes.

        Args:
            features: Padded encoder features [B, C, M, frames, D].
            lengths: The number of valid segments in each video, [B, C].
            class_embeddings: L2-normalized attribute or word vectors [B, C, E].
            train: Unused. The training step passes it to every model.
            prior: The class logits [B, C, C] of each video that the model corrects, or None.

        Returns:
            The scalars `loss` and `accuracy`.
        """
        relations = self.compute_relations(features, lengths, class_embeddings)
        return compute_episode_metrics(relations[..., None], prior)
