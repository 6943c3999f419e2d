import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

from tcgl_jax import load_config
from tcgl_jax.training import loss_scaling
from tcgl_jax.training.loop import TrainingJob, train_and_evaluate
from tcgl_jax.training.metrics import read_metrics
from tcgl_jax.training.train_step import create_replicated_train_state, create_train_step
from tests.support import read_losses, run_config


class Float16Linear(nn.Module):
    """A model whose gradient with respect to `w` is the mean of `x`, computed in float16."""

    dtype = jnp.float16

    @nn.compact
    def __call__(self, x, train):
        weight = self.param("w", nn.initializers.zeros, ())
        return {"loss": x.mean() * weight.astype(self.dtype).astype(jnp.float32)}


def train_on_gradients(gradients, accumulation_steps=1, **state_overrides):
    """Takes one SGD step per element of `gradients`, and returns the final weight and loss scale.

    An element is either a scalar, or a pair with the gradient of each of the batch's two examples.
    """
    optimizer = optax.sgd(1.0, momentum=0.5)
    batches = [{"x": np.full(2, gradient, np.float32)} for gradient in gradients]
    state = create_replicated_train_state(Float16Linear(), optimizer, 0, batches[0], {})._replace(**state_overrides)
    train_step = create_train_step(Float16Linear(), optimizer, 0, accumulation_steps)
    for batch in batches:
        state, metrics = train_step(state, batch)
    return float(state.params["w"]), metrics.get("loss_scale")


@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_loss_scaling_prevents_gradient_underflow(accumulation_steps):
    assert train_on_gradients([2e-8], accumulation_steps, dynamic_scale=None) == (0, None)
    assert train_on_gradients([2e-8], accumulation_steps) == (pytest.approx(-2e-8, rel=1e-3, abs=0), 4096)


def test_overflow_skips_update_and_halves_scale():
    # The second gradient overflows at a scale of 4096. The third fits at 2048, and adds to the first one's momentum.
    assert train_on_gradients([1, 20, 20]) == (-1 - (0.5 + 20), 2048)


def test_overflow_in_any_microbatch_halves_scale_once():
    assert train_on_gradients([(1e6, 1), (1, 1e6), (1e6, 1e6)], accumulation_steps=2) == (0, 4096 / 8)


def test_scale_doubles_every_200_finite_steps():
    _, scale = train_on_gradients([0] * 401)
    assert scale == 4 * 4096


def test_overflow_at_minimum_scale_is_applied():
    # Twelve overflows reduce the scale from 4096 to 1.
    assert train_on_gradients([1e6] * 12) == (0, 1)
    assert train_on_gradients([1e6] * 13) == (-np.inf, 1)


@pytest.mark.parametrize(("has_step_counter", "expected_scales"), [(True, [2048, 4096]), (False, [4096, 4096])])
def test_resume_restores_scale_with_or_without_step_counter(has_step_counter, expected_scales, tmp_path, monkeypatch):
    """Step 1 overflows. The scale doubles 4 finite steps later or, from an older checkpoint, at a multiple of 4."""
    monkeypatch.setattr(loss_scaling, "_FINITE_STEPS_PER_DOUBLING", 4)

    def make_batches(positions, *_):
        for position in positions:
            yield {"x": np.float32([20 if position == 0 else 1])}

    def train_until(step):
        job = TrainingJob(
            model=Float16Linear(),
            batch_shapes={"x": jax.ShapeDtypeStruct((1,), np.float32)},
            examples_per_epoch=1,
            make_batches=make_batches,
            evaluate=lambda variables: {},
            metadata={},
        )
        config = load_config("finetune", {"train.steps": step, "train.batch_size": 1, "train.log_every": 1})
        train_and_evaluate(job, config, tmp_path)

    train_until(3)
    if not has_step_counter:
        metadata_path = tmp_path / "checkpoints/3/description/metadata"
        metadata = json.loads(metadata_path.read_text())
        del metadata["loss_scale_finite_steps"]
        metadata_path.write_text(json.dumps(metadata))
    train_until(5)
    assert [row["loss_scale"] for row in read_metrics(tmp_path)] == [2048] * 3 + expected_scales


@pytest.mark.slow
def test_resume_keeps_scale_and_allows_dtype_change(tiny_overrides, pretrained_run, tmp_path, monkeypatch):
    shutil.copytree(pretrained_run, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("TCGL_ACCELERATOR_PATH", "1")
    for dtype, total_steps, initial_scale in (("float16", 10, 64), ("float16", 12, 8), ("bfloat16", 14, 8)):
        monkeypatch.setattr(loss_scaling, "_INITIAL_SCALE", initial_scale)
        run_config("pretrain", tiny_overrides, tmp_path, dtype=dtype, train__steps=total_steps)
    assert [row.get("loss_scale") for row in read_metrics(tmp_path)] == [None] * 8 + [64] * 4 + [None] * 2
    assert np.isfinite(list(read_losses(tmp_path).values())).all()
