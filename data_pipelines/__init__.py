"""Converts video files to NumPy batches. This package contains all TensorFlow code and imports no JAX."""
