import json
import shutil
from contextlib import closing

import jax.numpy as jnp
import pytest

from tcgl_jax import UserError
from tcgl_jax.training.checkpoints import CheckpointManager


@pytest.fixture
def checkpoints(tmp_path):
    """A read-only manager for a run of 4 steps. Step 2 has the lowest validation loss, and step 4 has none."""
    with closing(CheckpointManager(tmp_path)) as manager:
        for step, loss in enumerate([3.0, 1.0, 2.0, None], start=1):
            manager.save(step, {"w": jnp.full(2, step)}, {}, {"validation_loss": loss} if loss else {})
    with closing(CheckpointManager(tmp_path, read_only=True)) as manager:
        yield manager


def test_manager_keeps_best_and_two_latest_checkpoints(checkpoints, tmp_path):
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2", "3", "4"]
    assert checkpoints.get_best_step() == 2
    assert checkpoints.get_latest_step() == 4
    assert checkpoints.restore(2, {"w": jnp.zeros(2, int)})["w"].tolist() == [2, 2]


@pytest.mark.parametrize("shapes", [{"w": (3,)}, {"w": (2,), "v": (2,)}])
def test_restore_rejects_wrong_shape_or_missing_array(checkpoints, shapes):
    template = {name: jnp.zeros(shape, int) for name, shape in shapes.items()}
    with pytest.raises(UserError, match=r"[Cc]heckpoint"):
        checkpoints.restore(4, template)


def test_manager_reports_missing_state_and_newer_format(checkpoints, tmp_path):
    shutil.rmtree(tmp_path / "4/state")
    with pytest.raises(UserError, match="Cannot open checkpoint"):
        checkpoints.restore(4, {"w": jnp.zeros(2, int)})

    (tmp_path / "2/description/metadata").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="newer format"):
        checkpoints.read_metadata(2)
