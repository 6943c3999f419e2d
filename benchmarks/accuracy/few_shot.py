"""Scores `classify --examples` and its calibration, with and without queries from unknown classes."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tcgl_jax
from benchmarks.accuracy.ucf101 import get_class_name, get_recording_id, list_class_names
from benchmarks.accuracy.video_files import link_videos
from tcgl_jax.utils.arrays import l2_normalize


class _Setting(NamedTuple):
    way_count: int
    shot_count: int
    unknown_class_count: int = 0

    @property
    def name(self) -> str:
        name = f"{self.way_count}-way {self.shot_count}-shot"
        return f"{name} with {self.unknown_class_count} unknown classes" if self.unknown_class_count else name


class _Episode(NamedTuple):
    support_paths_by_class: dict[str, list[Path]]
    query_paths: list[Path]


_SETTINGS = (_Setting(26, 1), _Setting(26, 3), _Setting(5, 1), _Setting(2, 1), _Setting(5, 3, 5), _Setting(5, 1, 21))
_EPISODE_COUNT = 40
_CALIBRATION_BIN_COUNT = 10


def _sample_episode(paths: list[Path], setting: _Setting, rng: np.random.Generator) -> _Episode:
    """Samples one support video per recording. The queries are all videos of the classes' other recordings."""
    class_count = setting.way_count + setting.unknown_class_count
    class_names = rng.permutation(list_class_names(paths))[:class_count].tolist()
    support_paths_by_class = {}
    support_recordings: set[str] = set()
    for class_name in class_names[: setting.way_count]:
        class_paths = [path for path in rng.permutation(np.array(paths)) if get_class_name(path) == class_name]
        candidates = list({get_recording_id(path): path for path in class_paths}.values())
        shot_count = min(setting.shot_count, len(candidates) - 1)  # Leaves a recording for the queries.
        support_paths_by_class[class_name] = candidates[:shot_count]
        support_recordings.update(map(get_recording_id, candidates[:shot_count]))
    query_paths = [
        path
        for path in paths
        if get_class_name(path) in class_names and get_recording_id(path) not in support_recordings
    ]
    return _Episode(support_paths_by_class, query_paths)


def _classify_queries(episode: _Episode, encoder_name: str | None) -> list[tcgl_jax.Prediction]:
    with tempfile.TemporaryDirectory() as examples_directory:
        for class_name, paths in episode.support_paths_by_class.items():
            link_videos(paths, Path(examples_directory, class_name))
        return tcgl_jax.classify(episode.query_paths, encoder_name, examples_directory)


def _classify_by_class_mean(episode: _Episode, encoder_name: str | None) -> list[str]:
    """Returns each query's class under the baseline, the nearest class mean, which never rejects a query."""
    encoder = tcgl_jax.load_encoder(encoder_name or "xclip")
    class_names = list(episode.support_paths_by_class)
    class_means = np.stack(
        [l2_normalize(encoder.embed_videos(paths)).mean(0) for paths in episode.support_paths_by_class.values()]
    )
    similarities = encoder.embed_videos(episode.query_paths) @ l2_normalize(class_means).T
    return [class_names[class_index] for class_index in similarities.argmax(1)]


def _compute_calibration_error(confidences: np.ndarray, is_correct: np.ndarray) -> float:
    """Returns the expected calibration error over bins of equal width."""
    bin_indices = (confidences * _CALIBRATION_BIN_COUNT).astype(int).clip(0, _CALIBRATION_BIN_COUNT - 1)
    return float(np.abs(np.bincount(bin_indices, weights=confidences - is_correct)).sum() / len(confidences))


def _score_setting(
    paths: list[Path], setting: _Setting, encoder_name: str | None, rng: np.random.Generator
) -> dict[str, float]:
    predictions = []
    baseline_labels = []
    true_labels = []
    is_known = []
    for _ in range(_EPISODE_COUNT):
        episode = _sample_episode(paths, setting, rng)
        predictions += _classify_queries(episode, encoder_name)
        baseline_labels += _classify_by_class_mean(episode, encoder_name)
        query_classes = [get_class_name(path) for path in episode.query_paths]
        true_labels += query_classes
        is_known += [class_name in episode.support_paths_by_class for class_name in query_classes]

    is_correct = np.array([prediction.label == get_class_name(prediction.path) for prediction in predictions])
    is_accepted = np.array([prediction.label is not None for prediction in predictions])
    confidences = np.array([prediction.score for prediction in predictions])
    is_baseline_correct = np.array(baseline_labels) == np.array(true_labels)
    calibration_error = _compute_calibration_error(confidences[is_accepted], is_correct[is_accepted])
    results = {
        setting.name: is_correct[is_known].mean(),
        f"{setting.name}, class mean": is_baseline_correct[is_known].mean(),
        f"{setting.name}, calibration error": calibration_error,
    }
    if setting.unknown_class_count:
        results[f"{setting.name}, unknown queries rejected"] = np.mean(~is_accepted[np.logical_not(is_known)])
    return results


def score_few_shot_classification(
    paths: list[Path], output_directory: Path, encoder_name: str | None
) -> dict[str, float]:
    """Classifies 40 episodes of each setting. No query shares a recording with a support video.

    Args:
        paths: Videos with UCF101's file names, from at least 26 classes.
        output_directory: Unused.
        encoder_name: The encoder, or None for the default.

    Returns:
        For each setting: the accuracy on queries of known classes, for which a rejection counts as an error; the same
        for the nearest class mean; the calibration error of the accepted queries; and the rejection rate of queries
        from unknown classes.
    """
    rng = np.random.default_rng(0)
    results: dict[str, float] = {}
    for setting in _SETTINGS:
        results |= _score_setting(paths, setting, encoder_name, rng)
    return results
