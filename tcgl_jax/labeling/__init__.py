"""Labeling an index: the store of confirmed labels, active learning, and export as an annotation file."""
