"""Winograd's minimal filtering algorithm F(m, k): m outputs of a kernel of size k from m + k - 1 multiplications."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial

# Small points of mixed sign keep the float32 error near 3e-6, even when transforms are nested over three axes.
_INTERPOLATION_POINTS = (0.0, 1.0, -1.0, 2.0, -0.5)


class WinogradTransforms(NamedTuple):
    """The matrices of `y = outputs.T @ ((kernel @ w) * (inputs @ x))`, with p = m + k - 1 transform points.

    Attributes:
        inputs: The input transform [p, p], which is B^T in Lavin and Gray (2016).
        kernel: The kernel transform [p, k], which is G.
        outputs: The output transform [p, m], which is A.
    """

    inputs: np.ndarray
    kernel: np.ndarray
    outputs: np.ndarray


def _make_vandermonde_matrix(points: np.ndarray, column_count: int) -> np.ndarray:
    """Returns the matrix that evaluates a polynomial with `column_count` coefficients at `points` and at infinity."""
    return np.vstack([np.vander(points, column_count, increasing=True), np.eye(column_count)[-1]])


@functools.cache
def get_winograd_transforms(tile_size: int, kernel_size: int) -> WinogradTransforms:
    """Returns the Toom-Cook matrices of F(`tile_size`, `kernel_size`)."""
    points = np.array(_INTERPOLATION_POINTS[: tile_size + kernel_size - 2])
    lagrange_numerators, lagrange_denominators = [], []
    for index, point in enumerate(points):
        other_points = np.delete(points, index)
        lagrange_numerators.append(np.append(polynomial.polyfromroots(other_points), 0))
        lagrange_denominators.append(np.prod(point - other_points))
    # The last row of each matrix belongs to the point at infinity.
    return WinogradTransforms(
        inputs=np.vstack([*lagrange_numerators, polynomial.polyfromroots(points)]),
        kernel=_make_vandermonde_matrix(points, kernel_size) / np.append(lagrange_denominators, 1)[:, None],
        outputs=_make_vandermonde_matrix(points, tile_size),
    )
