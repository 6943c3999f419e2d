"""Samples the frames, crops and episodes that a network receives, from the frame cache or directly from files."""
