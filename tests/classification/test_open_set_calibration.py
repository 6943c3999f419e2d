import numpy as np
import pytest
from scipy.special import expit, logit

from tcgl_jax.classification.open_set_calibration import UnknownClassPrior, compute_known_class_probability


@pytest.mark.parametrize("unknown_fraction", [0.1, 0.5, 0.9])
def test_known_class_probability_matches_true_posterior(unknown_fraction):
    rng = np.random.default_rng(0)
    is_known = rng.random(5000) > unknown_fraction
    # The log likelihood ratio of two unit Gaussians whose means differ by 3.
    log_odds = 3 * (rng.standard_normal(5000) + 3 * is_known - 1.5)
    prior = UnknownClassPrior(log_odds=-2, log_pseudo_count=3, log_odds_scale=1, log_odds_shift=0)

    expected = expit(log_odds - logit(unknown_fraction))
    np.testing.assert_allclose(compute_known_class_probability(log_odds, prior), expected, atol=0.04)
