import numpy as np
import pytest

from tcgl_jax.index.duplicates.alignment import align_videos
from tcgl_jax.index.duplicates.change_signals import ChangeSignal

FRAME_COUNT = 6000


def render_fixed_camera_signature(rng, background, digit_brightness):
    """Returns a signature `[T, 16, 16]` with drifting exposure, a clock in the corner and 19 passers-by."""
    exposure = 1 + 0.03 * np.sin(np.cumsum(rng.normal(0, 0.05, FRAME_COUNT)))
    signature = background * exposure[:, None, None] + rng.normal(0, 0.1, (FRAME_COUNT, 16, 16))
    signature[:, :2, 14] += digit_brightness[np.arange(FRAME_COUNT) // 10 % 10, None]
    delays = rng.integers(0, 150, 19)
    delays[4] = 0  # One passer-by arrives at the same time in every recording.
    pixels = np.arange(16)
    for start in np.arange(50, FRAME_COUNT - 400, 300) + delays:
        columns = np.linspace(-2, 17, rng.integers(30, 120))[:, None, None]
        row = rng.uniform(6, 11)
        figure = np.exp(-((pixels - columns) ** 2 / 1.5 + (pixels[:, None] - row) ** 2 / 6))
        signature[start : start + len(columns)] += rng.uniform(20, 60) * figure
    return signature.astype(np.float32)


def test_align_videos_matches_excerpt_but_not_another_recording_of_fixed_camera():
    rng = np.random.default_rng(0)
    background = rng.uniform(40, 200, (16, 16))
    digit_brightness = rng.uniform(0, 12, 10)
    signature = render_fixed_camera_signature(rng, background, digit_brightness)
    signal = ChangeSignal(signature)
    other_recording = ChangeSignal(render_fixed_camera_signature(rng, background, digit_brightness))
    for start in range(0, 2000, 100):
        assert align_videos(signal, slice(start, start + 100), other_recording) is None

    overlap = align_videos(ChangeSignal(signature[1234:3234]), slice(0, 100), signal)
    assert (overlap.start, overlap.other_start, overlap.duration_seconds) == pytest.approx((0, 123.4, 200), abs=0.1)
