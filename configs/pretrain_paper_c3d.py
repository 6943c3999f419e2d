"""TCGL as published, with the C3D backbone."""

from ml_collections import ConfigDict

from tcgl_jax.configs import pretrain_paper


def get_config() -> ConfigDict:
    """Returns the paper's pretraining config for C3D."""
    config = pretrain_paper.get_config()
    config.model.backbone = "c3d"
    return config
