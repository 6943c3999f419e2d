"""Zero-shot inference: class embeddings, and a trained TARN that scores videos against them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tcgl_jax.classification.class_means import VideoFeatures, compute_mean_features
from tcgl_jax.classification.ridge import RidgeClassifier
from tcgl_jax.data_pipelines.datasets.class_embeddings.loading import read_class_embeddings
from tcgl_jax.data_pipelines.datasets.class_names import class_name_to_text
from tcgl_jax.data_pipelines.sampling.episodes import pad_features
from tcgl_jax.encoders.base import Encoder
from tcgl_jax.encoders.loading import load_encoder
from tcgl_jax.encoders.registry import get_registered_encoder_names
from tcgl_jax.encoders.text import require_text_encoder
from tcgl_jax.errors import UserError
from tcgl_jax.models.tarn.layers import TARNConfig
from tcgl_jax.models.tarn.zero_shot import ZeroShotTARN
from tcgl_jax.runtime.batching import map_in_chunks
from tcgl_jax.utils.arrays import l2_normalize
from tcgl_jax.utils.paths import parse_local_path

_VIDEOS_PER_CHUNK = 64


def _contains_encoder(encoder: Encoder, identity: str) -> bool:
    """Returns whether `encoder`, or any encoder that it wraps, has `identity`."""
    return encoder.identity == identity or any(_contains_encoder(child, identity) for child in encoder.children)


def load_text_encoder(source: str, encoder: Encoder) -> Encoder | None:
    """Loads the encoder that embeds the class names.

    Args:
        source: The config value `classes.vectors`: an encoder's name or directory, or a file of class embeddings.
        encoder: The video encoder.

    Returns:
        None if `source` is a file. Otherwise the encoder that it names, or `encoder` itself if that is or wraps it.

    Raises:
        UserError: If the named encoder has no text tower.
    """
    if source not in get_registered_encoder_names() and not parse_local_path(source).is_dir():
        return None
    text_encoder = load_encoder(source, encoder.dtype)
    if not text_encoder.supports_text:
        raise UserError(
            f"classes.vectors is {source}, which has no text tower. Use xclip, or a file of class embeddings."
        )
    return encoder if _contains_encoder(encoder, text_encoder.identity) else text_encoder


def load_class_embeddings(
    source: str, text_encoder: Encoder | None, class_names: Sequence[str], embedding_size: int = 0
) -> np.ndarray:
    """Embeds the class names with a text encoder, or reads their embeddings from a file.

    Args:
        source: The config value `classes.vectors`. It is read as a file unless `text_encoder` supports text.
        text_encoder: The result of `load_text_encoder`.
        class_names: The names of C classes.
        embedding_size: If nonzero, selects the matrix with this E from a MATLAB file that has several.

    Returns:
        L2-normalized class embeddings [C, E].

    Raises:
        UserError: If the file cannot be read, or has no embedding for a class.
    """
    if text_encoder and text_encoder.supports_text:
        texts = [class_name_to_text(name) for name in class_names]
        return l2_normalize(require_text_encoder(text_encoder).embed_texts(texts))
    return l2_normalize(read_class_embeddings(parse_local_path(source), class_names, embedding_size))


@functools.partial(jax.jit, static_argnums=0)
def _compute_relations(
    architecture: TARNConfig, params: Any, class_embeddings: jax.Array, features: jax.Array, lengths: jax.Array
) -> Any:
    model = ZeroShotTARN(architecture)
    return model.apply({"params": params}, features, lengths, class_embeddings, method="compute_relations")


@dataclasses.dataclass(frozen=True)
class ZeroShotMatcher:
    """A trained zero-shot classifier.

    If `architecture.corrects` is set, TARN's logits are a residual correction to baseline logits. Those come from
    `ridge` or, without it, from the encoder's own video-text similarity, as with X-CLIP.

    Attributes:
        architecture: The TARN variant.
        params: The parameters of `ZeroShotTARN`, or None if TARN did not improve on the baseline in validation.
        ridge: The ridge regression baseline, if there is one.
    """

    architecture: TARNConfig
    params: Any
    ridge: RidgeClassifier | None

    def compute_class_logits(
        self, videos: VideoFeatures, class_embeddings: np.ndarray, text_logits: np.ndarray | None
    ) -> np.ndarray:
        """Scores videos against classes that need no labeled examples.

        Args:
            videos: The features of N videos, each [segments, frames, D].
            class_embeddings: L2-normalized embeddings [C, E].
            text_logits: The encoder's logits for the class names, [N, C]. They are required if
                `architecture.corrects` is set and `ridge` is None, and are otherwise ignored.

        Returns:
            Logits [N, C].
        """
        logits = np.zeros((len(videos), len(class_embeddings)), np.float32)
        if self.architecture.corrects:
            if self.ridge:
                logits += self.ridge(compute_mean_features(videos), class_embeddings)
            else:
                logits += np.asarray(text_logits)
        if self.params is None:
            return logits

        params = jax.device_put(self.params)
        max_segment_count = max(len(video) for video in videos)

        def compare_chunk(video_indices: np.ndarray) -> jax.Array:
            batch = pad_features(videos, video_indices, max_segment_count)
            return _compute_relations(self.architecture, params, class_embeddings, **batch)

        logits += map_in_chunks(compare_chunk, len(videos), _VIDEOS_PER_CHUNK)
        return logits
