"""Loss functions of features or logits. They are pure functions with no trainable parameters.

The modules that compute their inputs, such as projection heads, are in `tcgl_jax.models`.
"""

from tcgl_jax.losses.classification import classification_loss
from tcgl_jax.losses.contrastive import graph_contrast_loss, video_contrast_loss
from tcgl_jax.losses.episodic import episode_loss
from tcgl_jax.losses.order import order_prediction_loss

__all__ = ["classification_loss", "episode_loss", "graph_contrast_loss", "order_prediction_loss", "video_contrast_loss"]
