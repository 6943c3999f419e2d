"""The layers that few-shot and zero-shot TARN share: video embedding, attention, comparison and relation score."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import linen as nn

from tcgl_jax.losses.episodic import compute_class_scores, episode_loss
from tcgl_jax.models.tarn.gru import GRU

_EUCCOS_EPSILON = 1e-6
_RMS_EPSILON = 1e-12
_MASKED_LOGIT = -1e30

# A dense layer with PyTorch's default kernel initializer, with which the paper's learning rates were tuned.
Dense = functools.partial(nn.Dense, kernel_init=nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform"))


@dataclasses.dataclass(frozen=True)
class TARNConfig:
    """A variant of TARN. The attributes are named as in the `tarn` section of a config, and default to the paper's.

    Attributes:
        embedding: `segments` runs a bidirectional GRU over a video's segments. `frames` is TARN-f, which runs a GRU
            over the frames of each segment.
        matching: `aligned` compares every segment after attention. `single` compares one vector per video, without
            attention. `attended`, for zero-shot only, compares one attention-weighted vector.
        comparison: The comparison of Table 1: `euccos`, `mult`, `subt`, `nn` or `submultnn`.
        hidden: The hidden size of the GRUs and of the metric network.
        semantic_hidden: The hidden size of the network that embeds classes, for zero-shot only.
        corrects: Whether the relation logits are a residual correction to the `prior` logits of another classifier.
    """

    embedding: str = "segments"
    matching: str = "aligned"
    comparison: str = "euccos"
    hidden: int = 256
    semantic_hidden: int = 4096
    corrects: bool = False


def make_sequence_mask(lengths: jax.Array, padded_length: int) -> jax.Array:
    """Returns booleans [..., padded_length] that are true at the first `lengths` [...] positions."""
    return jnp.arange(padded_length) < lengths[..., None]


def masked_softmax(logits: jax.Array, lengths: jax.Array) -> jax.Array:
    """Computes the softmax of Eq. 1 over the last axis of `logits`, with weight 0 at positions from `lengths` on."""
    return jax.nn.softmax(jnp.where(make_sequence_mask(lengths, logits.shape[-1]), logits, _MASKED_LOGIT))


def compute_euccos(q_dot_q: jax.Array, q_dot_h: jax.Array, h_dot_h: jax.Array) -> jax.Array:
    """Returns the Euclidean distance and the cosine similarity [..., 2] of q and h, from their inner products [...]."""
    distance = jnp.sqrt(jnp.maximum(q_dot_q - 2 * q_dot_h + h_dot_h, 0) + _EUCCOS_EPSILON)
    cosine = q_dot_h * jax.lax.rsqrt((q_dot_q + _EUCCOS_EPSILON) * (h_dot_h + _EUCCOS_EPSILON))
    return jnp.stack([distance, cosine], -1)


def compute_episode_metrics(relations: jax.Array, prior: jax.Array | None) -> dict[str, jax.Array]:
    """Returns the scalar `loss` and `accuracy` of a batch of episodes. The arguments are those of `episode_loss`."""
    predictions = compute_class_scores(relations, prior).argmax(-1)
    labels = jnp.arange(relations.shape[1])
    return {"loss": episode_loss(relations, prior), "accuracy": jnp.mean(predictions == labels)}


class VideoEmbedding(nn.Module):
    """The paper's embedding module, which runs GRUs over the features of a frozen encoder.

    Attributes:
        config: The variant of TARN.
    """

    config: TARNConfig

    @nn.compact
    def __call__(self, features: jax.Array, lengths: jax.Array) -> jax.Array:
        """Embeds each segment of a batch of videos.

        Args:
            features: Encoder features [..., N, frames, D] of videos that are padded to N segments.
            lengths: The number of valid segments in each video, [...].

        Returns:
            Segment embeddings [..., N, d], or one embedding per video [..., 1, d] with `single` matching. The size d
            is `2 * hidden` if the GRU is bidirectional, and otherwise `hidden`.
        """
        config = self.config
        *batch_shape, segment_count, frame_count, feature_count = features.shape
        if config.corrects:
            # RMS normalization lets one learning rate suit the feature scale of every encoder.
            features *= jax.lax.rsqrt(jnp.mean(features * features, -1, keepdims=True) + _RMS_EPSILON)

        forward_gru = GRU(config.hidden, name="forward")
        if config.embedding == "frames" and config.matching != "single":
            segment_states, _ = forward_gru(features, frame_count * make_sequence_mask(lengths, segment_count))
            return segment_states

        sequences = features.reshape(*batch_shape, -1, feature_count)
        sequence_lengths = lengths * frame_count
        final_state, forward_states = forward_gru(sequences, sequence_lengths)
        if config.matching == "single":
            return final_state[..., None, :]
        _, backward_states = GRU(config.hidden, reverse=True, name="backward")(sequences, sequence_lengths)
        return jnp.concatenate([forward_states, backward_states], -1)


class ComparisonLayer(nn.Module):
    """One of the five comparison functions of Table 1.

    Attributes:
        config: The variant of TARN, whose `comparison` selects the function.
    """

    config: TARNConfig

    @nn.compact
    def __call__(self, q: jax.Array, h: jax.Array) -> jax.Array:
        """Compares the vectors `q` and `h` [..., d], which broadcast. Returns [..., 2] for `euccos`, else [..., d]."""
        match self.config.comparison:
            case "euccos":
                return compute_euccos(jnp.sum(q * q, -1), jnp.sum(q * h, -1), jnp.sum(h * h, -1))
            case "mult":
                return q * h
            case "subt":
                return (q - h) ** 2
            case "nn":
                inputs = jnp.concatenate(jnp.broadcast_arrays(q, h), -1)
            case _:  # submultnn
                inputs = jnp.concatenate([(q - h) ** 2, q * h], -1)
        return nn.relu(Dense(q.shape[-1], name="layer")(inputs))


class ScoreLayer(nn.Module):
    """The final linear layer, which gives a relation logit.

    With `config.corrects` it is initialized to zero, so that training starts from the prior logits.

    Attributes:
        config: The variant of TARN.
    """

    config: TARNConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps `x` [..., hidden] to logits [...]."""
        if self.config.corrects:
            return nn.Dense(1, kernel_init=nn.initializers.zeros, name="layer")(x)[..., 0]
        return Dense(1, name="layer")(x)[..., 0]
