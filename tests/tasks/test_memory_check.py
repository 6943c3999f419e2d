import re

import pytest

from tcgl_jax import UserError, load_config
from tcgl_jax.runtime import memory
from tcgl_jax.tasks import memory_check
from tcgl_jax.tasks.registry import get_task
from tests.support import run_config


@pytest.fixture
def mock_device(monkeypatch):
    """Mocks a device with 85 GB usable. A step takes 5 GB plus 2 GB per video, or 1.5 GB with rematerialization."""

    def compile_step(config, lower_step):
        microbatch_size = config.train.batch_size / config.train.accumulation
        gigabytes_per_video = 1.5 if config.train.rematerialise else 2
        return "compiled", 1e9 * (5 + microbatch_size * gigabytes_per_video)

    monkeypatch.setattr(memory, "get_memory_limit_bytes", lambda: 100e9)
    monkeypatch.setattr(memory_check, "_compile_step", compile_step)


def fit_pretraining_to_memory(overrides):
    return memory_check.fit_to_memory(load_config("pretrain", overrides), get_task("pretrain").lower_step)


@pytest.mark.parametrize(("batch_size", "expected"), [(40, False), (41, True), (53, True)])
def test_fit_to_memory_enables_rematerialization_only_if_needed(mock_device, batch_size, expected):
    config = load_config("pretrain", {"train.batch_size": batch_size})
    fit = memory_check.fit_to_memory(config, get_task("pretrain").lower_step)
    assert fit.config.train.rematerialise is expected
    assert config.train.rematerialise is False


@pytest.mark.parametrize("batch_size", [54, 128, 1000])
def test_fit_to_memory_suggests_overrides_that_fit(mock_device, batch_size):
    with pytest.raises(UserError, match=rf"{batch_size} videos needs {5 + 1.5 * batch_size:.1f} GB") as error_info:
        fit_pretraining_to_memory({"train.batch_size": batch_size})
    suggestions = dict(re.findall(r"--config\.([\w.]+)=(\d+)", str(error_info.value)))
    assert 50 <= int(suggestions["train.batch_size"]) <= 53
    assert batch_size % int(suggestions["train.accumulation"]) == 0
    for key, value in suggestions.items():
        assert fit_pretraining_to_memory({"train.batch_size": batch_size, key: value}).compiled_step


def test_run_rejects_oversized_step_before_reading_videos(tiny_overrides, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "get_memory_limit_bytes", lambda: 1000)
    overrides = {"data.cache": tmp_path / "cache", "train.rematerialise": True, "model.depth": (0, 0, 0, 0)}
    with pytest.raises(UserError, match="No batch size fits"):
        run_config("finetune", tiny_overrides | overrides, tmp_path / "run")
    assert not any(tmp_path.iterdir())
