"""Array operations whose fastest implementation depends on the platform. CPU-only tuning is in `cpu`."""
