"""Nearest-neighbor retrieval with `encoder`, which also supplies the `model` and `clip` sections."""

from ml_collections import ConfigDict

from tcgl_jax.configs import defaults


def get_config() -> ConfigDict:
    """Returns the default retrieval config."""
    config = defaults.get_config()
    config.task = "retrieval"
    config.clip.input = "motion"  # Applies only if `encoder` is empty.
    return config
