"""Flax modules and on-device preprocessing. They map arrays to arrays, and never read a `ConfigDict`."""
