"""Fits the linear map from histogram descriptors to their part of an embedding. It needs no labels."""

from typing import NamedTuple

import numpy as np

from tcgl_jax.models.histograms import get_mirror_permutation

# An antisymmetric component, which changes sign under mirroring, gets a gain that grows with its fraction of the total
# variance. A minor one is halved, so an action still matches its mirror image. A major one, such as the direction of a
# swipe, is amplified. The gain is interpolated linearly between these two points.
_ANTISYMMETRIC_VARIANCE_FRACTIONS = (0.06, 0.085)
_ANTISYMMETRIC_GAINS = (0.5, 1.4)
# A principal component with this fraction of the total variance is scaled by 1 / sqrt(2). Smaller ones change less.
_WHITENING_THRESHOLD = 0.2
# Below this total variance the videos are nearly identical, and standardizing them would amplify rounding errors.
_MIN_TOTAL_VARIANCE = 1e-3
_VARIANCE_EPSILON = 1e-12
_RANGE_FINDER_OVERSAMPLING = 32


class Projection(NamedTuple):
    """The map `descriptors @ matrix - offset`, whose outputs have zero mean and, on average, unit variance.

    Attributes:
        matrix: The weights [D, features].
        offset: The projection of the mean descriptor, [features].
    """

    matrix: np.ndarray
    offset: np.ndarray

    def apply_with_mirror(self, descriptors: np.ndarray) -> np.ndarray:
        """Maps `descriptors` [N, D] to [2, N, features]: their projections, and those of the mirrored clips."""
        return np.stack([descriptors, descriptors[:, get_mirror_permutation()]]) @ self.matrix - self.offset


def _compute_principal_components(samples: np.ndarray, component_count: int) -> np.ndarray:
    """Returns the leading components [D, component_count] of centered `samples` [N, D], by randomized PCA."""
    basis_shape = (samples.shape[1], component_count + _RANGE_FINDER_OVERSAMPLING)
    random_basis = np.random.default_rng(0).standard_normal(basis_shape, np.float32)
    basis = np.linalg.qr(samples.T @ (samples @ random_basis)).Q
    coordinates = samples @ basis
    ascending_eigenvectors = np.linalg.eigh(coordinates.T @ coordinates).eigenvectors
    return basis @ ascending_eigenvectors[:, ::-1][:, :component_count]


def _compute_gains(variances: np.ndarray, symmetric_count: int) -> np.ndarray:
    """Returns the scale of each component, given their `variances`. The first `symmetric_count` are symmetric."""
    gains = np.interp(variances / variances.sum(), _ANTISYMMETRIC_VARIANCE_FRACTIONS, _ANTISYMMETRIC_GAINS)
    gains[:symmetric_count] = 1
    gains /= np.sqrt(gains**2 * variances + _WHITENING_THRESHOLD * np.sum(gains**2 * variances))
    gains /= np.sqrt(np.mean(gains**2 * variances))
    return gains * min(1.0, float(variances.sum() / _MIN_TOTAL_VARIANCE) ** 0.5)


def fit_projection(descriptors: np.ndarray, feature_count: int) -> Projection:
    """Fits a partially whitened PCA to the descriptors of clips and of their mirror images.

    Two thirds of the components are symmetric, or unchanged by mirroring. The last third are antisymmetric.

    Args:
        descriptors: The results of `compute_descriptors`, [videos, clips, D].
        feature_count: The number of components.

    Returns:
        The projection to `feature_count` features.
    """
    mirror_permutation = get_mirror_permutation()
    antisymmetric_count = feature_count // 3
    symmetric_count = feature_count - antisymmetric_count
    mean = descriptors.mean((0, 1))
    mean = (mean + mean[mirror_permutation]) / 2
    centered_descriptors = descriptors - mean

    component_blocks = []
    for sign, component_count in ((1, symmetric_count), (-1, antisymmetric_count)):
        samples = centered_descriptors + sign * centered_descriptors[..., mirror_permutation]
        block = _compute_principal_components(samples.reshape(-1, len(mirror_permutation)), component_count)
        # Components beyond the rank of `samples` are arbitrary, so the symmetry is imposed again.
        component_blocks.append((block + sign * block[mirror_permutation]) / 2)
    components = np.hstack(component_blocks)

    variances = np.mean((centered_descriptors.mean(1) @ components) ** 2, 0) + _VARIANCE_EPSILON
    gains = _compute_gains(variances, symmetric_count)
    # A rotation preserves cosine similarities. It spreads each component over all features, so that a linear probe's
    # standardization does not amplify the minor components, and dropout does not remove a major one.
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((feature_count, feature_count))).Q
    matrix = ((components * gains) @ rotation).astype(np.float32)
    return Projection(matrix, mean @ matrix)
