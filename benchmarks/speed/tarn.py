"""Benchmarks few-shot TARN at the paper's sizes, from the same weights and from features in host memory.

Training takes one step per 5-way episode. Evaluation embeds 2,400 videos, the size of Kinetics-100's test split, and
then scores 10,000 episodes.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.harness import OURS, Benchmark, Implementation, Workload
from benchmarks.peer_options import list_peer_options
from benchmarks.speed.workspace import Workspace
from tcgl_jax.classification.few_shot import FewShotMatcher
from tcgl_jax.config.loading import load_config
from tcgl_jax.data_pipelines.sampling.episodes import create_episode_batch_fn
from tcgl_jax.models.tarn.few_shot import FewShotTARN
from tcgl_jax.models.tarn.layers import TARNConfig
from tcgl_jax.runtime import mesh
from tcgl_jax.training.optimizers import create_optimizer
from tcgl_jax.training.train_step import (
    Batch,
    TrainState,
    TrainStepFn,
    create_replicated_train_state,
    create_train_step,
)

_FEATURE_SIZE = 4096
_WAY_COUNT = 5
_PEER_PAIRS_PER_BATCH = (200, 800)
_OPTIMIZER_CONFIG = load_config("few_shot_paper").optimizer


class _Inputs(NamedTuple):
    features: np.ndarray  # [videos, segments, 1, D]
    episodes: np.ndarray  # video indices [episodes, ways, 1 + shots]
    params: Any


def _iterate_batches(features: np.ndarray, episodes: np.ndarray) -> Iterator[Batch]:
    make_batches = create_episode_batch_fn(list(features), episodes.__getitem__, lambda _: {}, jax.device_count())
    return make_batches(range(len(episodes)), 1, 0, 1)  # One episode per batch, on a single host.


def _create_state_and_step(features: np.ndarray, episodes: np.ndarray) -> tuple[TrainState, TrainStepFn]:
    model = FewShotTARN(TARNConfig())
    optimizer = create_optimizer(_OPTIMIZER_CONFIG, total_steps=10**6)
    state = create_replicated_train_state(model, optimizer, 0, next(_iterate_batches(features, episodes)), {})
    return state, create_train_step(model, optimizer, seed=0)


def _make_inputs(video_count: int, segment_count: int, episode_count: int, shot_count: int) -> _Inputs:
    rng = np.random.default_rng(0)
    features = rng.standard_normal((video_count, segment_count, 1, _FEATURE_SIZE), np.float32)
    episodes = rng.integers(video_count, size=(episode_count, _WAY_COUNT, 1 + shot_count))
    state, _ = _create_state_and_step(features, episodes)
    return _Inputs(features, episodes, jax.device_get(state.params))


def make_training_workload(features: np.ndarray, episodes: np.ndarray) -> Workload:
    """Returns a workload that takes one step per episode, and returns the last episode's loss."""
    state, train_step = _create_state_and_step(features, episodes)

    def train_on_episodes() -> float:
        nonlocal state
        for batch in mesh.prefetch_to_devices(_iterate_batches(features, episodes)):
            state, metrics = train_step(state, batch)
        return float(metrics["loss"])

    return train_on_episodes


def make_evaluation_workload(features: np.ndarray, episodes: np.ndarray, params: Any) -> Workload:
    """Returns a workload that embeds every video, and returns the logits [episodes, queries, ways]."""
    matcher = FewShotMatcher(TARNConfig(), params, descriptor=None)
    return functools.partial(matcher.compute_episode_logits, list(features), episodes)


def _create_training_benchmark(shot_count: int, segment_count: int) -> Benchmark:
    inputs = _make_inputs(video_count=400, segment_count=segment_count, episode_count=20, shot_count=shot_count)
    implementations = {OURS: Implementation(f"{__name__}:make_training_workload", (inputs.features, inputs.episodes))}
    for options in list_peer_options("nn.GRU"):
        arguments = (*inputs, options, _OPTIMIZER_CONFIG.learning_rate, _OPTIMIZER_CONFIG.momentum)
        implementations[options.name] = Implementation(
            "benchmarks.peers.tarn:make_training_workload", arguments, options.tolerance
        )
    return Benchmark(len(inputs.episodes), "episodes", implementations, tolerance=1e-3)


def _create_evaluation_benchmark() -> Benchmark:
    inputs = _make_inputs(video_count=2400, segment_count=19, episode_count=10_000, shot_count=1)
    implementations = {OURS: Implementation(f"{__name__}:make_evaluation_workload", tuple(inputs))}
    for options in list_peer_options("nn.GRU"):
        for pair_count in _PEER_PAIRS_PER_BATCH:
            implementations[f"{options.name}, {pair_count} pairs per batch"] = Implementation(
                "benchmarks.peers.tarn:make_evaluation_workload", (*inputs, options, pair_count), options.tolerance
            )
    return Benchmark(len(inputs.episodes), "episodes", implementations, tolerance=1e-4)


def get_benchmarks(workspace: Workspace) -> dict[str, Callable[[], Benchmark]]:
    """Returns factories for the training and evaluation benchmarks."""
    return {
        "training, 1 shot of 19 segments": lambda: _create_training_benchmark(shot_count=1, segment_count=19),
        "training, 5 shots of 12 segments": lambda: _create_training_benchmark(shot_count=5, segment_count=12),
        "evaluation": _create_evaluation_benchmark,
    }
