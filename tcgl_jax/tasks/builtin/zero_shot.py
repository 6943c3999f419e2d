"""The `zero_shot` task: recognition of unseen classes from their class embeddings alone."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, override

import numpy as np
from ml_collections import ConfigDict

from tcgl_jax.classification.class_means import compute_mean_features
from tcgl_jax.classification.ridge import RidgeClassifier, select_hyperparameters
from tcgl_jax.classification.zero_shot import ZeroShotMatcher, load_class_embeddings, load_text_encoder
from tcgl_jax.config.validation import require
from tcgl_jax.data_pipelines.datasets.class_names import class_name_to_text
from tcgl_jax.data_pipelines.datasets.class_splits import create_zero_shot_splits, get_class_names
from tcgl_jax.data_pipelines.datasets.dataset import Video
from tcgl_jax.data_pipelines.sampling.episodes import EpisodeSampler
from tcgl_jax.encoders.base import Encoder
from tcgl_jax.encoders.registry import get_registered_encoder_names
from tcgl_jax.encoders.text import require_text_encoder
from tcgl_jax.errors import UserError
from tcgl_jax.features.segment_features import SegmentFeatures
from tcgl_jax.models.tarn.zero_shot import ZeroShotTARN
from tcgl_jax.tasks.components import episodic
from tcgl_jax.tasks.data_sources import FeatureSource
from tcgl_jax.tasks.experiment import Experiment, Outcome
from tcgl_jax.tasks.registry import register_task
from tcgl_jax.tasks.run_directory import RunDirectory
from tcgl_jax.tasks.splits import SplitPlan
from tcgl_jax.utils.files import compute_fingerprint
from tcgl_jax.utils.paths import parse_local_path

# `RidgeClassifier.feature_space_weight`, for the baseline and for the closed-form score that the matcher corrects.
_BASELINE_FEATURE_SPACE_WEIGHT = 0.0
_MATCHER_FEATURE_SPACE_WEIGHT = 0.5


class ClassSemantics(NamedTuple):
    """What is known about the classes without any of their videos.

    Attributes:
        class_names: The names of all C classes.
        embeddings: [C, E], with L2-normalized rows.
        compute_text_logits: Returns a video's logits [C] from the encoder's own video-text similarity. None unless
            the same encoder, such as X-CLIP, embeds both the videos and the class names.
    """

    class_names: list[str]
    embeddings: np.ndarray
    compute_text_logits: Callable[[SegmentFeatures], np.ndarray] | None


class _ClassSubset:
    """N videos, to be classified among only their own C classes.

    Attributes:
        class_names: [C], in sorted order.
        labels: [N], indices into `class_names`.
        class_embeddings: [C, E].
        video_features: [segments, frames, D] for each video.
        mean_features: [N, D].
        text_logits: [N, C], or None if the encoder cannot score class names.
    """

    def __init__(self, experiment: Experiment, semantics: ClassSemantics, videos: Sequence[Video]) -> None:
        self.class_names, self.labels = np.unique(episodic.get_labels(videos), return_inverse=True)
        if len(self.class_names) < 2:
            raise UserError(
                f"Each part of a class split needs >= 2 classes with readable videos, got {len(self.class_names)}. "
                "skipped.json lists the unreadable videos."
            )
        class_indices = [semantics.class_names.index(name) for name in self.class_names]
        self.class_embeddings = semantics.embeddings[class_indices]
        self.video_features = episodic.compute_tarn_inputs(experiment, videos)
        self.mean_features = compute_mean_features(self.video_features)
        self.text_logits = None
        if semantics.compute_text_logits:
            self.text_logits = np.stack(
                [semantics.compute_text_logits(experiment.extracted[video])[class_indices] for video in videos]
            )

    def fit_ridge(self, feature_space_weight: float, penalty: float, logit_scale: float) -> RidgeClassifier:
        """Returns a ridge classifier with the given hyperparameters, fitted to these videos."""
        ridge = RidgeClassifier.fit(self.mean_features, self.labels, self.class_embeddings, penalty)
        return dataclasses.replace(ridge, feature_space_weight=feature_space_weight, logit_scale=logit_scale)

    def compute_logits(self, matcher: ZeroShotMatcher) -> np.ndarray:
        """Returns the logits [N, C] of `matcher`."""
        return matcher.compute_class_logits(self.video_features, self.class_embeddings, self.text_logits)


def _train_network(
    experiment: Experiment, semantics: ClassSemantics, fit_prior: Callable[[_ClassSubset], RidgeClassifier | None]
) -> tuple[Any, int]:
    """Returns the result of `train_tarn`. `fit_prior` gives the ridge classifier to correct, if there is one."""
    config = experiment.config
    dataset = experiment.dataset
    architecture = episodic.get_tarn_config(config)
    train = _ClassSubset(experiment, semantics, dataset.train)
    validation = _ClassSubset(experiment, semantics, dataset.validation)
    prior_matcher = ZeroShotMatcher(architecture, None, fit_prior(train))
    prior_logits = train.compute_logits(prior_matcher)
    ways = min(config.episodes.ways, len(train.class_names))
    sampler = EpisodeSampler(dataset.train, ways, shots=0, share_groups=True)

    def get_extra_inputs(video_indices: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the class embeddings [B, ways, E] and the prior logits [B, ways, ways] of a batch of episodes."""
        labels = train.labels[video_indices]
        inputs = {"class_embeddings": train.class_embeddings[labels]}
        if architecture.corrects:
            inputs["prior"] = prior_logits[video_indices[:, :, None], labels[:, None]]
        return inputs

    def check_predictions(params: Any) -> np.ndarray:
        logits = validation.compute_logits(dataclasses.replace(prior_matcher, params=params))
        return np.asarray(logits.argmax(-1) == validation.labels)

    return episodic.train_tarn(
        experiment,
        ZeroShotTARN(architecture),
        train.video_features,
        sample_episode=lambda position: sampler.sample_episode(config.seed, position)[:, 0],
        get_extra_inputs=get_extra_inputs,
        check_predictions=check_predictions,
        validation_labels=validation.labels,
    )


