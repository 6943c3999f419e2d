"""Zero-shot TARN as published, on HMDB51 (26 seen, 25 unseen classes)."""

from ml_collections import ConfigDict

from tcgl_jax.configs import zero_shot_paper


def get_config() -> ConfigDict:
    """Returns the paper's zero-shot config for HMDB51."""
    config = zero_shot_paper.get_config()
    config.episodes.ways = 8
    return config
