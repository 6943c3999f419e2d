"""The TCGL paper's fine-tuning on HMDB51."""

from ml_collections import ConfigDict

from tcgl_jax.configs import finetune_paper


def get_config() -> ConfigDict:
    """Returns the paper's fine-tuning config for HMDB51."""
    config = finetune_paper.get_config()
    config.data.update(validation_videos=400, validation_fraction=0.2)
    config.train.checkpoint_every = 200
    return config
