import json

import pytest

from tcgl_jax import load_config
from tcgl_jax.runtime import devices
from tcgl_jax.tasks.sizing import resolve_network_size, resolve_step_count


@pytest.mark.parametrize(
    ("platform", "video_count", "width", "region_size", "step_count"),
    [
        ("cpu", 50, 16, 32, 200),
        ("cpu", 2000, 16, 32, 1000),
        ("cpu", 100_000, 16, 32, 2500),
        ("gpu", 2000, 32, 64, 6250),
        ("tpu", 9600, 64, 64, 30_000),
    ],
)
def test_sizing_depends_on_platform_and_video_count(platform, video_count, width, region_size, step_count, monkeypatch):
    monkeypatch.setattr(devices, "get_platform", lambda: platform)
    config = resolve_network_size(load_config("pretrain"), video_count)
    assert (config.model.width, config.model.region_size) == (width, region_size)
    assert resolve_step_count(config, video_count).train.steps == step_count


def test_sizing_keeps_explicit_values():
    config = resolve_network_size(load_config("pretrain", {"model.width": 24, "train.epochs": 3}), video_count=100)
    assert config.model.width == 24
    assert resolve_step_count(config, segment_count=100).train.steps == 0


def test_sizing_does_not_modify_its_argument():
    config = load_config("pretrain")
    resolve_network_size(config, video_count=100)
    resolve_step_count(config, segment_count=100)
    assert config.to_dict() == load_config("pretrain").to_dict()


def test_resolve_network_size_keeps_stored_size_on_resume(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "config.json").write_text(json.dumps({"model": {"width": 64, "region_size": 64}}))
    config = resolve_network_size(load_config("pretrain"), video_count=100, workdir=tmp_path)
    assert (config.model.width, config.model.region_size) == (64, 64)
