"""Fits `open_set_calibration.CALIBRATION_WEIGHTS` by maximum likelihood."""

import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

import tcgl_jax
from benchmarks.accuracy.calibration_episodes import UNKNOWN_CLASS, Episode, sample_episodes
from tcgl_jax.classification.open_set_calibration import (
    CALIBRATION_WEIGHTS,
    Terms,
    UnknownClassPrior,
    compute_class_probabilities,
    compute_known_class_probability,
)
from tcgl_jax.classification.transductive import SEGMENT_COUNT, TransductiveClassifier
from tcgl_jax.config.keys import DEFAULT_ENCODERS
from tcgl_jax.data_pipelines.video.worker_pool import reorder_by_index
from tcgl_jax.encoders.base import ClipSelection
from tcgl_jax.encoders.calibration import Calibration
from tcgl_jax.encoders.routing import get_calibration
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.features.extraction import ExtractionRequest
from tcgl_jax.utils.arrays import l2_normalize

_MAX_CLASSIFIED_QUERIES = 20  # per episode, in the fit of the class weights
_MIN_LOSS_DENOMINATOR = 4  # An episode with fewer queries has proportionally less weight.
_PARAMETER_SCALE_DIVISOR = 30


class _EpisodeTerms(NamedTuple):
    """The inputs and targets of both fits for one episode.

    Attributes:
        class_terms: The terms of the class logits, [queries of known classes, classes, terms].
        class_labels: The class indices of those queries.
        known_class_terms: The terms of the log odds that a query's class is known, [queries, terms].
        is_known: Whether each query's class is known.
    """

    class_terms: np.ndarray
    class_labels: np.ndarray
    known_class_terms: np.ndarray
    is_known: np.ndarray


def _compute_timelines(encoder: tcgl_jax.Encoder, paths: Sequence[Path]) -> np.ndarray:
    """Returns features [videos, SEGMENT_COUNT, D]."""
    results = encoder.extract([ExtractionRequest(path) for path in paths], ClipSelection(), FeatureCache())
    return np.stack([segments[0].get_timeline(SEGMENT_COUNT) for segments in reorder_by_index(results)])


def _stack_terms(terms: Terms, names: Iterable[str]) -> np.ndarray:
    """Returns the terms in `names` as one array [videos, classes, terms]."""
    return np.stack(np.broadcast_arrays(*(terms[name] for name in names)), -1).astype(float)


def _compute_episode_terms(episode: Episode, calibration: Calibration | None) -> _EpisodeTerms:
    timelines, support_labels, query_labels = episode
    support_indices = np.arange(len(support_labels))
    query_slice = slice(len(support_labels), None)
    classifier = TransductiveClassifier.from_embeddings(l2_normalize(timelines.mean(1)), calibration)
    class_terms = classifier.compute_class_terms(support_indices, support_labels, timelines)
    probabilities = compute_class_probabilities(class_terms, support_indices, support_labels, is_calibrated=True)
    known_class_terms = classifier.compute_known_class_terms(
        class_terms, probabilities, support_indices, support_labels
    )

    query_class_terms = _stack_terms(class_terms, CALIBRATION_WEIGHTS.class_weights)[query_slice]
    query_known_class_terms = _stack_terms(known_class_terms, CALIBRATION_WEIGHTS.known_class_weights)[query_slice]
    is_known = query_labels != UNKNOWN_CLASS
    return _EpisodeTerms(
        class_terms=query_class_terms[is_known][:_MAX_CLASSIFIED_QUERIES],
        class_labels=query_labels[is_known][:_MAX_CLASSIFIED_QUERIES],
        known_class_terms=np.einsum("nc,nct->nt", probabilities[query_slice], query_known_class_terms),
        is_known=is_known,
    )


def _compute_class_losses(episode: _EpisodeTerms, weights: np.ndarray) -> np.ndarray:
    """Returns the negative log likelihood of each query's class."""
    log_probabilities = log_softmax(episode.class_terms @ weights, -1)
    return -log_probabilities[np.arange(len(episode.class_labels)), episode.class_labels]


def _compute_known_class_losses(episode: _EpisodeTerms, parameters: np.ndarray) -> np.ndarray:
    """Returns the negative log likelihood of each query's `is_known`. `parameters` has the weights, then the prior."""
    weights, prior_fields = np.split(parameters, [len(CALIBRATION_WEIGHTS.known_class_weights)])
    probabilities = compute_known_class_probability(
        episode.known_class_terms @ weights, UnknownClassPrior(*prior_fields)
    )
    return -np.log(np.where(episode.is_known, probabilities, 1 - probabilities) + 1e-5)


def _fit_parameters(
    compute_losses: Callable[[_EpisodeTerms, np.ndarray], np.ndarray],
    episodes: Sequence[_EpisodeTerms],
    initial_parameters: dict[str, float],
) -> dict[str, float]:
    """Minimizes the sum of the episodes' mean losses with BFGS, and returns the rounded parameters by name."""
    initial_values = np.array(list(initial_parameters.values()))
    scales = np.abs(initial_values).clip(min=1) / _PARAMETER_SCALE_DIVISOR  # Gives the variables similar magnitudes.

    def compute_total_loss(scaled_values: np.ndarray) -> float:
        episode_losses = (compute_losses(episode, scaled_values * scales) for episode in episodes)
        return sum(losses.sum() / max(_MIN_LOSS_DENOMINATOR, len(losses)) for losses in episode_losses)

    solution = minimize(compute_total_loss, initial_values / scales, method="BFGS", options={"gtol": 0.1})
    return dict(zip(initial_parameters, (solution.x * scales).round(2).tolist(), strict=True))


def fit_calibration_weights(
    paths: list[Path], output_directory: Path, encoder_name: str | None
) -> dict[str, dict[str, float]]:
    """Fits the weights, starting from their current values.

    The known-class weights are fitted to probabilities from the current class weights. After updating the class
    weights in the source, run the fit again.

    Args:
        paths: Videos with UCF101's file names, from at least 24 classes.
        output_directory: Where to write generated videos.
        encoder_name: The encoder, or None for the default of `classify --examples`.

    Returns:
        New values for the fields of `CALIBRATION_WEIGHTS`.
    """
    encoder = tcgl_jax.load_encoder(encoder_name or DEFAULT_ENCODERS["examples"])
    calibration = get_calibration(encoder, "example")
    episodes = sample_episodes(paths, output_directory, functools.partial(_compute_timelines, encoder))
    episode_terms = [_compute_episode_terms(episode, calibration) for episode in episodes]

    terms_with_known_queries = [terms for terms in episode_terms if terms.is_known.any()]
    class_weights = _fit_parameters(_compute_class_losses, terms_with_known_queries, CALIBRATION_WEIGHTS.class_weights)
    initial_parameters = CALIBRATION_WEIGHTS.known_class_weights | CALIBRATION_WEIGHTS.unknown_class_prior._asdict()
    parameters = _fit_parameters(_compute_known_class_losses, episode_terms, initial_parameters)
    return {
        "class_weights": class_weights,
        "known_class_weights": {name: parameters[name] for name in CALIBRATION_WEIGHTS.known_class_weights},
        "unknown_class_prior": {name: parameters[name] for name in UnknownClassPrior._fields},
    }
