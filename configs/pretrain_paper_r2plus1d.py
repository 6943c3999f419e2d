"""TCGL as published, with the R(2+1)D backbone."""

from ml_collections import ConfigDict

from tcgl_jax.configs import pretrain_paper


def get_config() -> ConfigDict:
    """Returns the paper's pretraining config for R(2+1)D."""
    config = pretrain_paper.get_config()
    config.model.backbone = "r2plus1d"
    return config
