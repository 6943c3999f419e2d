"""Helpers for tests that decode a small dataset into the frame cache."""

import numpy as np

from tcgl_jax import load_config, write_video
from tcgl_jax.data_pipelines.datasets.collection import VideoCollection
from tcgl_jax.data_pipelines.frame_cache.preparation import load_prepared_dataset
from tcgl_jax.data_pipelines.video.formats import ClipFormat

CLIP_FORMAT = ClipFormat(frames=4, size=12, input="motion", frame_rate=0, short_side=16, squash_width=0)
FRAME_COUNTS = {"long.mp4": 600, "plain.mp4": 50, "short é.mp4": 2}
# The brightness of a counter frame encodes its index modulo this period.
COUNTER_PERIOD = 60
_BRIGHTNESS_STEP = 4


def make_counter_frames(frame_count):
    """Returns solid gray frames [frame_count, 16, 24, 3] whose brightness encodes their index."""
    brightness = (np.arange(frame_count) % COUNTER_PERIOD * _BRIGHTNESS_STEP).astype(np.uint8)
    return np.broadcast_to(brightness[:, None, None, None], (frame_count, 16, 24, 3))


def read_counter_values(frames):
    """Returns the index modulo `COUNTER_PERIOD` of each counter frame in `frames` [..., H, W, 3]."""
    return (frames.mean((-3, -2, -1)) / _BRIGHTNESS_STEP + 0.2).round().astype(int)


def write_counter_videos(root):
    """Writes the videos of `FRAME_COUNTS` to `root/videos` at 25 frames per second, and returns `root`."""
    for name, frame_count in FRAME_COUNTS.items():
        write_video(root / "videos" / name, make_counter_frames(frame_count), 25)
    return root


def prepare_dataset(root, **data_overrides):
    """Decodes `root/videos` into `root/cache`, and returns the dataset and its frame cache reader."""
    data_values = {"path": root / "videos", "cache": root / "cache", "validation_fraction": 0} | data_overrides
    config = load_config("pretrain", {f"data.{key}": value for key, value in data_values.items()})
    collection = VideoCollection(config.data)
    return load_prepared_dataset(collection, collection.get_split_catalog(1), CLIP_FORMAT.frame_format)
