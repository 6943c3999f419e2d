"""Times the pretraining step on a GPU in both memory layouts, against PyTorch with autocast."""

import dataclasses
from typing import Any
from unittest import mock

from ml_collections import ConfigDict

from benchmarks.harness import OURS, Benchmark, Implementation, Workload, run_benchmark
from benchmarks.speed import train_step
from tcgl_jax.runtime import compilation
from tcgl_jax.training.train_step import Batch

_ROUND_COUNT = 3


def make_channels_first_workload(config: ConfigDict, batch: Batch, step_count: int) -> Workload:
    """Returns `train_step.make_workload`'s workload, compiled with XLA's default convolution layout."""
    options = compilation.get_compiler_options() | {"xla_gpu_force_conv_nhwc": False}
    with mock.patch.object(compilation, "get_compiler_options", return_value=options):
        return train_step.make_workload(config, batch, step_count)


def _measure_speedup(
    benchmark: Benchmark, other_implementations: dict[str, Implementation], baseline_name: str, target_speedup: float
) -> dict[str, Any]:
    """Times our step and `other_implementations`, and compares our speedup over one of them with the target."""
    implementations = {OURS: benchmark.implementations[OURS], **other_implementations}
    measurements = run_benchmark(dataclasses.replace(benchmark, implementations=implementations), _ROUND_COUNT)
    throughputs = {name: round(measurement.per_second, 1) for name, measurement in measurements.items()}
    speedup = throughputs[OURS] / throughputs[baseline_name]
    return {
        "videos_per_second": throughputs,
        "over_pytorch": round(speedup, 2),
        "target": target_speedup,
        "met": speedup >= target_speedup,
    }


def compare_with_eager_torch(config: ConfigDict) -> dict[str, Any]:
    """Returns the step's throughput in both layouts and in eager PyTorch, and whether ours is twice as fast."""
    benchmark = train_step.create_step_benchmark(config)
    arguments = benchmark.implementations[OURS].arguments
    implementations = {
        "ours, channels-first": Implementation(f"{__name__}:make_channels_first_workload", arguments),
        "PyTorch, eager": benchmark.implementations["channels-last"],
    }
    return _measure_speedup(benchmark, implementations, "PyTorch, eager", target_speedup=2)


def compare_with_compiled_torch(config: ConfigDict) -> dict[str, Any]:
    """Returns the step's throughput in JAX and under `torch.compile`, and whether ours is at least as fast."""
    benchmark = train_step.create_step_benchmark(config)
    implementations = {"PyTorch, compiled": benchmark.implementations["compiled"]}
    return _measure_speedup(benchmark, implementations, "PyTorch, compiled", target_speedup=1)
