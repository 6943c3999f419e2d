"""Throughput and latency benchmarks. `command.py` maps each benchmark group to its module."""