def run_zero_shot(semantics: ClassSemantics, experiment: Experiment) -> Outcome:
    """Trains and saves a matcher on the seen classes, and compares it with ridge regression on the unseen classes."""
    config = experiment.config
    dataset = experiment.dataset
    architecture = episodic.get_tarn_config(config)
    seen = _ClassSubset(experiment, semantics, dataset.train + dataset.validation)
    unseen = _ClassSubset(experiment, semantics, dataset.test)
    baseline_hyperparameters, matcher_hyperparameters = select_hyperparameters(
        seen.mean_features,
        seen.labels,
        seen.class_embeddings,
        (_BASELINE_FEATURE_SPACE_WEIGHT, _MATCHER_FEATURE_SPACE_WEIGHT),
    )

    def fit_prior(subset: _ClassSubset) -> RidgeClassifier | None:
        """Returns None if the matcher corrects nothing, or corrects the encoder's text logits."""
        if not architecture.corrects or semantics.compute_text_logits:
            return None
        return subset.fit_ridge(_MATCHER_FEATURE_SPACE_WEIGHT, *matcher_hyperparameters)

    params, best_step = _train_network(experiment, semantics, fit_prior)
    matcher = ZeroShotMatcher(architecture, params, fit_prior(seen))
    predictions = unseen.compute_logits(matcher).argmax(-1)
    baseline = seen.fit_ridge(_BASELINE_FEATURE_SPACE_WEIGHT, *baseline_hyperparameters)
    baseline_predictions = baseline(unseen.mean_features, unseen.class_embeddings).argmax(-1)
    groups = np.array([video.group for video in dataset.test])
    results = episodic.compute_accuracy_results(
        predictions == unseen.labels, baseline_predictions == unseen.labels, groups
    )
    results |= {"baseline": "ridge regression", "videos_evaluated": len(dataset.test)}

    embedding_source = config.classes.vectors
    if embedding_source not in get_registered_encoder_names():
        embedding_source = str(parse_local_path(embedding_source).resolve())
    _, embedding_size = semantics.embeddings.shape
    episodic.save_model(experiment, matcher, vector_source=embedding_source, vector_length=embedding_size)
    return Outcome(
        results | episodic.describe_evaluation(experiment, best_step),
        experiment.frozen_encoder,
        queries=dataset.test,
        predictions=unseen.class_names[predictions].tolist(),
        prediction_description="the predicted class",
    )


def _create_text_scorer(encoder: Encoder, class_names: list[str]) -> Callable[[SegmentFeatures], np.ndarray]:
    """Returns a function from a video's features to its logit for each class name, memoized across splits."""
    score_outputs = require_text_encoder(encoder).create_label_scorer(list(map(class_name_to_text, class_names)))
    return functools.cache(lambda features: score_outputs(features.load_outputs()))


class ZeroShotTask(episodic.EpisodicTask):
    """Reads cached features and `classes.vectors`, and runs on `classes.splits` splits into seen and unseen classes."""

    config_keys = (*episodic.EpisodicTask.config_keys, "classes")

    @override
    def validate_config(self, config: ConfigDict, device_count: int) -> None:
        super().validate_config(config, device_count)
        require(
            config.classes.vectors,
            "classes.vectors is empty. Set it to a file of class embeddings or an encoder with a text tower.",
        )

    @override
    def plan_splits(self, config: ConfigDict, source: FeatureSource) -> SplitPlan:
        classes_config = config.classes
        catalog = source.collection.get_catalog()
        split_file = parse_local_path(classes_config.split_file) if classes_config.split_file else None
        class_names = get_class_names(catalog.entries)
        text_encoder = load_text_encoder(classes_config.vectors, source.encoder)
        class_embeddings = load_class_embeddings(classes_config.vectors, text_encoder, class_names)
        class_splits = create_zero_shot_splits(
            catalog.entries, classes_config.unseen, classes_config.splits, config.data.split_seed, split_file
        )
        uses_text_logits = config.tarn.corrects and text_encoder is source.encoder and source.encoder.supports_text
        text_scorer = _create_text_scorer(source.encoder, class_names) if uses_text_logits else None
        semantics = ClassSemantics(class_names, class_embeddings, text_scorer)

        def open_experiment(split_config: ConfigDict, run_directory: RunDirectory) -> Experiment:
            if text_encoder:  # Its embeddings cannot be hashed, because their rounding differs between devices.
                embeddings_fingerprint = run_directory.get_encoder_identity("vectors", text_encoder)
            else:
                embeddings_fingerprint = compute_fingerprint(class_embeddings.tolist())
            split_catalog = episodic.apply_class_split(catalog, class_splits[split_config.data.split_number - 1])
            return source.open_experiment(split_config, run_directory, split_catalog, vectors=embeddings_fingerprint)

        split_numbers = list(range(1, len(class_splits) + 1))
        return SplitPlan(split_numbers, open_experiment, functools.partial(run_zero_shot, semantics))


register_task("zero_shot", ZeroShotTask())
