"""Tests that one new file adds a complete task."""

import json
import sys
from unittest import mock

import pytest

from tcgl_jax import UserError, load_config
from tcgl_jax.config.keys import KEYS, KeySpec, register_keys
from tcgl_jax.tasks import builtin, registry
from tcgl_jax.utils.registry import Registry
from tests.support import read_losses, read_results, run_config, start_main, wait_for_exit

# A task that trains a linear autoencoder on cached embeddings. With `get_config`, the file is also a config file.
TASK_SOURCE = """
import numpy as np
from flax import linen as nn

from tcgl_jax.config.keys import HOLDOUT_KEYS, TRAINING_KEYS, KeySpec, register_keys
from tcgl_jax.configs import defaults
from tcgl_jax.tasks.base import Task
from tcgl_jax.tasks.data_sources import select_data_source
from tcgl_jax.tasks.experiment import Outcome, get_example_batch
from tcgl_jax.tasks.registry import register_task
from tcgl_jax.tasks.splits import plan_holdout_splits
from tcgl_jax.training.loop import TrainingJob, train_and_evaluate


class Autoencoder(nn.Module):
    width: int

    @nn.compact
    def __call__(self, features, train=False):
        reconstruction = nn.Dense(features.shape[-1])(nn.Dense(self.width)(features))
        return {"loss": ((reconstruction - features) ** 2).mean()}


def run_autoencoder(experiment):
    embeddings = experiment.stack_embeddings(experiment.dataset.train)

    def iterate_batches(positions, batch_size, host_index, host_count):
        for position in positions[::batch_size]:
            indices = np.arange(position, position + batch_size) % len(embeddings)
            yield {"features": embeddings[np.split(indices, host_count)[host_index]]}

    job = TrainingJob(
        model=Autoencoder(experiment.config.autoencoder.width),
        batch_shapes=get_example_batch(iterate_batches),
        examples_per_epoch=len(embeddings),
        make_batches=iterate_batches,
        evaluate=lambda variables: {},
        metadata=experiment.create_checkpoint_metadata(),
    )
    _, best_step = train_and_evaluate(job, experiment.config, experiment.workdir)
    return Outcome({"best_step": best_step}, experiment.frozen_encoder)


class AutoencoderTask(Task):
    config_keys = (*HOLDOUT_KEYS, *TRAINING_KEYS, "autoencoder")

    def create_data_source(self, config, collection, encoder, workdir):
        return select_data_source(config, collection, encoder, workdir)

    def plan_splits(self, config, source):
        return plan_holdout_splits(source, run_autoencoder)


register_keys({"autoencoder.width": KeySpec(2, is_positive=True)})
register_task("autoencoder", AutoencoderTask())
get_config = defaults.get_config
"""


@pytest.fixture
def task_path(tmp_path, monkeypatch):
    """Yields a new task file in the `builtin` package, which a temporary registry has discovered."""
    path = tmp_path / "tasks/autoencoder.py"
    path.parent.mkdir()
    path.write_text(TASK_SOURCE)
    registry.get_task("pretrain")  # The built-in tasks must register with the real registry.
    monkeypatch.setattr(builtin, "__path__", [*builtin.__path__, str(path.parent)])
    monkeypatch.setattr(registry, "_TASKS", Registry("task", builtin.__name__))
    with mock.patch.dict(KEYS):
        registry.get_task("autoencoder")
        yield path
    del sys.modules[f"{builtin.__name__}.autoencoder"]


def test_new_task_file_is_discovered_with_its_config_keys(task_path):
    config = load_config("linear", {"task": "autoencoder", "data.path": "videos", "autoencoder.width": "3"})
    registry.validate_config(config, device_count=1)
    stored_config = registry.get_task("autoencoder").get_stored_config(config)
    assert stored_config["autoencoder"] == {"width": 3}
    assert "loss" not in stored_config
    config.autoencoder.width = 0
    with pytest.raises(UserError, match=r"autoencoder\.width must be > 0"):
        registry.validate_config(config, device_count=1)


@pytest.mark.slow
def test_new_task_resumes_reports_and_runs_on_four_devices(task_path, tiny_overrides, tiny_hub_directory, tmp_path):
    overrides = tiny_overrides | {
        "task": "autoencoder",
        "encoder": tiny_hub_directory / "xclip",
        "optimizer.name": "adamw",
        "optimizer.schedule": "constant",
        "optimizer.warmup_fraction": 0,
    }
    workdir = tmp_path / "resumed"
    assert run_config("linear", overrides, workdir, train__steps=4)["best_step"] == 4
    first_metrics = (workdir / "metrics.jsonl").read_text()
    with pytest.raises(UserError, match=r"autoencoder\.width was 2 and is now 3"):
        run_config("linear", overrides, workdir, autoencoder__width=3)
    assert run_config("linear", overrides, workdir)["best_step"] == 8
    assert (workdir / "metrics.jsonl").read_text().startswith(first_metrics)
    assert json.loads((workdir / "config.json").read_text())["task"] == "autoencoder"
    assert "<h2>Training</h2>" in (workdir / "report.html").read_text()

    # A new process has no such file in `builtin`. It registers the task by loading the file as its config.
    output = wait_for_exit(start_main(task_path, tmp_path / "parallel", overrides, JAX_NUM_CPU_DEVICES="4"))
    assert "on 4 x cpu" in output
    assert read_results(tmp_path / "parallel") == read_results(workdir)
    assert read_losses(tmp_path / "parallel") == pytest.approx(read_losses(workdir), rel=1e-4)


def test_get_task_lists_registered_tasks_for_unknown_name():
    with pytest.raises(UserError, match=r"task must be one of adapt, few_shot, .*, got 'pretran'"):
        registry.get_task("pretran")


def test_register_keys_replaces_custom_key_and_rejects_builtin_key():
    with mock.patch.dict(KEYS):
        register_keys({"custom.width": KeySpec(1)})
        register_keys({"custom.width": KeySpec(2)})
        assert load_config("linear").custom.width == 2
        with pytest.raises(UserError, match="'seed' is built in"):
            register_keys({"seed": KeySpec(1)})
