"""Scores search by text, classification by class name, and search by example."""

from pathlib import Path

import numpy as np

import tcgl_jax
from benchmarks.accuracy.text_queries import LANGUAGES, NEGATIVE_QUERIES, RELEVANT_CLASSES
from benchmarks.accuracy.ucf101 import get_class_name, get_recording_id, list_class_names
from benchmarks.accuracy.video_files import index_videos
from tcgl_jax.data_pipelines.datasets.class_names import class_name_to_text

_SCORE_THRESHOLD = 0.5


def _compute_average_precision(is_relevant: np.ndarray, relevant_count: int) -> float:
    """Returns the average precision of a ranking, which may omit some of the `relevant_count` relevant items."""
    precision_at_rank = np.cumsum(is_relevant) / np.arange(1, len(is_relevant) + 1)
    return float(precision_at_rank[is_relevant].sum() / relevant_count)


def score_text_search(paths: list[Path], output_directory: Path, encoder_name: str | None) -> dict[str, float]:
    """Searches for each class name and each description in `text_queries.py`.

    Args:
        paths: Videos with UCF101's file names.
        output_directory: Where to write the index.
        encoder_name: The encoder, or None for the default.

    Returns:
        The mAP of each set of queries, how well the top score separates positive from negative queries, and the
        accuracy of `classify` with the class names as labels.
    """
    video_directory = output_directory / "all"
    index = index_videos(paths, video_directory, encoder_name)
    class_names = list_class_names(paths)
    video_classes = [get_class_name(path) for path in paths]

    query_sets = {"class names": {class_name_to_text(name): (name,) for name in class_names}}
    for language_index, language in enumerate(LANGUAGES):
        query_sets[language] = {texts[language_index]: classes for texts, classes in RELEVANT_CLASSES.items()}

    results = {}
    top_scores = []
    for set_name, queries in query_sets.items():
        average_precisions = []
        for text, relevant_classes in queries.items():
            hits = index.search(text=text, k=len(paths), one_per_file=True)
            top_scores.append(hits[0].score)
            is_relevant = np.isin([get_class_name(hit.path) for hit in hits], relevant_classes)
            relevant_count = np.isin(video_classes, relevant_classes).sum()
            average_precisions.append(_compute_average_precision(is_relevant, relevant_count))
        results[f"{set_name}, mAP"] = np.mean(average_precisions)

    positive_scores = np.array(top_scores)
    negative_scores = np.array([index.search(text=text)[0].score for text in NEGATIVE_QUERIES])
    predictions = tcgl_jax.classify(video_directory, encoder_name, labels=class_names)
    is_correct = [prediction.label == get_class_name(prediction.path) for prediction in predictions]
    return results | {
        f"positive queries with a top score >= {_SCORE_THRESHOLD}": np.mean(positive_scores >= _SCORE_THRESHOLD),
        f"negative queries with a top score >= {_SCORE_THRESHOLD}": np.mean(negative_scores >= _SCORE_THRESHOLD),
        "AUROC of the top score": np.mean(positive_scores[:, None] > negative_scores),
        "accuracy of classification by name": np.mean(is_correct),
    }


def score_example_search(paths: list[Path], output_directory: Path, encoder_name: str | None) -> dict[str, float]:
    """Searches with each video as the query, ignoring hits from the query's own recording.

    Args:
        paths: Videos with UCF101's file names.
        output_directory: Where to write the index.
        encoder_name: The encoder, or None for the default.

    Returns:
        Recall at 1 and mAP, where a hit is relevant if it has the query's class.
    """
    index = index_videos(paths, output_directory / "all", encoder_name)
    is_top_hit_relevant = []
    average_precisions = []
    for query_path in paths:
        hits = index.search(query_path, k=len(paths), one_per_file=True)
        hits = [hit for hit in hits if get_recording_id(hit.path) != get_recording_id(query_path)]
        is_relevant = np.array([get_class_name(hit.path) == get_class_name(query_path) for hit in hits])
        is_top_hit_relevant.append(is_relevant[0])
        average_precisions.append(_compute_average_precision(is_relevant, is_relevant.sum()))
    return {"R@1": np.mean(is_top_hit_relevant), "mAP": np.mean(average_precisions)}
