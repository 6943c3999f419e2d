"""The TCGL paper's fine-tuning on UCF101. The `model` and `clip` sections apply only if `encoder` is empty."""

from ml_collections import ConfigDict

from tcgl_jax.configs import pretrain_paper


def get_config() -> ConfigDict:
    """Returns the paper's fine-tuning config for UCF101."""
    config = pretrain_paper.get_config()
    config.task = "finetune"
    config.data.split_number = 0
    config.classifier.update(dropout=0.0, label_smoothing=0.0, falls_back=False)
    config.optimizer.schedule = "constant"
    config.train.update(epochs=150, checkpoint_every=550)
    return config
