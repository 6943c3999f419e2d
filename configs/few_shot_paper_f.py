"""TARN-f, whose input is the ResNet-50 features of every third frame."""

from ml_collections import ConfigDict

from tcgl_jax.configs import few_shot_paper


def get_config() -> ConfigDict:
    """Returns the paper's TARN-f config."""
    config = few_shot_paper.get_config()
    config.encoder = "resnet50"
    config.tarn.embedding = "frames"
    return config
