"""The default pretraining recipe. The dataset size and the device determine the network size and step count."""

from ml_collections import ConfigDict

from tcgl_jax.configs import defaults


def get_config() -> ConfigDict:
    """Returns the default pretraining config."""
    config = defaults.get_config()
    config.model.update(backbone="r3d_light", width=0, depth=(0, 1, 1, 1), histogram_features=256)
    config.clip.update(input="region_flow", size=64, short_side=64, squash_width=64, frame_rate=12.5)
    config.sampling.update(snippet_frames=8, interval=4, neighbor_rate=0.6)
    config.augment.update(flip=True, smallest_crop=0.6)
    config.loss.lambda_graph = 0.0
    config.data.segment_frames = 125
    config.optimizer.learning_rate = 2e-3
    config.train.update(epochs=0, checkpoint_every=2500)
    config.eval.batch_size = 16
    return config
