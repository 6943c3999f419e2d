"""Imports TensorFlow with accelerators hidden, so that it allocates no device memory that JAX needs."""

import contextlib

import tensorflow as tf

# If the calling program has already initialized TensorFlow's devices, its configuration is left as it is.
with contextlib.suppress(RuntimeError):
    tf.config.set_visible_devices(tf.config.list_physical_devices("CPU"))

__all__ = ["tf"]
