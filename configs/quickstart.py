"""A few minutes of pretraining followed by retrieval, on generated videos unless `data.path` is set."""

from ml_collections import ConfigDict

from tcgl_jax.configs import pretrain_cpu


def get_config() -> ConfigDict:
    """Returns the quickstart config."""
    config = pretrain_cpu.get_config()
    config.data.generated_videos = 360
    config.model.update(width=8, region_size=24, histogram_features=64)
    config.clip.update(size=32, short_side=32, squash_width=32)
    config.augment.smallest_crop = 0.75
    config.optimizer.learning_rate = 4e-3
    config.train.update(steps=200, batch_size=16, checkpoint_every=100)
    config.eval.clips = 4
    return config
