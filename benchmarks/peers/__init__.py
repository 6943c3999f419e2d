"""Peers: implementations of the benchmarked workloads in PyTorch and OpenVINO.

No module here imports JAX, so that a peer's peak memory includes only its own dependencies.
"""
