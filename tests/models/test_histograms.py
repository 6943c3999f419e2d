import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tcgl_jax.models.histograms import DESCRIPTOR_SIZE, compute_descriptors, get_mirror_permutation
from tests.models.synthetic_motion import render_clip, to_rgb


def compute_descriptor(clip):
    """Returns the descriptor of a 64x64 `clip`, after subsampling it to 16x16."""
    return np.asarray(jax.jit(compute_descriptors)(clip[None, :, ::4, ::4]))[0]


def render_turn(speed):
    """Renders a subject that moves right and then down."""
    return np.concatenate([render_clip((speed, 0), frame_count=3), render_clip((0, speed), frame_count=3)])


@settings(max_examples=10)
@given(st.integers(0, 2**32 - 1))
def test_mirror_permutation_gives_descriptor_of_mirrored_clip(seed):
    clip = np.random.default_rng(seed).integers(0, 256, (6, 16, 16, 3), np.uint8).repeat(4, 1).repeat(4, 2)
    permutation = get_mirror_permutation()
    assert sorted(permutation) == list(range(DESCRIPTOR_SIZE))
    np.testing.assert_allclose(compute_descriptor(clip[:, :, ::-1]), compute_descriptor(clip)[permutation], atol=2e-3)


def test_descriptor_is_more_sensitive_to_direction_order_and_speed_than_to_exposure():
    clip = render_turn(speed=3)

    def compute_distance(other_clip):
        return np.linalg.norm(compute_descriptor(to_rgb(other_clip)) - compute_descriptor(to_rgb(clip)))

    motion_distances = {
        "mirrored": compute_distance(clip[..., ::-1]),
        "reversed": compute_distance(clip[::-1]),
        "halves_swapped": compute_distance(np.roll(clip, 3, 0)),
        "slower": compute_distance(render_turn(speed=1)),
    }
    exposure_distance = compute_distance(clip / 4)
    assert min(motion_distances.values()) > 2 * exposure_distance, (motion_distances, exposure_distance)
