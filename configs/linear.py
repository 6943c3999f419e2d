"""A linear probe on the frozen features of `encoder`, on every split of the dataset."""

from ml_collections import ConfigDict

from tcgl_jax.configs import defaults


def get_config() -> ConfigDict:
    """Returns the linear probe config."""
    config = defaults.get_config()
    config.task = "linear"
    config.data.split_number = 0
    config.clip.input = "motion"  # Applies only if `encoder` is empty.
    return config
