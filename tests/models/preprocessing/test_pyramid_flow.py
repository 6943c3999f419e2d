import jax
import jax.numpy as jnp
import numpy as np
import scipy.ndimage
from hypothesis import given, settings
from hypothesis import strategies as st

from tcgl_jax.models.preprocessing.pyramid_flow import (
    compute_pyramid_flow,
    estimate_camera_motion,
    normalize_exposure,
    warp_images,
)
from tests.models.synthetic_motion import FRAME_SIZE, make_texture, render_clip


@jax.jit
def compute_flow_and_camera_motion(gray):
    """Returns the flow [T, H, W, 2] and the camera motion [T, 2]."""
    u, v = compute_pyramid_flow(normalize_exposure(gray), FRAME_SIZE)
    return jnp.stack([u, v], -1), jnp.stack(estimate_camera_motion(u, v), -1)[:, 0, 0]


@settings(max_examples=15)
@given(st.floats(-5, 5), st.floats(-5, 5), st.sampled_from([255, 12]))
def test_pyramid_flow_recovers_fast_translation_at_any_exposure(velocity_x, velocity_y, white_level):
    gray = (render_clip(camera_velocity=(velocity_x, velocity_y)) * white_level).round() / 255
    flow, _ = compute_flow_and_camera_motion(gray)
    np.testing.assert_allclose(np.median(flow[:, 12:-12, 12:-12], (1, 2)), [[velocity_x, velocity_y]] * 4, atol=0.3)


def test_estimate_camera_motion_ignores_moving_subject():
    clip = render_clip(subject_velocity=(-2, 1), camera_velocity=(3, -1), radius=16)
    flow, camera_motion = compute_flow_and_camera_motion(clip)
    np.testing.assert_allclose(camera_motion, [[3, -1]] * 4, atol=0.4)
    subject_flow = np.median(flow[1, 26:38, 26:38], (0, 1))
    np.testing.assert_allclose(subject_flow - camera_motion[1], [-2, 1], atol=0.4)


def test_warp_images_matches_scipy():
    image = np.float32(make_texture(0))
    u, v = np.random.default_rng(0).normal(0, 4, (2, FRAME_SIZE, FRAME_SIZE))
    expected = scipy.ndimage.map_coordinates(image, np.indices(image.shape) + np.array([v, u]), order=1, mode="nearest")
    np.testing.assert_allclose(jax.jit(warp_images)(image, u, v), expected, atol=1e-3)
