"""5-way 1-shot recognition by the nearest class mean, in a feature space fitted to the training classes."""

from ml_collections import ConfigDict

from tcgl_jax.configs import defaults


def get_config() -> ConfigDict:
    """Returns the default few-shot config."""
    config = defaults.get_config()
    config.update(task="few_shot", encoder="xclip")
    config.data.split_number = 0
    config.clip.input = "motion"  # Applies only if `encoder` is empty.
    config.optimizer.update(name="adamw", learning_rate=1e-3, clip_norm=1.0)
    config.train.update(steps=400, batch_size=4, checkpoint_every=100)
    return config
