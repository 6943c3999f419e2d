"""Job functions for `video.worker_pool` that decode videos for duplicate detection.

A temporal signature is a video as tiny grayscale frames at a fixed rate, which is enough to align copies of it.
`read_gray_frames` decodes a few seconds at a higher resolution, to verify a match.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from tcgl_jax.data_pipelines.sampling.tiling import remove_borders
from tcgl_jax.data_pipelines.video.decoding import read_frames
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.data_pipelines.video.in_memory import VideoSource

# A signature's frames per second, and their side in pixels.
SIGNATURE_RATE = 10
SIGNATURE_SIZE = 16
# Each signature frame averages several samples, so that it barely depends on the video's frame rate.
_SAMPLES_PER_FRAME = 2
# Borders are detected per block of 10 seconds.
_SAMPLES_PER_BLOCK = 10 * SIGNATURE_RATE * _SAMPLES_PER_FRAME
_SIGNATURE_FRAME_FORMAT = FrameFormat(short_side=64, squash_width=64)
_VERIFICATION_FRAME_FORMAT = FrameFormat(short_side=96, squash_width=96)
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


class GrayFrames(NamedTuple):
    """The grayscale frames of a time range.

    Attributes:
        pixels: uint8 `[T, H, W]`.
        times: Each frame's start and end `[T, 2]`, in seconds from the start of the range.
    """

    pixels: np.ndarray
    times: np.ndarray


def _compute_signature_block(samples: list[np.ndarray]) -> np.ndarray:
    """Reduces RGB samples to signature frames. The last sample is repeated to complete the last frame."""
    padding_count = -len(samples) % _SAMPLES_PER_FRAME
    luma = remove_borders(np.stack(samples + samples[-1:] * padding_count)) @ _LUMA_WEIGHTS
    frames = luma.reshape(-1, _SAMPLES_PER_FRAME, *luma.shape[1:]).mean(1)
    size = (SIGNATURE_SIZE, SIGNATURE_SIZE)
    return np.array([Image.fromarray(frame).resize(size, Image.Resampling.BOX) for frame in frames])


def compute_temporal_signature(source: VideoSource, threads: int) -> Iterator[np.ndarray]:
    """Computes a video's temporal signature, from presentation time 0.

    Args:
        source: The video.
        threads: The number of decoder threads.

    Yields:
        Consecutive blocks of the signature, each float32 `[T, SIGNATURE_SIZE, SIGNATURE_SIZE]`.
    """
    samples: list[np.ndarray] = []
    sample_count = 0
    for frame in read_frames(source, _SIGNATURE_FRAME_FORMAT, threads):
        target_count = max(1, math.ceil(frame.end_seconds * SIGNATURE_RATE * _SAMPLES_PER_FRAME - 0.5))
        while sample_count < target_count:
            samples.append(frame.to_rgb())
            sample_count += 1
            # Half a block stays buffered, so that the last block is long enough for border detection.
            if len(samples) == 3 * _SAMPLES_PER_BLOCK // 2:
                yield _compute_signature_block(samples[:_SAMPLES_PER_BLOCK])
                del samples[:_SAMPLES_PER_BLOCK]
    yield _compute_signature_block(samples)


def read_gray_frames(source: VideoSource, start: float, duration_seconds: float, threads: int) -> Iterator[GrayFrames]:
    """Decodes every frame of a time range in grayscale, with borders removed.

    Args:
        source: The video.
        start: The start of the range in seconds.
        duration_seconds: The length of the range.
        threads: The number of decoder threads.

    Yields:
        One item with all frames, or nothing if the range contains none.
    """
    frames, times = [], []
    for frame in read_frames(source, _VERIFICATION_FRAME_FORMAT, threads, start):
        if frame.start_seconds >= start + duration_seconds:
            break
        if frame.end_seconds > start:
            frames.append(frame.to_rgb())
            times.append((frame.start_seconds - start, frame.end_seconds - start))
    if frames:
        luma = remove_borders(np.stack(frames)) @ _LUMA_WEIGHTS
        yield GrayFrames(np.rint(luma).astype(np.uint8), np.array(times))
