"""Few-shot inference with a trained TARN, a video descriptor, or TARN as a residual correction to the descriptor."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit

from tcgl_jax.classification.class_means import (
    VideoDescriptor,
    VideoFeatures,
    compute_class_means,
    compute_episode_similarities,
)
from tcgl_jax.data_pipelines.sampling.episodes import pad_features
from tcgl_jax.models.tarn.few_shot import EmbeddedVideos, FewShotTARN
from tcgl_jax.models.tarn.layers import TARNConfig
from tcgl_jax.runtime.batching import map_in_chunks
from tcgl_jax.utils.arrays import l2_normalize

_VIDEOS_PER_CHUNK = 64
_PAIRS_PER_CHUNK = 400


@functools.partial(jax.jit, static_argnums=0)
def _embed_videos(architecture: TARNConfig, params: Any, features: jax.Array, lengths: jax.Array) -> Any:
    return FewShotTARN(architecture).apply({"params": params}, features, lengths, method="embed_videos")


@functools.partial(jax.jit, static_argnums=0)
def _compute_relations(
    architecture: TARNConfig, params: Any, videos: EmbeddedVideos, query_indices: jax.Array, support_indices: jax.Array
) -> Any:
    queries = jax.tree.map(lambda x: x[query_indices], videos)
    support = jax.tree.map(lambda x: x[support_indices], videos)
    return FewShotTARN(architecture).apply({"params": params}, queries, support, method="compute_relations")


def _compute_log_mean_sigmoid(relation_logits: np.ndarray) -> np.ndarray:
    """Returns the log of the paper's class score: the mean relation score over the shots in the last axis."""
    return np.asarray(np.log(expit(relation_logits.astype(np.float64)).mean(axis=-1) + 1e-300))


@dataclasses.dataclass(frozen=True)
class FewShotMatcher:
    """A trained few-shot classifier.

    Attributes:
        architecture: The TARN variant.
        params: The parameters of `FewShotTARN`, or None if TARN did not improve on `descriptor` in validation.
        descriptor: The descriptor whose nearest-class-mean logits TARN corrects, or None for the paper's model.
    """

    architecture: TARNConfig
    params: Any
    descriptor: VideoDescriptor | None

    def compute_relation_logits(
        self, videos: VideoFeatures, query_indices: np.ndarray, support_indices: np.ndarray
    ) -> np.ndarray:
        """Computes TARN's relation logit for each pair of a query and a support video, embedding each video once.

        Args:
            videos: The features of each video, [segments, frames, D].
            query_indices: Indices into `videos`, [E, Q], for E episodes.
            support_indices: Indices into `videos`, [E, S].

        Returns:
            Logits [E, Q, S], which are all zero if `params` is None.
        """
        episode_count, query_count = query_indices.shape
        support_count = support_indices.shape[1]
        if self.params is None:
            return np.zeros((episode_count, query_count, support_count), np.float32)
        params = jax.device_put(self.params)
        max_segment_count = max(len(video) for video in videos)

        def embed_chunk(video_indices: np.ndarray) -> EmbeddedVideos:
            return _embed_videos(self.architecture, params, **pad_features(videos, video_indices, max_segment_count))

        embedded_videos = jax.tree.map(jnp.asarray, map_in_chunks(embed_chunk, len(videos), _VIDEOS_PER_CHUNK))

        def compare_chunk(episodes: np.ndarray) -> jax.Array:
            return _compute_relations(
                self.architecture, params, embedded_videos, query_indices[episodes], support_indices[episodes]
            )

        episodes_per_chunk = max(1, _PAIRS_PER_CHUNK // (query_count * support_count))
        return np.asarray(map_in_chunks(compare_chunk, episode_count, episodes_per_chunk))

    def compute_episode_logits(self, videos: VideoFeatures, episodes: np.ndarray) -> np.ndarray:
        """Classifies the queries of C-way, K-shot episodes.

        Args:
            videos: The features of each video, [segments, frames, D].
            episodes: Indices into `videos`, [E, C, 1 + K]. Each class has one query, then its support videos.

        Returns:
            Logits [E, C, C], indexed by episode, query and class.
        """
        episode_count, class_count, _ = episodes.shape
        query_indices = episodes[:, :, 0]
        support_indices = episodes[:, :, 1:].reshape(episode_count, -1)
        relation_logits = self.compute_relation_logits(videos, query_indices, support_indices)
        relation_logits = relation_logits.reshape(episode_count, class_count, class_count, -1)
        if self.descriptor is None:
            return _compute_log_mean_sigmoid(relation_logits)
        similarities = compute_episode_similarities(self.descriptor(videos), episodes)
        return np.asarray(self.descriptor.logit_scale * similarities + relation_logits.mean(axis=-1))

    def compute_class_logits(
        self, query_videos: VideoFeatures, support_videos: VideoFeatures, support_labels: np.ndarray
    ) -> np.ndarray:
        """Classifies videos against one support set, whose classes may have different numbers of videos.

        Args:
            query_videos: The features of Q videos to classify.
            support_videos: The features of S labeled videos.
            support_labels: The class of each support video, [S].

        Returns:
            Logits [Q, C], with the distinct labels in sorted order.
        """
        # Each query forms one episode with the whole support set.
        query_count = len(query_videos)
        support_count = len(support_videos)
        query_indices = support_count + np.arange(query_count)[:, None]
        support_indices = np.broadcast_to(np.arange(support_count), (query_count, support_count))
        videos = [*support_videos, *query_videos]
        relation_logits = self.compute_relation_logits(videos, query_indices, support_indices)[:, 0]
        logits_by_class = [relation_logits[:, support_labels == label] for label in np.unique(support_labels)]
        if self.descriptor is None:
            return np.stack([_compute_log_mean_sigmoid(logits) for logits in logits_by_class], axis=-1)

        prototypes = l2_normalize(compute_class_means(self.descriptor(support_videos), support_labels))
        similarities = self.descriptor(query_videos) @ prototypes.T
        corrections = np.stack([logits.mean(axis=-1) for logits in logits_by_class], axis=-1)
        return np.asarray(self.descriptor.logit_scale * similarities + corrections)
