"""Architectures of third-party pretrained models. `tcgl_jax.encoders` loads their weights."""
