"""Tests the packaged configs, and the loading, validation and migration of configs."""

import json
import re

import jax
import numpy as np
import pytest

from tcgl_jax import UserError, load_config
from tcgl_jax.config.loading import PACKAGED_CONFIG_NAMES, flatten_config, parse_overrides, unflatten_config
from tcgl_jax.config.migration import list_incompatible_changes
from tcgl_jax.encoders.spec import EncoderSpec
from tcgl_jax.models.tarn.few_shot import FewShotTARN
from tcgl_jax.models.tarn.zero_shot import ZeroShotTARN
from tcgl_jax.tasks.components.episodic import get_tarn_config
from tcgl_jax.tasks.networks import (
    build_classifier,
    build_tcgl,
    get_classifier_batch_shapes,
    get_pretraining_batch_shapes,
)
from tcgl_jax.tasks.registry import get_task, validate_config
from tcgl_jax.tasks.sizing import resolve_network_size
from tcgl_jax.training.optimizers import create_optimizer
from tcgl_jax.training.train_step import create_train_state, create_train_step
from tests.support import FIXTURES_DIRECTORY, REPOSITORY_ROOT


def get_stored_config(config):
    return get_task(config.task).get_stored_config(config)


def read_format_1_configs():
    """Returns the stored form of each packaged config of format 1, by name."""
    values_by_name = json.loads((FIXTURES_DIRECTORY / "format_1/configs.json").read_text())
    # The file has every key for `pretrain`, and for the other configs only the differences from it.
    return {name: unflatten_config(values_by_name["pretrain"] | values) for name, values in values_by_name.items()}


def make_episode_batch(config, video_axes):
    frame_count = 5 if config.tarn.embedding == "frames" else 1
    return {
        "features": np.zeros((*video_axes, 3, frame_count, 16), np.float32),
        "lengths": np.ones(video_axes, np.int32),
    }


def build_model_and_batch(config):
    if config.task == "finetune":
        return build_classifier(config, num_classes=101), get_classifier_batch_shapes(config)
    if config.task == "few_shot":
        return FewShotTARN(get_tarn_config(config)), make_episode_batch(config, video_axes=(8, 5, 2))
    if config.task == "zero_shot":
        batch = make_episode_batch(config, video_axes=(8, 5)) | {"class_embeddings": np.ones((8, 5, 300), np.float32)}
        return ZeroShotTARN(get_tarn_config(config)), batch
    return build_tcgl(config), get_pretraining_batch_shapes(config)


@pytest.mark.parametrize("name", PACKAGED_CONFIG_NAMES)
def test_packaged_config_is_valid_and_traces(name):
    config = load_config(name, {"data.path": "videos", "classes.vectors": "embeddings.mat"})
    config.encoder = "" if config.task in ("pretrain", "sweep") else "some_run"
    validate_config(config, device_count=8)
    config = resolve_network_size(config, video_count=1)
    if config.task in ("retrieval", "linear", "adapt"):
        assert EncoderSpec.from_config(config.to_dict()).get_stage_shapes(112)[-1] == (2, 7, 7, 512)
        return
    model, batch = build_model_and_batch(config)
    optimizer = create_optimizer(config.optimizer, total_steps=100)
    state = jax.eval_shape(lambda: create_train_state(model, optimizer, 0, batch, {}))
    new_state, metrics = jax.eval_shape(create_train_step(model, optimizer, seed=0), state, batch)
    assert jax.tree.map(np.shape, new_state) == jax.tree.map(np.shape, state)
    assert metrics["loss"].shape == ()


def test_load_config_converts_overrides_to_key_types():
    arguments = [
        "--config.seed=3",
        "--config.model.depth",
        "2,2,2,2",
        "--config.augment.flip=False",
        "--config.data.path=2024",
    ]
    config = load_config("pretrain", parse_overrides(arguments))
    assert (config.seed, config.model.depth, config.augment.flip, config.data.path) == (3, (2, 2, 2, 2), False, "2024")
    assert load_config(REPOSITORY_ROOT / "configs/pretrain.py").seed == 0


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"train.batchsize": 4}, "Did you mean 'train.batch_size'"),
        ({"train.steps": "many"}, "train.steps must be an integer"),
        ({"train.steps": -1}, ">= 0, got -1"),
        ({"loss.alpha": "nan"}, "finite"),
        ({"model.backbone": "vit"}, "must be one of c3d"),
        ({"sampling.frame_sets": 3}, "multiple of sampling.frame_sets"),
        ({"train.batch_size": 6}, r"number of devices \(4\)"),
        ({"clip.size": 200}, "must fit"),
        ({"sampling.tuples": 1}, "contrast between videos"),
        ({"data.path": ""}, "data.path is empty"),
        ({"optimizer.frozen": "conv("}, "regular expression"),
        ({"task": "linear"}, "requires an encoder"),
    ],
)
def test_invalid_config_is_rejected(overrides, expected_message):
    with pytest.raises(UserError, match=expected_message):
        validate_config(load_config("pretrain", {"data.path": "videos"} | overrides), device_count=4)


def test_manual_documents_every_key_and_config():
    documented_names = set(re.findall(r"`([\w.]+)`", (REPOSITORY_ROOT / "docs/configs.md").read_text()))
    # The manual lists the keys of the two graph views once.
    keys = {key.replace("view2", "view1") for key in flatten_config(load_config("pretrain").to_dict())}
    assert {*keys, *PACKAGED_CONFIG_NAMES} - documented_names == set()


def test_stored_config_has_only_keys_of_its_task():
    linear_sections = "task seed encoder from_scratch dtype data model clip eval hosts".split()
    assert get_stored_config(load_config("linear")).keys() == set(linear_sections)
    assert get_stored_config(load_config("few_shot")).keys() & {"loss", "tarn", "sweep"} == {"tarn"}


def test_only_default_recipes_differ_from_format_1():
    changes_by_name = {
        name: list_incompatible_changes(stored_config, get_stored_config(load_config(name)))
        for name, stored_config in read_format_1_configs().items()
    }
    changed_names = {name for name, changes in changes_by_name.items() if changes}
    assert changed_names == {"pretrain", "pretrain_cpu", "quickstart", "finetune"}
    assert changes_by_name["finetune"] == ["augment.flip was True and is now False"]


@pytest.mark.parametrize("name", ["pretrain", "pretrain_cpu", "finetune"])
def test_format_1_config_json_loads_as_compatible_config(name, tmp_path):
    stored_config = read_format_1_configs()[name]
    (tmp_path / "config.json").write_text(json.dumps(stored_config))
    config = load_config(tmp_path / "config.json", {"train.steps": 7})
    assert list_incompatible_changes(stored_config, get_stored_config(config)) == []
    assert config.model.depth == tuple(stored_config["model"]["depth"])
    assert config.train.steps == 7
