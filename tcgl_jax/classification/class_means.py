"""Nearest-class-mean few-shot classification, and a fitted video descriptor that improves its accuracy.

The features of one video are an array [segments, frames, D]. `episodes` is an array [E, C, 1 + K] of video indices,
for E episodes of C classes: each class has one query, followed by K support videos.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg

from tcgl_jax.evaluation.statistics import fit_logit_scale
from tcgl_jax.utils.arrays import l2_normalize

VideoFeatures = Sequence[np.ndarray]

_MAX_DIRECTION_COUNT = 256
_REFERENCE_DIRECTION_COUNT = 10  # Variances are divided by the mean variance of this many leading directions.
_EPISODES_PER_CHUNK = 64
_DCT_FREQUENCIES = (1, 2)
# These fields of `VideoDescriptor` are tuned one after another, in this order.
_HYPERPARAMETER_GRID = {
    "shrinkage": (1.0, 0.3, 0.1, 0.03),
    "std_weight": (0.3, 0.6),
    "temporal_weight": (0.25, 0.5, 1.0, 4.0),
}


def compute_mean_features(videos: VideoFeatures) -> np.ndarray:
    """Returns each video's mean over segments and frames, L2-normalized, as an array [N, D]."""
    return l2_normalize(np.stack([video.mean(axis=(0, 1)) for video in videos]))


