"""Building blocks of the built-in tasks: shared scoring and training code, and self-contained stages."""
