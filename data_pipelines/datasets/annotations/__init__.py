"""Readers of annotation files, which list a dataset's videos with their labels, splits and time ranges."""
