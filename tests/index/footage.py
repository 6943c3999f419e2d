"""Synthetic videos for tests of duplicate detection."""

import numpy as np
import scipy.ndimage

FRAME_RATE = 20
# For each round part of the figure: its center's row and column, and how many pixels it moves down in a squat.
_BODY_PARTS = (22, 64, 24), (40, 44, 18), (40, 84, 18), (48, 64, 16), (70, 56, 6), (70, 74, 6)


def render_clouds(seed, seconds):
    """Returns uint8 frames `[T, 48, 64, 3]` of smooth noise that drifts over a static background."""
    rng = np.random.default_rng(seed)
    clouds = scipy.ndimage.gaussian_filter(rng.standard_normal((seconds * FRAME_RATE, 48, 64)), (4, 4, 4))
    background = scipy.ndimage.gaussian_filter(rng.standard_normal((48, 64, 3)), (5, 5, 0))
    frames = 128 + 40 * background / background.std() + 15 * clouds[..., None] / clouds.std()
    return frames.clip(0, 255).astype(np.uint8)


def render_exercise(seed):
    """Returns six seconds of a textured figure that squats in front of a fixed camera. `seed` jitters its path."""
    rng = np.random.default_rng(seed)
    times = np.arange(6 * FRAME_RATE) / FRAME_RATE
    background = scipy.ndimage.gaussian_filter(np.random.default_rng(0).standard_normal((96, 128, 3)), (4, 4, 0))
    frames = np.repeat([110 + 30 * background / background.std()], len(times), 0)
    squat_phase = np.sin(np.pi * times / 2)[:, None, None] ** 2
    for row, column, squat_depth in _BODY_PARTS:
        jitter = scipy.ndimage.gaussian_filter1d(rng.standard_normal((2, len(times), 1, 1)), FRAME_RATE / 4, axis=1)
        jitter *= 0.8 / jitter.std()
        y = np.arange(96)[:, None] - row - jitter[0] - squat_depth * squat_phase
        x = np.arange(128) - column - jitter[1]
        opacity = (10 - np.hypot(x, y)).clip(0, 1)[..., None]
        texture = 200 + 30 * (np.sin(x / 2) * np.sin(y / 2))[..., None]
        frames += opacity * (texture - frames)
    return frames.clip(0, 255).astype(np.uint8)
