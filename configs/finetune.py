"""Supervised fine-tuning of `encoder`, on every split of the dataset."""

from ml_collections import ConfigDict

from tcgl_jax.configs import defaults


def get_config() -> ConfigDict:
    """Returns the default fine-tuning config."""
    config = defaults.get_config()
    config.task = "finetune"
    config.data.split_number = 0
    config.clip.input = "motion"  # Applies only if `encoder` is empty.
    config.optimizer.update(name="adamw", learning_rate=0.0)
    config.train.update(epochs=0, checkpoint_every=500)
    config.eval.monitor_clips = 4
    return config
