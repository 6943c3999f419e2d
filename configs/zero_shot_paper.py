"""Zero-shot TARN as published, on UCF101 (51 seen, 50 unseen classes). Set `encoder` and `classes.vectors`."""

from ml_collections import ConfigDict

from tcgl_jax.configs import zero_shot


def get_config() -> ConfigDict:
    """Returns the paper's zero-shot config for UCF101."""
    config = zero_shot.get_config()
    config.encoder = ""
    config.classes.vectors = ""
    config.classes.splits = 30
    config.tarn.update(corrects=False, hidden=256, semantic_hidden=4096)
    config.episodes.max_segments = 64
    config.optimizer.update(
        learning_rate=1e-4, weight_decay=0.0, schedule="constant", warmup_fraction=0.0, clip_norm=0.5
    )
    config.train.update(steps=3000, log_every=50)
    return config
