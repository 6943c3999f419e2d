"""The feature cache, and feature extraction into it."""
