"""The TCGL paper's retrieval, which compares whole feature maps instead of pooled features."""

from ml_collections import ConfigDict

from tcgl_jax.configs import retrieval


def get_config() -> ConfigDict:
    """Returns the paper's retrieval config."""
    config = retrieval.get_config()
    config.eval.feature = "map"
    return config
