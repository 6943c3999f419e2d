"""Implementations and compiler hints that are tuned for XLA's CPU backend."""
