import jax
import numpy as np
import pytest

from tcgl_jax.models.preprocessing.motion_region import locate_motion
from tests.models.synthetic_motion import render_clip


@pytest.mark.parametrize("center", [(18, 44), (46, 20)])
def test_locate_motion_returns_subject_region_or_whole_frame_if_camera_moves(center):
    subject_clip = render_clip(subject_velocity=(2, 0), center=center, radius=5)
    panning_clip = render_clip(camera_velocity=(2, 0))
    region_edges = np.float32([0, 1])
    subject_bounds, panning_bounds = jax.jit(locate_motion, static_argnums=1)(
        np.stack([subject_clip, panning_clip]), 2, region_edges
    )
    np.testing.assert_allclose(subject_bounds, np.add.outer(center, [-16, 16]), atol=2)
    np.testing.assert_allclose(panning_bounds, [[-0.5, 63.5]] * 2, atol=1)
