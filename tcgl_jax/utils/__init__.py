"""Utilities for arrays, files, paths, locks, progress bars and registries. None of them imports JAX."""
