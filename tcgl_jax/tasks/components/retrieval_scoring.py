"""The retrieval protocol, in which test videos query the training videos, and the labels that it requires."""

from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from tcgl_jax.data_pipelines.datasets.dataset import Video, filter_labeled
from tcgl_jax.data_pipelines.sampling.episodes import LabeledVideo
from tcgl_jax.encoders.base import Encoder
from tcgl_jax.errors import UserError
from tcgl_jax.evaluation.retrieval import NO_MATCH, RECALL_RANKS, compute_recall_at_k, find_nearest_neighbors
from tcgl_jax.reports.scores import Results, to_baseline_results
from tcgl_jax.tasks.experiment import Experiment, Outcome, count_training_overlap


def has_enough_labels(train_videos: Sequence[LabeledVideo], test_videos: Sequence[LabeledVideo]) -> bool:
    """Returns whether `train_videos` have at least two classes, and any of the `test_videos` has a label."""
    train_classes = {video.label for video in train_videos if video.label}
    return len(train_classes) > 1 and any(video.label for video in test_videos)


def require_labels(
    config: ConfigDict, train_videos: Sequence[LabeledVideo], test_videos: Sequence[LabeledVideo]
) -> None:
    """Raises `UserError`, naming the task of `config`, unless `has_enough_labels` is true."""
    if not has_enough_labels(train_videos, test_videos):
        raise UserError(
            f"The {config.task} task needs two or more classes, from subdirectories or data.splits, "
            "and enough labeled videos to hold some out."
        )


def compute_recall(
    embeddings: np.ndarray, queries: Sequence[Video], gallery: Sequence[Video]
) -> tuple[dict[str, float], np.ndarray]:
    """Searches the gallery for each query by cosine similarity.

    Args:
        embeddings: [queries + gallery, D], with the queries first.
        queries: The labeled query videos.
        gallery: The labeled gallery videos.

    Returns:
        `recall_at_K` for each rank, and the gallery indices of each query's neighbors, [queries, K].
    """
    query_count = len(queries)
    neighbors = find_nearest_neighbors(embeddings[:query_count], embeddings[query_count:], max(RECALL_RANKS))
    recall = compute_recall_at_k(neighbors, [video.label for video in queries], [video.label for video in gallery])
    return recall, neighbors


def evaluate_retrieval(experiment: Experiment, encoder: Encoder | None) -> Outcome:
    """Evaluates retrieval with an encoder and with a baseline.

    Args:
        experiment: An experiment whose dataset satisfies `has_enough_labels`.
        encoder: The encoder to evaluate, or None for an untrained backbone.

    Returns:
        The recall at each rank, with the label of each query's nearest neighbor as its prediction.
    """
    dataset = experiment.dataset
    queries = filter_labeled(dataset.test)
    gallery = filter_labeled(dataset.train + dataset.validation)
    encoder, embeddings, baseline_name, baseline_embeddings = experiment.embed_with_baseline(
        encoder, queries + gallery, experiment.config.eval.feature
    )
    recall, neighbors = compute_recall(embeddings, queries, gallery)
    baseline_recall, _ = compute_recall(baseline_embeddings, queries, gallery)
    results: Results = {
        **recall,
        **to_baseline_results(baseline_name, baseline_recall),
        "videos_evaluated": len(queries),
        "gallery_videos": len(gallery),
        "still_videos": int((~embeddings.any(-1)).sum()),  # A motion encoder embeds a still video as zeros.
        "encoder_trained_on": encoder.training_data_description,
        **count_training_overlap(encoder, queries),
    }
    predictions = ["" if index == NO_MATCH else str(gallery[index].label) for index in neighbors[:, 0]]
    return Outcome(
        results, encoder, queries, gallery, embeddings, predictions, "the class of the nearest training video"
    )
