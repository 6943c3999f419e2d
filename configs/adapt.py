"""Trains an adapter for a frozen `encoder` on the neighbor graph of a collection, without labels."""

from ml_collections import ConfigDict

from tcgl_jax.config.keys import DEFAULT_ENCODERS
from tcgl_jax.configs import defaults


def get_config() -> ConfigDict:
    """Returns the adaptation config."""
    config = defaults.get_config()
    config.update(task="adapt", encoder=DEFAULT_ENCODERS["search"])
    config.data.update(test_fraction=0.0, validation_fraction=0.0)
    config.optimizer.update(name="adamw", learning_rate=4e-3)
    config.train.update(epochs=40, batch_size=128)
    return config
