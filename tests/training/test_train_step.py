from typing import NamedTuple

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn

from benchmarks.seeded_inputs import make_random_batch
from tcgl_jax import load_config
from tcgl_jax.configs.ablations import ABLATIONS
from tcgl_jax.models.classifier import Classifier
from tcgl_jax.models.tcgl import TCGL, SnippetFeatures
from tcgl_jax.tasks.networks import build_tcgl, get_pretraining_batch_shapes
from tcgl_jax.tasks.registry import get_task
from tcgl_jax.training.optimizers import create_optimizer
from tcgl_jax.training.train_step import (
    TrainState,
    create_replicated_train_state,
    create_train_state,
    create_train_step,
)
from tests.support import TINY_OVERRIDES, compute_relative_error, flatten_tree


class TrainingResult(NamedTuple):
    """The result of `train_tiny_model`.

    Attributes:
        state: The final state.
        param_change: The total change of all parameters, flattened.
        losses: The loss of each step.
    """

    state: TrainState
    param_change: np.ndarray
    losses: list[float]


def train_tiny_model(config_name, overrides, step_count):
    """Trains a tiny TCGL model with SGD on one random batch, and asserts that the step donates its state."""
    config = load_config(config_name, TINY_OVERRIDES | overrides)
    model = build_tcgl(config)
    optimizer = optax.sgd(0.05)
    batch = make_random_batch(config)
    train_step = create_train_step(model, optimizer, 0, config.train.accumulation)
    initial_state = create_replicated_train_state(model, optimizer, 0, get_pretraining_batch_shapes(config), {})
    initial_params = flatten_tree(initial_state.params)

    state = initial_state
    losses = []
    for _ in range(step_count):
        state, metrics = train_step(state, batch)
        losses.append(float(metrics["loss"]))
    assert jax.tree.leaves(initial_state.params)[0].is_deleted()
    return TrainingResult(state, flatten_tree(state.params) - initial_params, losses)


@pytest.mark.slow
@pytest.mark.parametrize(("group", "name"), [(group, name) for group in ABLATIONS for name in ABLATIONS[group]])
def test_train_step_reduces_loss_for_every_ablation(group, name):
    config_name = "pretrain" if group == "recipe" else "pretrain_paper"
    overrides = {"clip.frames": 16, "model.depth": (0, 0, 0, 0), "model.width": 8} | ABLATIONS[group][name]
    result = train_tiny_model(config_name, overrides, step_count=40)
    assert np.isfinite(result.param_change).all()
    assert np.mean(result.losses[-10:]) < np.mean(result.losses[:10])


@pytest.mark.parametrize("backbone", ["r3d", pytest.param("c3d", marks=pytest.mark.slow)])
def test_rematerialization_does_not_change_results(backbone):
    overrides = {"model.backbone": backbone, "loss.alpha": 0}
    expected = train_tiny_model("pretrain", overrides | {"train.rematerialise": False}, step_count=1)
    actual = train_tiny_model("pretrain", overrides | {"train.rematerialise": True}, step_count=1)
    assert compute_relative_error(actual.param_change, expected.param_change) < 1e-4
    batch_stats_error = compute_relative_error(
        flatten_tree(actual.state.batch_stats), flatten_tree(expected.state.batch_stats)
    )
    assert batch_stats_error < 1e-5


@pytest.mark.slow
def test_bfloat16_training_keeps_float32_variables():
    overrides = {"loss.alpha": 0, "train.accumulation": 2, "model.depth": (0, 0, 0, 0)}
    bfloat16_result = train_tiny_model("pretrain", overrides | {"dtype": "bfloat16"}, step_count=1)
    float32_result = train_tiny_model("pretrain", overrides | {"dtype": "float32"}, step_count=1)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(bfloat16_result.state.variables)} == {"float32"}
    assert bfloat16_result.losses != float32_result.losses
    assert bfloat16_result.losses == pytest.approx(float32_result.losses, rel=0.02)


