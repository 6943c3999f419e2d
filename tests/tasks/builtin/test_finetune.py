from unittest import mock

import numpy as np
import pytest

from tcgl_jax import UserError, classify, export_encoder, load_config, load_encoder
from tcgl_jax.data_pipelines.datasets.collection import VideoCollection
from tcgl_jax.encoders.run_loading import PROBE_FILE_NAME
from tcgl_jax.tasks.components.recognition import RecognitionSplit
from tests.support import flatten_tree, read_losses, run_config


def test_finetune_saves_no_checkpoint_after_divergence(tiny_overrides, tmp_path):
    with pytest.raises(UserError, match="diverged"):
        run_config("finetune", tiny_overrides, tmp_path, optimizer__learning_rate=1e30, model__depth=(0, 0, 0, 0))
    assert not list((tmp_path / "checkpoints").iterdir())


def test_finetune_initializes_from_encoder_unless_from_scratch(tiny_overrides, pretrained_run, tmp_path):
    overrides = tiny_overrides | {
        "encoder": pretrained_run,
        "seed": 1,
        "classifier.falls_back": False,
        "optimizer.learning_rate": 1e-3,
    }
    pretrained_params = flatten_tree(load_encoder(pretrained_run).variables["params"])
    distances = {}
    for name, from_scratch in (("pretrained", False), ("scratch", True)):
        workdir = tmp_path / name
        run_config("finetune", overrides, workdir, from_scratch=from_scratch)
        distances[name] = np.abs(flatten_tree(load_encoder(workdir).variables["params"]) - pretrained_params).max()
        assert read_losses(workdir)[1] == pytest.approx(np.log(6))  # The head starts uniform over the 6 classes.
    assert 0 < distances["pretrained"] < 0.01 < 0.1 < distances["scratch"]


@pytest.mark.parametrize(("model_name", "block_count"), [("xclip", 1), ("siglip", 0), ("resnet", 1)])
def test_finetune_updates_and_exports_hub_encoder(
    video_directory, tiny_hub_directory, tmp_path, model_name, block_count
):
    overrides = {
        "encoder": tiny_hub_directory / model_name,
        "dtype": "float32",
        "data.path": video_directory,
        "data.test_fraction": 0.4,
        "classifier.blocks": block_count,
        "classifier.falls_back": False,
        "optimizer.learning_rate": 1e-3,
        "train.batch_size": 4,
        "train.steps": 3,
    }
    results = run_config("finetune", overrides, tmp_path / "run")
    export_encoder(tmp_path / "run", tmp_path / "tuned.safetensors")
    encoder = load_encoder(tmp_path / "tuned.safetensors", "float32")
    hub_params = load_encoder(tiny_hub_directory / model_name, "float32").load_pretrained_params(np.dtype("float32"))
    initial_params = {name: hub_params[name] for name in encoder.tuned_params}
    assert 0 < np.abs(flatten_tree(encoder.tuned_params) - flatten_tree(initial_params)).max() < 0.01
    if model_name != "resnet":  # A block count of 0 tunes all the blocks.
        assert ("layers_0" in encoder.tuned_params) == (block_count == 0)

    catalog = VideoCollection(load_config("finetune", overrides).data).get_split_catalog(1)
    test_paths = [video_directory / entry.path for entry in catalog.entries if entry.split == "test"]
    is_correct = [f"/{prediction.label}/" in prediction.path for prediction in classify(test_paths, encoder)]
    assert np.mean(is_correct) == results["top1"]
    with pytest.raises(UserError, match="need the siglip2 or xclip"):
        classify(test_paths, encoder, labels="bob")


def test_finetune_falls_back_to_linear_probe(tiny_overrides, pretrained_run, tmp_path, monkeypatch):
    probe_results = run_config("linear", tiny_overrides, tmp_path / "probe", encoder=pretrained_run)
    overrides = tiny_overrides | {"encoder": pretrained_run, "train.steps": 1, "optimizer.learning_rate": 1e-9}
    workdir = tmp_path / "finetune"
    results = run_config("finetune", overrides, workdir)
    assert (results["top1"], results["best_step"]) == (probe_results["top1"], 0)
    assert (workdir / PROBE_FILE_NAME).exists()

    # The probe must remain the run's model if a repeated run is interrupted.
    monkeypatch.setattr(RecognitionSplit, "select_penalty", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        run_config("finetune", overrides, workdir)
    class_directory = tiny_overrides["data.path"] / "hop"
    assert classify(class_directory, workdir) == classify(class_directory, tmp_path / "probe")
