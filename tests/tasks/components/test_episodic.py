"""Runs the few-shot and zero-shot tasks end to end."""

import itertools
import json
import shutil

import numpy as np
import pytest

from tcgl_jax import UserError, load_encoder, write_video
from tcgl_jax.data_pipelines.video.synthetic import MOTIONS, render_motion
from tcgl_jax.encoders.serialization.export_format import read_export
from tcgl_jax.features import streaming
from tests.support import flatten_tree, read_losses, read_results, run_config, start_main, wait_for_exit


@pytest.fixture
def episodic_overrides(tiny_overrides, pretrained_run):
    """Returns overrides that train a tiny TARN on a few short episodes."""
    return tiny_overrides | {
        "encoder": pretrained_run,
        "episodes.ways": 2,
        "episodes.validation": 20,
        "episodes.test": 50,
        "episodes.max_segments": 3,
        "tarn.hidden": 4,
        "tarn.semantic_hidden": 4,
        "tarn.tries_network": True,
        "train.batch_size": 1,
    }


def read_matcher_weights(workdir):
    arrays, _ = read_export(workdir / "matcher.safetensors")
    return flatten_tree(arrays).tolist()


@pytest.mark.parametrize("config_name", ["few_shot", "few_shot_paper", "zero_shot", "zero_shot_paper"])
def test_test_classes_do_not_affect_training_or_selection(
    episodic_overrides, tiny_hub_directory, tmp_path, config_name
):
    video_directory = shutil.copytree(
        episodic_overrides["data.path"], tmp_path / "videos", ignore=shutil.ignore_patterns("00[345]*")
    )
    overrides = episodic_overrides | {
        "data.path": video_directory,
        "classes.splits": 1,
        "classes.vectors": tiny_hub_directory / "xclip",
    }
    original_run = tmp_path / "original"
    results = run_config(config_name, overrides, original_run)
    class_split = json.loads((original_run / "class_split.json").read_text())
    assert sorted(itertools.chain(*class_split.values())) == sorted(MOTIONS)
    assert results["videos_evaluated"] == 10

    # Replacing the test videos with noise must change the results, but not the model.
    test_paths = [path for name in class_split["test"] for path in (video_directory / name).iterdir()]
    noise_videos = np.random.default_rng(0).integers(0, 256, (10, 9, 16, 16, 3), np.uint8)
    for path, frames in zip(test_paths, noise_videos, strict=True):
        path.unlink()
        write_video(path, frames, frame_rate=25)
    noise_run = tmp_path / "noise"
    assert run_config(config_name, overrides, noise_run) != results
    assert read_losses(noise_run) == read_losses(original_run)
    assert read_matcher_weights(noise_run) == read_matcher_weights(original_run)
    with pytest.raises(UserError, match="their splits have changed"):
        run_config(config_name, overrides, original_run)


def test_class_splits_resume_and_share_cached_features(episodic_overrides, pretrained_run, tmp_path, monkeypatch):
    results = run_config("few_shot", episodic_overrides, tmp_path, classes__splits=2, episodes__extra_shots=5)
    accuracies = [read_results(tmp_path / name)["accuracy"] for name in ("split_1", "split_2")]
    assert results["accuracy"] == pytest.approx(np.mean(accuracies))
    assert results["accuracy_deviation"] == pytest.approx(np.std(accuracies, ddof=1))
    expected_gain = results["accuracy_5_shot"] - results["baseline_accuracy_5_shot"]
    assert results["accuracy_5_shot_gain"] == pytest.approx(expected_gain)
    assert load_encoder(tmp_path / "split_2").identity == load_encoder(pretrained_run).identity

    monkeypatch.setattr(streaming, "read_segment_clips", None)  # Decoding any video would now fail.
    first_split_metrics = (tmp_path / "split_1/metrics.jsonl").read_text()
    assert run_config("few_shot", episodic_overrides, tmp_path, classes__splits=3)["splits"] == 3
    assert (tmp_path / "split_1/metrics.jsonl").read_text() == first_split_metrics


@pytest.mark.parametrize(
    ("config_name", "overrides", "expected_message"),
    [
        ("few_shot", {"episodes.shots": 10}, "too few for a query and 10 shots"),
        ("few_shot", {"episodes.ways": 5}, "need 15 classes"),
        ("zero_shot", {"classes.vectors": "missing.csv"}, "classes.vectors must be"),
        ("zero_shot", {"classes.unseen": 5}, "each need 2 separate classes"),
    ],
)
def test_invalid_config_is_rejected_before_reading_videos(
    episodic_overrides, tmp_path, config_name, overrides, expected_message
):
    with pytest.raises(UserError, match=expected_message):
        run_config(config_name, episodic_overrides | overrides, tmp_path / "run", data__cache=tmp_path / "cache")
    assert not list(tmp_path.iterdir())


def test_hub_encoder_works_with_every_frozen_encoder_task(episodic_overrides, tiny_hub_directory, tmp_path):
    xclip_directory = tiny_hub_directory / "xclip"
    overrides = episodic_overrides | {"encoder": xclip_directory, "classes.vectors": xclip_directory}
    assert run_config("retrieval", overrides, tmp_path / "retrieval")["baseline"] == "random features"
    assert run_config("linear", overrides, tmp_path / "linear")["videos_evaluated"] == 12
    assert load_encoder(tmp_path / "linear").classes == tuple(sorted(MOTIONS))
    assert run_config("zero_shot", overrides, tmp_path / "zero_shot")["videos_evaluated"] == 20
    assert run_config("few_shot", overrides, tmp_path / "few_shot", tarn__tries_network=False)["best_step"] == 0
    assert not (tmp_path / "few_shot/checkpoints").exists()
    assert load_encoder(tmp_path / "few_shot").identity == load_encoder(xclip_directory).identity
    with pytest.raises(UserError, match="use the resnet50 encoder"):
        run_config("few_shot_paper_f", overrides, tmp_path / "tarn_f")


@pytest.mark.slow
def test_single_episode_batch_gives_same_losses_on_four_devices(episodic_overrides, tiny_hub_directory, tmp_path):
    overrides = episodic_overrides | {"encoder": tiny_hub_directory / "resnet", "episodes.max_segments": 2}
    run_config("few_shot_paper_f", overrides, tmp_path / "one_device")
    wait_for_exit(start_main("few_shot_paper_f", tmp_path / "four_devices", overrides, JAX_NUM_CPU_DEVICES="4"))
    assert read_losses(tmp_path / "four_devices") == pytest.approx(read_losses(tmp_path / "one_device"), rel=1e-4)


@pytest.mark.slow
def test_few_shot_separates_classes_that_differ_only_in_order(quickstart_run, tmp_path):
    rng = np.random.default_rng(0)
    for motions in itertools.permutations(("bob", "sway", "hop", "shake")):
        for video_index in range(10):
            segments = []
            for motion in motions:
                frames, _ = render_motion(motion, rng)
                segments.append(frames[24:56])  # The length of one segment.
            path = tmp_path / "videos" / "-".join(motions) / f"{video_index}.mp4"
            write_video(path, np.concatenate(segments), frame_rate=25)
    overrides = {"encoder": quickstart_run, "data.path": tmp_path / "videos", "data.cache": tmp_path}
    for config_name, extra_overrides in (("few_shot", {}), ("few_shot_paper", {"train.steps": 4000})):
        results = run_config(config_name, overrides | extra_overrides, tmp_path / config_name)
        print(f"{config_name}: {results['accuracy']:.1%}. Nearest class mean: {results['baseline_accuracy']:.1%}.")
        assert results["accuracy"] > results["baseline_accuracy"] + 0.2