def compute_class_means(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the mean of `features` [N, D] for each distinct value in `labels` [N], in sorted order, as [C, D]."""
    return np.stack([features[labels == label].mean(axis=0) for label in np.unique(labels)])


def compute_episode_similarities(embeddings: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """Computes the cosine similarity between each query and the mean support embedding of each class.

    Args:
        embeddings: L2-normalized video embeddings [N, D].
        episodes: Video indices [E, C, 1 + K].

    Returns:
        An array [E, C, C], indexed by episode, query and class.
    """
    similarity_chunks = []
    for start in range(0, len(episodes), _EPISODES_PER_CHUNK):
        episode_embeddings = embeddings[episodes[start : start + _EPISODES_PER_CHUNK]]
        queries = episode_embeddings[:, :, 0]
        prototypes = l2_normalize(episode_embeddings[:, :, 1:].sum(axis=2))
        similarity_chunks.append(queries @ prototypes.swapaxes(1, 2))
    return np.concatenate(similarity_chunks)


def is_prediction_correct(scores: np.ndarray) -> np.ndarray:
    """Returns whether query i has its highest score for class i, as booleans [E, C], from `scores` [E, C, C]."""
    return np.asarray(scores.argmax(axis=-1) == np.arange(scores.shape[-1]))


class _VideoStatistics(NamedTuple):
    """Statistics of each video's features over time. Every row is L2-normalized.

    Attributes:
        mean: The mean, [N, D].
        std: The standard deviation over segments, [N, D].
        temporal: The two lowest non-constant DCT coefficients over segments, [N, 2 * D]. They encode temporal order.
    """

    mean: np.ndarray
    std: np.ndarray
    temporal: np.ndarray


def _compute_video_statistics(videos: VideoFeatures) -> _VideoStatistics:
    stds = []
    dct_coefficients = []
    for video in videos:
        segments = l2_normalize(video.mean(axis=1))
        phases = np.pi * np.outer(_DCT_FREQUENCIES, np.arange(len(segments)) + 0.5) / len(segments)
        dct_basis = np.cos(phases, dtype=np.float32)
        stds.append(segments.std(axis=0))
        dct_coefficients.append((dct_basis @ (segments - segments.mean(axis=0))).ravel())
    return _VideoStatistics(
        mean=compute_mean_features(videos),
        std=l2_normalize(np.stack(stds)),
        temporal=l2_normalize(np.stack(dct_coefficients)),
    )


@dataclasses.dataclass(frozen=True)
class VideoDescriptor:
    """Embeds a video as its partially whitened mean feature, concatenated with two statistics of change over time.

    If `shrinkage`, `std_weight` and `temporal_weight` are all 0, the embedding is the mean feature: the baseline.

    Attributes:
        feature_mean: The mean of the training videos' mean features, [D].
        std_mean: The mean of the training videos' standard deviation features, [D].
        directions: The principal directions of within-class variation, [R, D].
        variances: The within-class variance along each direction, relative to the leading directions, [R].
        shrinkage: The whitening regularizer. Each direction is scaled by (1 + variance / shrinkage) ** -0.5.
            0 disables centering and whitening.
        std_weight: The weight of the standard deviation over segments.
        temporal_weight: The weight of the low-frequency DCT coefficients over segments.
        logit_scale: The factor that converts cosine similarities to logits.
    """

    feature_mean: np.ndarray
    std_mean: np.ndarray
    directions: np.ndarray
    variances: np.ndarray
    shrinkage: float = 0.0
    std_weight: float = 0.0
    temporal_weight: float = 0.0
    logit_scale: float = 1.0

    def __call__(self, videos: VideoFeatures) -> np.ndarray:
        """Returns one L2-normalized embedding per video, or a zero vector for a video whose mean feature is zero."""
        return _embed_statistics(self, _compute_video_statistics(videos))


def _embed_statistics(descriptor: VideoDescriptor, statistics: _VideoStatistics) -> np.ndarray:
    mean = statistics.mean
    if descriptor.shrinkage:
        centered = mean - descriptor.feature_mean
        attenuation = 1 - (1 + descriptor.variances / descriptor.shrinkage) ** -0.5
        mean = l2_normalize(centered - (centered @ descriptor.directions.T * attenuation) @ descriptor.directions)
    blocks = [mean]
    if descriptor.std_weight:
        # A single-segment video has a zero standard deviation. Centering would make all such videos similar.
        has_nonzero_std = statistics.std.any(axis=-1, keepdims=True)
        blocks.append(descriptor.std_weight * l2_normalize(statistics.std - descriptor.std_mean) * has_nonzero_std)
    if descriptor.temporal_weight:
        blocks.append(descriptor.temporal_weight * statistics.temporal)
    return l2_normalize(np.hstack(blocks)) * statistics.mean.any(axis=-1, keepdims=True)


def _fit_within_class_pca(features: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `directions` and `variances` fields of `VideoDescriptor` for `features` [N, D]."""
    _, class_indices = np.unique(labels, return_inverse=True)
    residuals = features - compute_class_means(features, labels)[class_indices]
    _, singular_values, directions = scipy.linalg.svd(residuals, full_matrices=False)
    reference_variance = max(float(np.mean(singular_values[:_REFERENCE_DIRECTION_COUNT] ** 2)), 1e-12)
    return directions[:_MAX_DIRECTION_COUNT], singular_values[:_MAX_DIRECTION_COUNT] ** 2 / reference_variance


def fit_video_descriptor(
    train_videos: VideoFeatures, train_labels: np.ndarray, validation_videos: VideoFeatures, episodes: np.ndarray
) -> VideoDescriptor:
    """Fits a descriptor to the training classes, and selects its hyperparameters by validation accuracy.

    Args:
        train_videos: The features of the training videos.
        train_labels: The class of each training video.
        validation_videos: The features of the validation videos.
        episodes: Indices into `validation_videos`, [E, C, 1 + K].

    Returns:
        The descriptor, with its `logit_scale` calibrated on `episodes`.
    """
    train_statistics = _compute_video_statistics(train_videos)
    validation_statistics = _compute_video_statistics(validation_videos)

    def compute_similarities(descriptor: VideoDescriptor) -> np.ndarray:
        return compute_episode_similarities(_embed_statistics(descriptor, validation_statistics), episodes)

    def compute_accuracy(descriptor: VideoDescriptor) -> float:
        return is_prediction_correct(compute_similarities(descriptor)).mean()

    directions, variances = _fit_within_class_pca(train_statistics.mean, train_labels)
    best_descriptor = VideoDescriptor(
        train_statistics.mean.mean(axis=0), train_statistics.std.mean(axis=0), directions, variances
    )
    for name, values in _HYPERPARAMETER_GRID.items():
        variants = [dataclasses.replace(best_descriptor, **{name: value}) for value in values]  # type: ignore[arg-type]
        best_descriptor = max([best_descriptor, *variants], key=compute_accuracy)

    class_count = episodes.shape[1]
    similarities = compute_similarities(best_descriptor).reshape(-1, class_count)
    query_labels = np.arange(len(similarities)) % class_count
    return dataclasses.replace(best_descriptor, logit_scale=fit_logit_scale(similarities, query_labels))
