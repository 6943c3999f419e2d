import os
import shutil
import subprocess
import sys
from contextlib import closing
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from tcgl_jax import UserError
from tcgl_jax.training import checkpoint_recovery
from tcgl_jax.training.checkpoint_recovery import quarantine_corrupted_checkpoints
from tcgl_jax.training.checkpoints import CheckpointManager

# Saves and restores a replicated array whose two replicas differ by one unit in the last place.
DIVERGENT_REPLICAS_SCRIPT = """
import pathlib, sys
import jax, numpy as np
from tcgl_jax.runtime import mesh
from tcgl_jax.training.checkpoint_recovery import quarantine_corrupted_checkpoints
from tcgl_jax.training.checkpoints import CheckpointManager

ones = np.ones(4096, np.float32)
replicas = jax.device_put([ones, np.nextafter(ones, 2)], jax.devices())
arrays = {"w": jax.make_array_from_single_device_arrays(ones.shape, mesh.get_replicated_sharding(), replicas)}
directory = pathlib.Path(sys.argv[1])
manager = CheckpointManager(directory)
manager.save(1, arrays, {}, {})
manager.wait_until_finished()
quarantine_corrupted_checkpoints(directory)
print(np.unique(manager.restore(1, arrays)["w"]))
"""


@pytest.fixture(autouse=True)
def _no_retry_delay(monkeypatch):
    monkeypatch.setattr(checkpoint_recovery, "_RETRY_DELAY_SECONDS", 0)


@pytest.fixture
def checkpoint_directory(tmp_path):
    """A directory with intact checkpoints of steps 1, 2 and 3."""
    with closing(CheckpointManager(tmp_path)) as manager:
        for step in (1, 2, 3):
            manager.save(step, {"w": jnp.full(2, step)}, {}, {"validation_loss": float(step)})
    return tmp_path


def list_files(directory):
    return [path for path in sorted(directory.rglob("*")) if path.is_file()]


def corrupt_file(path, corruption):
    if corruption == "delete":
        path.unlink()
    elif corruption == "truncate":
        path.write_bytes(b"")
    else:
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 0x80
        path.write_bytes(content)


@pytest.mark.parametrize("corruption", ["truncate", "flip_bit", "delete"])
def test_quarantine_leaves_restorable_checkpoint_after_any_file_is_corrupted(tmp_path, corruption):
    weights = np.random.default_rng(0).standard_normal(5000, np.float32)
    intact_directory = tmp_path / "intact"
    with closing(CheckpointManager(intact_directory)) as manager:
        for step in (1, 2):
            manager.save(step, {"w": jnp.asarray(step * weights)}, {}, {"validation_loss": 1 / step})

    resumed_steps = []
    for file_index, path in enumerate(list_files(intact_directory / "2")):
        directory = shutil.copytree(intact_directory, tmp_path / f"{file_index}/checkpoints")
        corrupt_file(directory / path.relative_to(intact_directory), corruption)
        quarantine_corrupted_checkpoints(directory)
        with closing(CheckpointManager(directory)) as manager:
            step = manager.get_latest_step()
            np.testing.assert_array_equal(manager.restore(step, {"w": weights})["w"], step * weights)
        resumed_steps.append(step)
    assert 1 in resumed_steps


def test_quarantine_raises_if_no_checkpoint_is_intact(tmp_path):
    (tmp_path / "5").mkdir()
    with pytest.raises(UserError, match="no intact checkpoint"):
        quarantine_corrupted_checkpoints(tmp_path)
    assert (tmp_path / "5").exists()


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory"),
        OSError(116, "Stale file handle"),
        ValueError("UNAVAILABLE: Error reading local file"),
        Exception("anything else"),
    ],
)
def test_quarantine_keeps_checkpoints_on_transient_error(checkpoint_directory, monkeypatch, error):
    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "restore", mock.Mock(side_effect=error))
    with pytest.raises(UserError, match="does not indicate corruption"):
        quarantine_corrupted_checkpoints(checkpoint_directory)
    assert sorted(path.name for path in checkpoint_directory.iterdir()) == ["1", "2", "3"]


def test_quarantine_keeps_checkpoint_whose_files_reappear(checkpoint_directory, monkeypatch):
    state_directory = checkpoint_directory / "3/state"
    moved_directory = state_directory.rename(checkpoint_directory / "3/moved")

    def move_back_before_retry(delay_seconds):
        if delay_seconds == 1:
            moved_directory.rename(state_directory)

    monkeypatch.setattr(checkpoint_recovery.time, "sleep", move_back_before_retry)
    monkeypatch.setattr(checkpoint_recovery, "_RETRY_DELAY_SECONDS", 1)
    quarantine_corrupted_checkpoints(checkpoint_directory)
    assert sorted(path.name for path in checkpoint_directory.iterdir()) == ["1", "2", "3"]


def test_quarantine_keeps_checkpoint_of_divergent_replicas(tmp_path):
    command = [sys.executable, "-c", DIVERGENT_REPLICAS_SCRIPT, tmp_path]
    output = subprocess.check_output(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"})
    assert output.strip() == b"[1.]"


def test_detect_corruption_classifies_every_bit_flip(tmp_path):
    """`_detect_corruption` raises if it cannot classify an error, which would fail this test."""
    with closing(CheckpointManager(tmp_path)) as manager:
        manager.save(1, {"w": jnp.arange(50.0)}, {}, {})

    rng = np.random.default_rng(0)
    detection_count = 0
    for path in list_files(tmp_path / "1"):
        original_content = path.read_bytes()
        for offset in rng.integers(len(original_content), size=6):
            content = bytearray(original_content)
            content[offset] ^= 1
            path.write_bytes(content)
            detection_count += checkpoint_recovery._detect_corruption(tmp_path / "1") is not None
        path.write_bytes(original_content)
    assert detection_count > 15
