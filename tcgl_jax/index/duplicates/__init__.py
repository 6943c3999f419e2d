"""Finds pairs of indexed videos that share footage."""
