"""Few-shot TARN as published. The paper's `encoder` is the Sports-1M C3D, but any encoder works."""

from ml_collections import ConfigDict

from tcgl_jax.configs import few_shot


def get_config() -> ConfigDict:
    """Returns the paper's few-shot config."""
    config = few_shot.get_config()
    config.encoder = ""
    config.tarn.update(corrects=False, hidden=256)
    config.episodes.update(test=1000, max_segments=64)
    config.optimizer.update(name="sgd", weight_decay=0.0, schedule="step", warmup_fraction=0.0, clip_norm=0.0)
    config.train.update(steps=20_000, batch_size=1, log_every=100, checkpoint_every=500)
    return config
