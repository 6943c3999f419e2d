"""The default pretraining recipe with the network size that it selects for a CPU, on any device."""

from ml_collections import ConfigDict

from tcgl_jax.configs import pretrain


def get_config() -> ConfigDict:
    """Returns the CPU-sized pretraining config."""
    config = pretrain.get_config()
    config.model.update(width=16, region_size=32)
    return config
