"""Trainable video backbones. Each module here that defines one registers it with `register_backbone`."""
