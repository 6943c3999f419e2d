"""The `few_shot` task: C-way K-shot recognition of classes that are absent from training."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, override

import numpy as np
from ml_collections import ConfigDict

from tcgl_jax.classification.class_means import (
    compute_episode_similarities,
    compute_mean_features,
    fit_video_descriptor,
    is_prediction_correct,
)
from tcgl_jax.classification.few_shot import FewShotMatcher
from tcgl_jax.config.validation import require
from tcgl_jax.data_pipelines.datasets.catalog import TEST, TRAIN, VALIDATION, Catalog
from tcgl_jax.data_pipelines.datasets.class_splits import create_few_shot_splits
from tcgl_jax.data_pipelines.sampling.episodes import EpisodeSampler, LabeledVideo
from tcgl_jax.models.tarn.few_shot import FewShotTARN
from tcgl_jax.reports.scores import Results
from tcgl_jax.tasks.components import episodic
from tcgl_jax.tasks.data_sources import FeatureSource
from tcgl_jax.tasks.experiment import Experiment, Outcome
from tcgl_jax.tasks.registry import register_task
from tcgl_jax.tasks.run_directory import RunDirectory
from tcgl_jax.tasks.splits import SplitPlan


class _Evaluation(NamedTuple):
    """The evaluation of a matcher with one number of shots.

    Attributes:
        results: The accuracies of the matcher and the baseline.
        episodes: [episodes, ways, 1 + shots], indices of test videos, with each class's query first.
        logits: [episodes, ways, ways], for each query and class.
    """

    results: Results
    episodes: np.ndarray
    logits: np.ndarray


def _create_sampler(config: ConfigDict, videos: Sequence[LabeledVideo], shots: int) -> EpisodeSampler:
    return EpisodeSampler(videos, config.episodes.ways, shots, config.episodes.share_groups)


def _train_matcher(experiment: Experiment) -> tuple[FewShotMatcher, int]:
    """Returns the matcher fitted to the training classes, and the step of its network, or 0 if it has none."""
    config = experiment.config
    dataset = experiment.dataset
    shots = config.episodes.shots
    architecture = episodic.get_tarn_config(config)
    train_features = episodic.compute_tarn_inputs(experiment, dataset.train)
    validation_features = episodic.compute_tarn_inputs(experiment, dataset.validation)
    validation_episodes = _create_sampler(config, dataset.validation, shots).sample_episodes(
        config.data.split_seed, config.episodes.validation
    )
    descriptor = None
    if architecture.corrects:
        train_labels = episodic.get_labels(dataset.train)
        descriptor = fit_video_descriptor(train_features, train_labels, validation_features, validation_episodes)
        train_descriptors = descriptor(train_features)

    def compute_prior(episodes: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the closed-form logits that the network corrects, if there are any."""
        if descriptor is None:
            return {}
        return {"prior": descriptor.logit_scale * compute_episode_similarities(train_descriptors, episodes)}

    def check_predictions(params: Any) -> np.ndarray:
        matcher = FewShotMatcher(architecture, params, descriptor)
        return is_prediction_correct(matcher.compute_episode_logits(validation_features, validation_episodes))

    params, best_step = episodic.train_tarn(
        experiment,
        FewShotTARN(architecture),
        train_features,
        sample_episode=functools.partial(_create_sampler(config, dataset.train, shots).sample_episode, config.seed),
        get_extra_inputs=compute_prior,
        check_predictions=check_predictions,
        validation_labels=episodic.get_labels(dataset.validation)[validation_episodes[:, :, 0]],
    )
    return FewShotMatcher(architecture, params, descriptor), best_step


def run_few_shot(experiment: Experiment) -> Outcome:
    """Trains and saves a matcher, and compares it with the nearest class mean on episodes of the test classes."""
    config = experiment.config
    test_videos = experiment.dataset.test
    episode_count = config.episodes.test
    matcher, best_step = _train_matcher(experiment)
    test_features = episodic.compute_tarn_inputs(experiment, test_videos)

    def evaluate_shots(shots: int, result_name: str) -> _Evaluation:
        episodes = _create_sampler(config, test_videos, shots).sample_episodes(config.data.split_seed, episode_count)
        logits = matcher.compute_episode_logits(test_features, episodes)
        baseline_scores = compute_episode_similarities(compute_mean_features(test_features), episodes)
        episode_ids = np.arange(episode_count).repeat(config.episodes.ways)
        results = episodic.compute_accuracy_results(
            is_prediction_correct(logits), is_prediction_correct(baseline_scores), episode_ids, result_name
        )
        return _Evaluation(results, episodes, logits)

    results, episodes, logits = evaluate_shots(config.episodes.shots, "accuracy")
    for shots in config.episodes.extra_shots:
        results |= evaluate_shots(shots, f"accuracy_{shots}_shot").results
    results |= {
        "baseline": "nearest class mean",
        "episodes": episode_count,
        "videos_evaluated": len(np.unique(episodes)),
    }
    episodic.save_model(experiment, matcher)

    query_indices = episodes[:, :, 0]
    # Each class of an episode has one query, so that query's label names the predicted class.
    predictions = episodic.get_labels(test_videos)[np.take_along_axis(query_indices, logits.argmax(-1), 1)]
    return Outcome(
        results | episodic.describe_evaluation(experiment, best_step),
        experiment.frozen_encoder,
        queries=[test_videos[index] for index in query_indices.ravel()],
        predictions=predictions.ravel().tolist(),
        prediction_description="the class predicted in an episode",
    )


def _require_enough_videos(config: ConfigDict, catalog: Catalog) -> None:
    """Raises `UserError` unless an episode can be sampled from each part of a class split."""
    shots = config.episodes.shots
    max_shots_by_part = {TRAIN: shots, VALIDATION: shots, TEST: max((shots, *config.episodes.extra_shots))}
    for part, max_shots in max_shots_by_part.items():
        entries = [entry for entry in catalog.entries if entry.split == part]
        _create_sampler(config, entries, max_shots).sample_episode(seed=0, position=0)


class FewShotTask(episodic.EpisodicTask):
    """Reads cached features, and runs on `classes.splits` splits of the classes."""

    @override
    def validate_config(self, config: ConfigDict, device_count: int) -> None:
        super().validate_config(config, device_count)
        require(config.tarn.matching != "attended", "tarn.matching=attended is only for the zero_shot task.")

    @override
    def plan_splits(self, config: ConfigDict, source: FeatureSource) -> SplitPlan:
        full_catalog = source.collection.get_catalog()
        class_splits = create_few_shot_splits(
            full_catalog.entries, config.episodes.ways, config.classes.splits, config.data.split_seed
        )
        catalogs = {
            split_number: episodic.apply_class_split(full_catalog, class_split)
            for split_number, class_split in enumerate(class_splits, start=1)
        }
        for catalog in catalogs.values():  # Too many shots must fail before any feature is extracted.
            _require_enough_videos(config, catalog)

        def open_experiment(split_config: ConfigDict, run_directory: RunDirectory) -> Experiment:
            return source.open_experiment(split_config, run_directory, catalogs[split_config.data.split_number])

        return SplitPlan(list(catalogs), open_experiment, run_few_shot)


register_task("few_shot", FewShotTask())
