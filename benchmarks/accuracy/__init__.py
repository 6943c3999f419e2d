"""Accuracy benchmarks on real, labeled videos. `command.py` maps each part's name to its function."""
