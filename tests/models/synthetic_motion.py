"""Synthetic clips with known subject and camera motion."""

import numpy as np
import scipy.ndimage

FRAME_SIZE = 64


def make_texture(seed):
    """Returns a periodic random image [64, 64] in [0, 1], with detail at three scales."""
    noise = np.random.default_rng(seed).random((FRAME_SIZE, FRAME_SIZE))
    texture = sum(sigma * scipy.ndimage.gaussian_filter(noise, sigma, mode="wrap") for sigma in (1, 2, 5))
    return (texture - texture.min()) / np.ptp(texture)


def render_clip(subject_velocity=(0, 0), camera_velocity=(0, 0), frame_count=4, center=(32, 32), radius=12):
    """Renders a textured disk on a textured background.

    Args:
        subject_velocity: The disk's velocity (right, down) relative to the background, in pixels per frame.
        camera_velocity: The background's velocity (right, down), in pixels per frame.
        frame_count: The number of frames.
        center: The disk's position (row, column) in the middle of the clip.
        radius: The disk's radius, in pixels.

    Returns:
        Grayscale frames [frame_count, 64, 64] in [0, 1].
    """
    rows, columns = np.indices((FRAME_SIZE, FRAME_SIZE))
    frames = []
    for time in np.arange(frame_count) - (frame_count - 1) / 2:
        background_offset = time * np.array(camera_velocity)[::-1]
        subject_offset = time * np.add(subject_velocity, camera_velocity)[::-1]
        background = scipy.ndimage.shift(make_texture(0), background_offset, mode="grid-wrap")
        subject = scipy.ndimage.shift(make_texture(1), subject_offset, mode="grid-wrap")
        center_row, center_column = center + subject_offset
        is_subject = np.hypot(rows - center_row, columns - center_column) < radius
        frames.append(np.where(is_subject, subject, background))
    return np.float32(frames).clip(0, 1)


def to_rgb(gray):
    """Converts grayscale frames [..., H, W] in [0, 1] to uint8 [..., H, W, 3]."""
    return np.uint8((255 * gray).round())[..., None].repeat(3, -1)
