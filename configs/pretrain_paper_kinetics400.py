"""TCGL as published, on Kinetics-400. The paper specifies no separate schedule for this dataset."""

from ml_collections import ConfigDict

from tcgl_jax.configs import pretrain_paper


def get_config() -> ConfigDict:
    """Returns the paper's pretraining config for Kinetics-400."""
    config = pretrain_paper.get_config()
    config.train.update(log_every=200, checkpoint_every=15_000)
    # The paper's feature maps, 9,216 values for each of 260,000 videos, would take 10 GB.
    config.eval.feature = "pooled"
    return config