@pytest.mark.parametrize(
    "backbone", ["r3d", pytest.param("c3d", marks=pytest.mark.slow), pytest.param("r2plus1d", marks=pytest.mark.slow)]
)
def test_accelerator_path_matches_cpu_path(backbone, monkeypatch):
    overrides = {"model.backbone": backbone, "model.width": 8, "model.depth": (1, 1, 0, 0), "loss.alpha": 0}
    config = load_config("pretrain", TINY_OVERRIDES | overrides)
    model = build_tcgl(config)
    optimizer = optax.sgd(0.05)
    batch = make_random_batch(config)
    # The state is copied to the host, so that donation does not invalidate it.
    state = jax.device_get(create_replicated_train_state(model, optimizer, 0, get_pretraining_batch_shapes(config), {}))

    def compute_param_changes():
        train_step = create_train_step(model, optimizer, 0)
        param_changes = []
        for shift in range(5):
            new_state, _ = train_step(state, batch | {"clips": np.roll(batch["clips"], shift)})
            param_changes.append(flatten_tree(new_state.params) - flatten_tree(state.params))
        return param_changes

    cpu_changes = compute_param_changes()
    monkeypatch.setenv("TCGL_ACCELERATOR_PATH", "1")
    accelerator_changes = compute_param_changes()
    # Rounding occasionally flips the sign of a ReLU input, which changes this tiny network's gradient by 2%.
    assert np.median(list(map(compute_relative_error, accelerator_changes, cpu_changes))) < 1e-4


@pytest.mark.parametrize("config_name", ["pretrain", "pretrain_paper_c3d"])
def test_accelerator_path_has_no_optimization_barriers(config_name, monkeypatch):
    monkeypatch.setenv("TCGL_ACCELERATOR_PATH", "1")
    config = load_config(config_name, TINY_OVERRIDES)
    program = get_task(config.task).lower_step(config).as_text()
    assert "stablehlo.convolution" in program
    assert "optimization_barrier" not in program


class LinearRegression(nn.Module):
    """Regresses toward zero, and counts its training calls in `batch_stats`."""

    @nn.compact
    def __call__(self, x, train):
        call_count = self.variable("batch_stats", "call_count", lambda: 0)
        call_count.value += train
        weights = self.param("w", nn.initializers.ones, (3,))
        return {"loss": ((x @ weights) ** 2).mean()}


@pytest.mark.parametrize("accumulation_steps", [1, 4])
def test_gradient_accumulation_matches_full_batch_gradient(accumulation_steps):
    x = np.random.default_rng(0).standard_normal((8, 3), np.float32)
    optimizer = optax.sgd(1.0)
    state = create_replicated_train_state(LinearRegression(), optimizer, 0, {"x": x}, {})
    train_step = create_train_step(LinearRegression(), optimizer, 0, accumulation_steps)

    state, metrics = train_step(state, {"x": x})

    predictions = x.sum(1)
    tolerance = 1e-5 if jax.default_backend() == "cpu" else 2e-3
    np.testing.assert_allclose(state.params["w"], 1 - 2 * x.T @ predictions / 8, atol=tolerance)
    assert float(metrics["loss"]) == pytest.approx((predictions**2).mean(), rel=1e-3)
    assert state.batch_stats["call_count"] == accumulation_steps


@pytest.mark.parametrize(("task", "accuracy_metric"), [("pretrain", "order_accuracy"), ("finetune", "top1")])
def test_objective_trains_on_features_without_backbone(task, accuracy_metric):
    rng = np.random.default_rng(0)
    config = load_config("finetune", {"optimizer.learning_rate": 0.03})
    order = rng.permuted(np.tile(np.arange(3, dtype=np.int32), (8, 2, 1)), axis=-1)
    snippets = np.float32(np.eye(8)[order] + rng.normal(0, 0.1, (8, 2, 3, 8)))
    if task == "pretrain":
        model = TCGL(build_tcgl(config).objective)
        batch = {"features": SnippetFeatures(snippets), "order": order, "sources": np.arange(8, dtype=np.int32)}
    else:
        model = Classifier(class_count=3, dropout=0, label_smoothing=0)
        batch = {"features": snippets[:, 0, 0], "labels": order[:, 0, 0]}

    optimizer = create_optimizer(config.optimizer, total_steps=150)
    state = create_train_state(model, optimizer, 0, batch, {})
    train_step = create_train_step(model, optimizer, 0)
    for _ in range(150):
        state, metrics = train_step(state, batch)
    assert metrics[accuracy_metric] > 0.8
