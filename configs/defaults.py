"""Every key at its default value. The other configs start from this one."""

from ml_collections import ConfigDict

from tcgl_jax.config.loading import get_defaults, unflatten_config


def get_config() -> ConfigDict:
    """Returns a new config with the defaults. It is locked, so setting an unknown key raises an error."""
    return ConfigDict(unflatten_config(get_defaults())).lock()
