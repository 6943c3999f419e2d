import jax
import numpy as np

from tcgl_jax.models.preprocessing.transforms import Preprocessing
from tests.models.synthetic_motion import render_clip, to_rgb
from tests.support import make_seeded_clips

# Mirroring negates the first channel of a flow input, which is the horizontal flow.
MIRROR_CHANNEL_SIGNS = np.array([-1, 1, 1])


def test_motion_input_subtracts_temporal_mean():
    clips = make_seeded_clips((2, 4, 3, 3, 3))
    np.testing.assert_allclose(Preprocessing("motion")(clips), (clips - clips.mean(1, keepdims=True)) / 255, atol=1e-6)


def test_color_jitter_is_shared_within_tuple_and_differs_between_tuples():
    clips = np.broadcast_to(make_seeded_clips((4, 5, 5, 3)), (2, 3, 4, 5, 5, 3))
    x = np.asarray(Preprocessing("rgb", color_jitter=0.4)(clips, jax.random.key(0)))
    np.testing.assert_array_equal(x[:, 0], x[:, 2])
    assert np.abs(x[0] - x[1]).mean() > 0.01


def test_flow_input_is_zero_for_static_clips_and_mirror_equivariant():
    clips = make_seeded_clips((2, 4, 6, 6, 3))
    static_clips = clips[:, :1].repeat(4, 1)
    preprocess = jax.jit(Preprocessing("flow"))
    np.testing.assert_allclose(preprocess(static_clips), np.zeros(clips.shape), atol=1e-5)
    expected = preprocess(clips)[..., ::-1, :] * MIRROR_CHANNEL_SIGNS
    np.testing.assert_allclose(preprocess(clips[..., ::-1, :]), expected, atol=1e-4)


def test_flow_input_is_equal_for_grayscale_and_rgb_clips():
    clips = make_seeded_clips((2, 4, 9, 9, 3))
    luma = clips @ np.float32([[0.299], [0.587], [0.114]])
    np.testing.assert_allclose(Preprocessing("flow")(luma), Preprocessing("flow")(clips), atol=1e-3)


def test_region_flow_input_is_zero_for_static_clips_and_mirror_equivariant():
    clip = to_rgb(render_clip(subject_velocity=(2, 1), center=(30, 24)))
    preprocess = jax.jit(Preprocessing("region_flow", region_size=16))
    x, mirrored_x, static_x = preprocess(np.stack([clip, clip[:, :, ::-1], clip[:1].repeat(4, 0)]))
    np.testing.assert_allclose(mirrored_x, x[:, :, ::-1] * MIRROR_CHANNEL_SIGNS, atol=0.02)
    assert np.median(x[:, 6:10, 6:10, 0]) > 0.5
    np.testing.assert_allclose(static_x, 0, atol=1e-3)


def test_has_motion_lowers_threshold_for_dark_clips():
    dark_clip = to_rgb(render_clip(subject_velocity=(2, 0)) * 8 / 255)
    bright_clip = dark_clip + 120
    assert Preprocessing("region_flow").has_motion(np.stack([dark_clip, bright_clip])).tolist() == [True, False]
