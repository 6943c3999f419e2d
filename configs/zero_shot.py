"""Zero-shot recognition from class names, by X-CLIP's video-text scores or, for other encoders, ridge regression."""

from ml_collections import ConfigDict

from tcgl_jax.configs import few_shot


def get_config() -> ConfigDict:
    """Returns the default zero-shot config."""
    config = few_shot.get_config()
    config.task = "zero_shot"
    config.episodes.ways = 16
    config.train.update(steps=200, batch_size=1, checkpoint_every=50)
    return config
