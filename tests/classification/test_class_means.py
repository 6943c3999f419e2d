import numpy as np
from scipy.spatial import distance

from tcgl_jax.classification.class_means import (
    compute_episode_similarities,
    compute_mean_features,
    fit_video_descriptor,
)
from tcgl_jax.classification.few_shot import FewShotMatcher
from tcgl_jax.models.tarn.layers import TARNConfig


def test_episode_similarities_match_naive_reference():
    rng = np.random.default_rng(0)
    videos = [rng.standard_normal((segment_count, 2, 4)) for segment_count in range(1, 7)]
    episode = np.arange(6).reshape(2, 3)  # Two classes, each with a query and two support videos.

    means = np.array([video.mean((0, 1)) / np.linalg.norm(video.mean((0, 1))) for video in videos])
    queries = means[episode[:, 0]]
    prototypes = means[episode[:, 1]] + means[episode[:, 2]]
    expected = 1 - distance.cdist(queries, prototypes, "cosine")

    similarities = compute_episode_similarities(compute_mean_features(videos), episode[None])
    np.testing.assert_allclose(similarities[0], expected)


def test_video_descriptor_suppresses_within_class_variation():
    rng = np.random.default_rng(0)

    def make_videos(class_count):
        """Returns 20 videos per class, with strong noise in the first 3 of their 32 channels."""
        noise = rng.standard_normal((class_count, 20, 1, 1, 32)) * np.where(np.arange(32) < 3, 6, 0.3)
        class_centers = rng.standard_normal((class_count, 1, 1, 1, 32))
        return list((class_centers + noise).reshape(-1, 1, 1, 32))

    def sample_episode():
        return [20 * label + rng.permutation(20)[:2] for label in range(5)]

    def compute_accuracy(scores):
        return (scores.argmax(-1) == np.arange(5)).mean()

    episodes = np.array([sample_episode() for _ in range(100)])
    descriptor = fit_video_descriptor(make_videos(10), np.arange(10).repeat(20), make_videos(5), episodes)
    matcher = FewShotMatcher(TARNConfig(corrects=True), params=None, descriptor=descriptor)
    test_videos = make_videos(5)

    episode_logits = matcher.compute_episode_logits(test_videos, episodes)
    baseline_scores = compute_episode_similarities(compute_mean_features(test_videos), episodes)
    assert compute_accuracy(episode_logits) > compute_accuracy(baseline_scores) + 0.25

    query_videos = [test_videos[index] for index in episodes[0, :, 0]]
    support_videos = [test_videos[index] for index in episodes[0, :, 1]]
    class_logits = matcher.compute_class_logits(query_videos, support_videos, np.arange(5))
    np.testing.assert_allclose(class_logits, episode_logits[0], rtol=1e-4, atol=1e-4)
