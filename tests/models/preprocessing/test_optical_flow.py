import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tcgl_jax.models.preprocessing.optical_flow import compute_optical_flow


@jax.jit
def compute_stacked_flow(gray):
    return jnp.stack(compute_optical_flow(gray), -1)


@settings(max_examples=20)
@given(st.floats(-1, 1), st.floats(-1, 1))
def test_optical_flow_recovers_translation(velocity_x, velocity_y):
    t, y, x = np.indices((3, 24, 32))
    gray = 0.5 + 0.25 * np.sin(0.7 * (x - velocity_x * t)) + 0.25 * np.sin(0.7 * (y - velocity_y * t))
    interior_flow = compute_stacked_flow(gray)[:, 3:-3, 3:-3]
    np.testing.assert_allclose(np.median(interior_flow, (1, 2)), [[velocity_x, velocity_y]] * 2, atol=0.1)


def test_optical_flow_solves_weighted_least_squares_at_each_pixel():
    gray = np.random.default_rng(0).random((2, 5, 6))
    (flow,) = compute_stacked_flow(gray)
    dy, dx = np.gradient(gray.mean(0))
    gradients = np.stack([dx.ravel(), dy.ravel()], -1)
    dt = (gray[1] - gray[0]).ravel()
    rows, columns = np.indices((5, 6))
    for row, column in np.ndindex(5, 6):
        weights = np.exp(-((rows - row) ** 2 + (columns - column) ** 2) / 2).ravel()
        weighted_gradients = gradients.T * weights / weights.sum()
        expected = np.linalg.solve(weighted_gradients @ gradients + 1e-3 * np.eye(2), -weighted_gradients @ dt)
        np.testing.assert_allclose(flow[row, column], expected, atol=1e-4)
