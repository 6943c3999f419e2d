"""The packaged configs. Each overrides a few keys of `defaults` or of another config."""
