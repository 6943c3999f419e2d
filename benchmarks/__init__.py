"""Speed and accuracy benchmarks. Run `python -m benchmarks --help` in the repository root.

`speed/` times tcgl_jax, mostly against the equivalent implementations in `peers/`, by means of `harness.py`.
`accuracy/` scores pretraining and the commands on labeled videos. `gpu/` compiles for GPUs and validates them.
"""
