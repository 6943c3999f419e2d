"""`python -m benchmarks compile`, which needs no GPU, and `python -m benchmarks gpu`, which validates one."""
