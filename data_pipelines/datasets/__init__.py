"""Discovery of a dataset's videos, labels and splits, from its directory layout or its annotation files."""
