"""Open-set calibration: converts similarity terms to class probabilities, and to the probability of an unknown class.

Two linear models share the terms that `transductive.py` computes. The first gives class logits, assuming that the video
belongs to a known class. The second gives the log odds that it does. Their weights are maximum likelihood fits on
X-CLIP features, from `python -m benchmarks accuracy videos weights --groups 12 25`.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_softmax, logit, softmax

# The named inputs of a linear model. Each broadcasts to [videos, classes].
Terms = Mapping[str, np.ndarray | float]

# A video is rejected as unknown only above this probability, because a false rejection discards a correct label.
UNKNOWN_CLASS_THRESHOLD = 0.7

_UNCALIBRATED_LOGIT_SCALE = 0.55
_LOGIT_SCALE_GRID = np.geomspace(1, 0.2, 9, dtype=np.float32)
_LOGIT_SCALE_PRIOR_WEIGHT = 3  # The weight of a penalty on log(scale) ** 2.
_EM_ITERATIONS = 8


class UnknownClassPrior(NamedTuple):
    """A prior on the fraction of videos that belong to unknown classes, and a bias correction for its estimate.

    The estimate is too low, because some videos of unknown classes resemble a known class.

    Attributes:
        log_odds: The log odds of the prior mean of the fraction.
        log_pseudo_count: The log of the prior's strength, in videos.
        log_odds_scale: The factor on the log odds of the estimated fraction.
        log_odds_shift: The offset on each video's final log odds of belonging to a known class.
    """

    log_odds: float
    log_pseudo_count: float
    log_odds_scale: float
    log_odds_shift: float


class CalibrationWeights(NamedTuple):
    """The fitted parameters of open-set calibration.

    Attributes:
        class_weights: The weight of each term in a class logit.
        known_class_weights: The weight of each term in a video's log odds of belonging to a known class.
        unknown_class_prior: The prior on the fraction of videos from unknown classes.
    """

    class_weights: dict[str, float]
    known_class_weights: dict[str, float]
    unknown_class_prior: UnknownClassPrior


CALIBRATION_WEIGHTS = CalibrationWeights(
    class_weights={
        "prototype_similarity": 4.86,
        "smoothed_similarity": 5.35,
        "nearest_similarity": 3.92,
        "excess_order_score": 58.08,
        "validated_order_score": 69.92,
    },
    known_class_weights={
        "prototype_similarity": 6.83,
        "nearest_similarity": 1.49,
        "excess_order_score": 101.01,
        "class_density": -1.61,
        "density_weighted_similarity": 6.41,
        "support_consistency": -3.18,
        "support_size": 1.12,
        "small_collection": -4.91,
        "few_clusters": 9.28,
        "bias": -3.21,
    },
    unknown_class_prior=UnknownClassPrior(
        log_odds=-4.15, log_pseudo_count=4.64, log_odds_scale=1.28, log_odds_shift=-1.49
    ),
)


def compute_weighted_sum(terms: Terms, weights: dict[str, float]) -> np.ndarray:
    """Returns the sum of `weights[name] * terms[name]` over the names in `weights`, as an array [videos, classes]."""
    return np.asarray(sum(weight * terms[name] for name, weight in weights.items()))


def compute_class_probabilities(
    terms: Terms, support_indices: np.ndarray, support_labels: np.ndarray, is_calibrated: bool
) -> np.ndarray:
    """Computes closed-set class probabilities.

    The softmax temperature is fitted to the leave-one-out predictions on the support videos. If those are often
    wrong, the classes are harder to separate than usual, and all predictions become less confident.

    Args:
        terms: The terms of N videos and C classes, from `TransductiveClassifier.compute_class_terms`.
        support_indices: The indices of the labeled videos, [S].
        support_labels: Their labels in `range(C)`, [S].
        is_calibrated: Whether the encoder has a similarity calibration. If not, the logits are scaled down.

    Returns:
        Probabilities [N, C] whose rows sum to 1.
    """
    logits = compute_weighted_sum(terms, CALIBRATION_WEIGHTS.class_weights)
    if not is_calibrated:
        logits = logits * _UNCALIBRATED_LOGIT_SCALE

    can_leave_out = np.bincount(support_labels)[support_labels] > 1
    held_out_logits = logits[support_indices[can_leave_out]]
    held_out_labels = support_labels[can_leave_out]
    log_probabilities = log_softmax(_LOGIT_SCALE_GRID[:, None, None] * held_out_logits, axis=-1)  # [scales, videos, C]
    log_likelihoods = log_probabilities[:, np.arange(len(held_out_labels)), held_out_labels].sum(axis=1)
    log_posteriors = log_likelihoods - _LOGIT_SCALE_PRIOR_WEIGHT * np.log(_LOGIT_SCALE_GRID) ** 2
    return np.asarray(softmax(_LOGIT_SCALE_GRID[np.argmax(log_posteriors)] * logits, axis=-1))


def compute_known_class_probability(
    log_odds: np.ndarray, prior: UnknownClassPrior = CALIBRATION_WEIGHTS.unknown_class_prior
) -> np.ndarray:
    """Computes each video's probability of belonging to a known class.

    The fraction of videos from unknown classes is estimated from all the videos, by expectation-maximization.

    Args:
        log_odds: Each video's log likelihood ratio of a known class to an unknown one, [N].
        prior: The prior on the fraction of videos from unknown classes.

    Returns:
        Probabilities [N].
    """
    prior_fraction = expit(prior.log_odds)
    pseudo_count = np.exp(prior.log_pseudo_count)
    unknown_fraction = prior_fraction
    for _ in range(_EM_ITERATIONS):
        known_probabilities = expit(log_odds - float(logit(unknown_fraction)))
        unknown_count = (1 - known_probabilities).sum()
        unknown_fraction = (unknown_count + prior_fraction * pseudo_count) / (len(log_odds) + pseudo_count)
    return np.asarray(expit(log_odds - float(prior.log_odds_scale * logit(unknown_fraction)) + prior.log_odds_shift))
