"""Nearest-neighbor search over a collection's embeddings, and feature diffusion on the resulting graph."""
