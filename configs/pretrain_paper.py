"""TCGL as published. The input of its order head leaks half of the label: see `docs/method.md`."""

from ml_collections import ConfigDict

from tcgl_jax.configs import defaults


def get_config() -> ConfigDict:
    """Returns the paper's pretraining config."""
    config = defaults.get_config()
    config.clip.update(input="motion", frame_rate=0.0, squash_width=171)
    config.data.segment_frames = 2000  # Longer than any UCF101 video.
    config.sampling.tuples = 1
    config.augment.update(crop="fixed", flip=False, colour_jitter=0.0, gray_rate=0.0)
    config.loss.update(lambda_video=0.0, order_reads_graph=True, intra_reads_map=False, order_reads_joins=False)
    config.loss.update(video_projection=True, video_temperature=0.15)  # Apply only if lambda_video > 0.
    config.optimizer.update(name="sgd", learning_rate=1e-3, weight_decay=5e-4, schedule="step", warmup_fraction=0.0)
    config.train.update(epochs=300, batch_size=16)
    config.eval.feature = "map"
    return config
