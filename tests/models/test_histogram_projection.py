import numpy as np
import pytest
from scipy.spatial.distance import pdist

from tcgl_jax.models.histogram_projection import fit_projection
from tcgl_jax.models.histograms import DESCRIPTOR_SIZE, get_mirror_permutation


@pytest.mark.parametrize(("direction_scale", "expected_gain"), [(0.4, 0.5), (2, 1.4)])
def test_fit_projection_matches_whitened_svd_with_direction_gain(direction_scale, expected_gain):
    rng = np.random.default_rng(0)
    axes = rng.normal(size=(3, DESCRIPTOR_SIZE))
    # Only the last axis changes sign under mirroring.
    axes += np.array([[1], [1], [-1]]) * axes[:, get_mirror_permutation()]
    coordinates = rng.normal(size=(30, 3)) * [3, 2, direction_scale]
    descriptors = np.float32(coordinates @ axes + 5)
    features = fit_projection(descriptors[:, None], 16).apply_with_mirror(descriptors).reshape(60, 16)

    rows = np.concatenate([coordinates * [1, 1, sign * expected_gain] for sign in (1, -1)]) @ axes
    left_vectors, singular_values, _ = np.linalg.svd(rows - rows.mean(0), full_matrices=False)
    expected = left_vectors * singular_values / np.sqrt(singular_values**2 + 0.2 * np.sum(singular_values**2))
    np.testing.assert_allclose(pdist(features), pdist(expected) * np.sqrt(60 * 16 / np.sum(expected**2)), rtol=1e-2)


def test_fit_projection_is_bounded_for_single_video():
    descriptors = np.ones((1, 4, DESCRIPTOR_SIZE), np.float32)
    assert np.abs(fit_projection(descriptors, 8).apply_with_mirror(descriptors[0] + 0.01)).max() < 100
