import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tcgl_jax.classification.open_set_calibration import UNKNOWN_CLASS_THRESHOLD
from tcgl_jax.classification.transductive import TransductiveClassifier, compute_order_scores
from tcgl_jax.encoders.calibration import Calibration
from tcgl_jax.neighbors import graph
from tcgl_jax.utils.arrays import l2_normalize
from tests.neighbors.clusters import make_clustered_embeddings

# Approximately X-CLIP's calibration, which suits the similarities of `make_clustered_embeddings`.
CALIBRATION = Calibration(midpoint=0.55, width=0.055)


@given(st.integers(0, 99), st.integers(2, 5))
def test_order_scores_match_naive_reference(seed, segment_count):
    segments = l2_normalize(np.random.default_rng(seed).standard_normal((5, segment_count, 4), np.float32))
    query_videos, support_videos = np.split(segments, [3])

    def compute_alignment_score(query, support, penalty):
        best_scores = []
        for i in range(segment_count):
            time_offsets = (i - np.arange(segment_count)) / (segment_count - 1)
            best_scores.append(max(support @ query[i] - penalty * time_offsets**2))
        return np.mean(best_scores)

    expected = np.empty((3, 2))
    for i, query in enumerate(query_videos):
        for j, support in enumerate(support_videos):
            expected[i, j] = compute_alignment_score(query, support, 2) - compute_alignment_score(query, support, 0)
    np.testing.assert_allclose(compute_order_scores(query_videos, support_videos), expected, atol=1e-5)


@pytest.mark.parametrize("max_anchor_count", [3000, 150])
def test_classifier_outperforms_nearest_class_mean(max_anchor_count, monkeypatch):
    monkeypatch.setattr(graph, "_MAX_ANCHOR_COUNT", max_anchor_count)
    labels = np.r_[np.arange(10), np.random.default_rng(0).integers(10, size=400)]
    embeddings = make_clustered_embeddings(labels, np.random.default_rng(0), noise=1.3)
    classifier = TransductiveClassifier.from_embeddings(embeddings, calibration=None)

    probabilities = classifier.predict_probabilities(np.arange(10), labels[:10])

    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)
    baseline_accuracy = np.mean((embeddings @ embeddings[:10].T).argmax(1) == labels)
    assert np.mean(probabilities.argmax(1) == labels) > baseline_accuracy + 0.05


def test_classifier_rejects_exactly_the_unknown_classes():
    labels = np.arange(160) % 8
    embeddings = make_clustered_embeddings(labels, np.random.default_rng(0))
    classifier = TransductiveClassifier.from_embeddings(embeddings, CALIBRATION)

    probabilities = classifier.predict_probabilities(np.arange(3), labels[:3])

    is_rejected = 1 - probabilities.sum(1) > UNKNOWN_CLASS_THRESHOLD
    assert (is_rejected == (labels >= 3)).all()
    assert (probabilities.argmax(1) == labels)[labels < 3].all()


def test_classifier_rejects_nothing_without_unknown_classes():
    labels = np.arange(34) % 2
    embeddings = make_clustered_embeddings(labels, np.random.default_rng(0), noise=0.95)
    classifier = TransductiveClassifier.from_embeddings(embeddings, CALIBRATION)

    probabilities = classifier.predict_probabilities(np.arange(2), labels[:2])

    assert (probabilities.argmax(1) == labels).all()
    assert (1 - probabilities.sum(1) < UNKNOWN_CLASS_THRESHOLD).all()


def test_classifier_separates_classes_that_differ_only_in_order():
    labels = np.arange(26) % 2
    scene_ids = np.stack([labels, 1 - labels], 1).repeat(4, 1)
    segments = make_clustered_embeddings(scene_ids, np.random.default_rng(0))
    classifier = TransductiveClassifier.from_embeddings(l2_normalize(segments.mean(1)), CALIBRATION)

    predictions_with_order = classifier.predict_probabilities(np.arange(6), labels[:6], segments).argmax(1)
    predictions_without_order = classifier.predict_probabilities(np.arange(6), labels[:6]).argmax(1)

    assert (predictions_with_order == labels).all()
    assert np.mean(predictions_without_order == labels) < 0.8


def test_classifier_prefers_content_over_order():
    """Each class consists of two scenes, which the unlabeled videos show in the opposite order to the support set."""
    labels = np.arange(12) % 2
    is_support = np.arange(12)[:, None] < 4
    scene_ids = 2 * labels[:, None] + np.where(is_support, [0, 1], [1, 0])
    segments = make_clustered_embeddings(scene_ids.repeat(4, 1), np.random.default_rng(0))
    classifier = TransductiveClassifier.from_embeddings(l2_normalize(segments.mean(1)), CALIBRATION)

    probabilities = classifier.predict_probabilities(np.arange(4), labels[:4], segments)

    assert (probabilities.argmax(1) == labels).all()


@given(st.integers(0, 99), st.integers(2, 4))
def test_nearest_similarity_matches_naive_reference(seed, class_count):
    rng = np.random.default_rng(seed)
    embeddings = make_clustered_embeddings(rng.integers(3, size=20), rng)
    classifier = TransductiveClassifier.from_embeddings(embeddings, CALIBRATION)
    support_labels = rng.permutation(np.arange(7) % class_count)
    support_indices = rng.permutation(20)[:7]

    similarities = classifier.centered_embeddings @ classifier.centered_embeddings.T
    np.fill_diagonal(similarities, 0)
    expected = np.empty((20, class_count))
    for label in range(class_count):
        expected[:, label] = similarities[:, support_indices[support_labels == label]].max(1)

    terms = classifier.compute_class_terms(support_indices, support_labels, segments=None)
    np.testing.assert_allclose(terms["nearest_similarity"], expected, atol=1e-5)


@given(st.integers(1, 12), st.sampled_from([20, 2000]))
def test_cluster_count_is_accurate_for_imbalanced_clusters(cluster_count, video_count):
    rng = np.random.default_rng(cluster_count)
    balanced_ids = np.arange(cluster_count).repeat(video_count // 100 + 1)
    dominant_ids = rng.integers(min(cluster_count, 2), size=video_count)
    embeddings = make_clustered_embeddings(np.sort(np.r_[balanced_ids, dominant_ids]), rng, noise=0.2)

    classifier = TransductiveClassifier.from_embeddings(embeddings, Calibration(midpoint=0.75, width=0.01))

    assert classifier.cluster_count == pytest.approx(cluster_count, rel=0.01)
