import numpy as np
import pytest

from tcgl_jax.classification.ridge import solve_ridge


@pytest.mark.parametrize("row_count", [4, 30])
def test_solve_ridge_matches_augmented_least_squares(row_count):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((row_count, 9))
    y = rng.standard_normal((row_count, 3))
    augmented_x = np.vstack([x, np.sqrt(0.1 * np.sum(x**2)) * np.eye(9)])
    augmented_y = np.vstack([y, np.zeros((9, 3))])

    expected, *_ = np.linalg.lstsq(augmented_x, augmented_y)
    np.testing.assert_allclose(solve_ridge(x, y, penalty=0.1), expected, atol=1e-8)
