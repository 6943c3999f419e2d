"""Benchmarks the pretraining step, including the optimizer update.

Every implementation starts from the same weights and from a batch that is already on the device.
"""

import copy
import functools
import sys
from collections.abc import Callable

import jax
import numpy as np
from ml_collections import ConfigDict

from benchmarks.harness import OURS, Benchmark, Implementation, Workload
from benchmarks.peer_options import BFLOAT16_TOLERANCE, list_peer_options
from benchmarks.seeded_inputs import make_random_batch, to_torch_weights
from benchmarks.speed.workspace import Workspace
from tcgl_jax.config.loading import load_config
from tcgl_jax.runtime import mesh
from tcgl_jax.tasks.networks import build_tcgl, get_pretraining_batch_shapes
from tcgl_jax.tasks.sizing import resolve_network_size
from tcgl_jax.training.optimizers import create_optimizer
from tcgl_jax.training.train_step import (
    Batch,
    TrainState,
    TrainStepFn,
    create_replicated_train_state,
    create_train_step,
)

# At this rate, a random augmentation costs its usual time but has no effect, so the losses are comparable.
_NEGLIGIBLE_RATE = 1e-9
_DROPOUT_KEYS = ("loss.view1.edge_removal", "loss.view1.feature_masking", "loss.dropout")
_COLOR_JITTER_KEYS = ("augment.colour_jitter", "augment.gray_rate")
_GPU_STEPS_PER_CALL = 5
_FLOAT32_TOLERANCE = 2e-3


def _make_deterministic_config(config: ConfigDict) -> ConfigDict:
    """Returns a copy of `config` with its largest network, a constant learning rate and negligible randomness."""
    config = copy.deepcopy(resolve_network_size(config, video_count=sys.maxsize))
    config.model.histogram_features = 0  # The step does not train the histogram view.
    config.optimizer.update(schedule="constant", warmup_fraction=0.0)
    random_keys = _DROPOUT_KEYS + (_COLOR_JITTER_KEYS if config.augment.colour_jitter else ())
    config.update_from_flattened_dict(dict.fromkeys(random_keys, _NEGLIGIBLE_RATE))
    return config


def _create_state_and_step(config: ConfigDict) -> tuple[TrainState, TrainStepFn]:
    model = build_tcgl(config)
    optimizer = create_optimizer(config.optimizer, total_steps=10**6)
    state = create_replicated_train_state(model, optimizer, 0, get_pretraining_batch_shapes(config), {})
    return state, create_train_step(model, optimizer, seed=0)


def make_workload(config: ConfigDict, batch: Batch, step_count: int) -> Workload:
    """Returns a workload that takes `step_count` steps on `batch`, and returns the last step's loss."""
    state, train_step = _create_state_and_step(config)
    batch = jax.device_put(batch, mesh.get_batch_sharding())

    def run_steps() -> float:
        nonlocal state
        for _ in range(step_count):
            state, metrics = train_step(state, batch)
        jax.block_until_ready((state, metrics))
        return float(metrics["loss"])

    return run_steps


def create_step_benchmark(config: ConfigDict) -> Benchmark:
    """Returns the benchmark of a pretraining `config`'s step against eager and compiled PyTorch."""
    config = _make_deterministic_config(config)
    is_gpu = jax.default_backend() == "gpu"
    step_count = _GPU_STEPS_PER_CALL if is_gpu else 1
    arguments = (config, make_random_batch(config), step_count)
    state, _ = _create_state_and_step(config)
    weights = to_torch_weights(state.variables)

    implementations = {OURS: Implementation(f"{__name__}:make_workload", arguments)}
    modes = ("channels-last", "compiled") if is_gpu else ("channels-last", "contiguous", "compiled")
    for options in list_peer_options(*modes):
        implementations[options.name] = Implementation(
            "benchmarks.peers.tcgl:make_step_workload", (*arguments, weights, options), options.tolerance
        )
    # In float32 the losses still agree after updates, which verifies the gradients and the optimizer too.
    is_float32 = build_tcgl(config).dtype == np.float32
    return Benchmark(
        item_count=step_count * config.train.batch_size,
        unit="videos",
        implementations=implementations,
        tolerance=_FLOAT32_TOLERANCE if is_float32 else BFLOAT16_TOLERANCE,
        verified_call_count=3 if is_float32 else 1,
        is_sequential=is_gpu,
    )


def get_benchmarks(workspace: Workspace) -> dict[str, Callable[[], Benchmark]]:
    """Returns factories for the benchmarks of the paper's R3D and of the default recipe, sized for the device."""
    is_gpu = jax.default_backend() == "gpu"
    paper_batch_size = 16 if is_gpu else 2
    default_recipe = "pretrain" if is_gpu else "pretrain_cpu"
    configs = {
        f"r3d, batch {paper_batch_size}": load_config("pretrain_paper", {"train.batch_size": paper_batch_size}),
        default_recipe: load_config(default_recipe),
    }
    return {name: functools.partial(create_step_benchmark, config) for name, config in configs.items()}
