import json
import shutil

import numpy as np
import pytest

from tcgl_jax import UserError, explain, load_encoder, write_video
from tcgl_jax.data_pipelines.video.synthetic import MOTIONS, render_motion
from tcgl_jax.encoders.backbone import BackboneEncoder
from tcgl_jax.evaluation.retrieval import compute_cross_group_metrics
from tcgl_jax.training.metrics import read_metrics
from tests.support import flatten_tree, read_results, run_config


def test_pretrain_writes_metrics_results_and_report(pretrained_run):
    metric_rows = read_metrics(pretrained_run)
    validation_rows = [row for row in metric_rows if "validation_recall_at_1" in row]
    assert [row["step"] for row in validation_rows] == [4, 8]
    assert all(row["videos_per_second"] > 0 for row in metric_rows)
    assert any(path.stat().st_size > 1000 for path in pretrained_run.glob("tensorboard/events*"))

    results = read_results(pretrained_run)
    assert results["best_step"] == min(validation_rows, key=lambda row: row["validation_loss"])["step"]
    assert results["videos_evaluated"] == 12
    assert results["gallery_videos"] == 48
    assert results["test_videos_seen_in_training"] == 0
    assert results["baseline_order_accuracy"] == 1 / 6

    report = (pretrained_run / "report.html").read_text()
    for heading in ("Training", "Nearest neighbors", "Confusion matrix", "Activation maps"):
        assert f"<h2>{heading}</h2>" in report


def test_pretrain_results_are_independent_of_eval_batch_size(tiny_overrides, pretrained_run, tmp_path):
    workdir = shutil.copytree(pretrained_run, tmp_path / "run")
    results = run_config("pretrain", tiny_overrides, workdir, eval__batch_size=7)
    assert results == pytest.approx(read_results(pretrained_run), abs=1e-6)


def test_pretrain_accepts_single_unlabeled_video(tiny_overrides, tmp_path):
    video_directory = tmp_path / "videos"
    noise_frames = np.random.default_rng(0).integers(0, 256, (1000, 16, 16, 3), np.uint8)
    write_video(video_directory / "long.mp4", noise_frames, frame_rate=25)
    (video_directory / "broken.mp4").touch()
    overrides = tiny_overrides | {"data.path": video_directory}
    results = run_config("pretrain", overrides, tmp_path / "run")
    assert results == {"videos_evaluated": 0, "best_step": 8, "videos_unreadable": 1, "videos_missing": 0}
    assert json.loads((tmp_path / "run/skipped.json").read_text())["unreadable"] == {"broken.mp4": "the file is empty"}
    with pytest.raises(UserError, match="two or more classes"):
        run_config("linear", overrides, tmp_path / "probe", encoder=tmp_path / "run")


@pytest.mark.slow
def test_pretrain_initializes_from_encoder(tiny_overrides, pretrained_run, tmp_path):
    overrides = {"encoder": pretrained_run, "train.steps": 1, "optimizer.learning_rate": 1e-9, "seed": 5}
    run_config("pretrain", tiny_overrides | overrides, tmp_path)
    initial_params = flatten_tree(load_encoder(pretrained_run).variables["params"])
    final_params = flatten_tree(load_encoder(tmp_path).variables["params"])
    np.testing.assert_allclose(final_params, initial_params, atol=1e-6)


def compute_network_map(encoder, paths):
    """Returns the retrieval mAP of the network's features alone, without the histogram view."""
    embeddings = encoder.embed_videos(paths, clips=2)[:, : -encoder.spec.histogram_features]
    labels = [path.parent.name for path in paths]
    return compute_cross_group_metrics(embeddings, labels, groups=range(len(paths)))["mean_average_precision"]


def compute_localization_accuracy(encoder, video_path):
    """Returns the fraction of frames whose activation peaks on the moving object, and that fraction by chance."""
    is_peak_on_object = []
    object_fractions = []
    for index, motion in enumerate(list(MOTIONS) * 4):
        rng = np.random.default_rng(10_000 + index)
        frames, object_coverage = render_motion(motion, rng)
        # Pad the frames to a random horizontal offset, so that always predicting the center fails.
        left_padding = 2 * rng.integers(49)
        padding = ((0, 0), (0, 0), (left_padding, 96 - left_padding))
        write_video(video_path, np.pad(frames, (*padding, (0, 0)), "edge"), frame_rate=25)
        object_masks = np.pad(object_coverage, padding)[::2] > 0  # The encoder reads every second frame.
        heat_maps = explain(encoder, video_path, motion if encoder.classes else None, short_side=48).heat
        for object_mask, heat_map in zip(object_masks, heat_maps, strict=True):
            is_peak_on_object.append(object_mask.ravel()[heat_map.argmax()])
        object_fractions.append(object_masks.mean())
    return np.mean(is_peak_on_object), np.mean(object_fractions)


@pytest.mark.slow
def test_quickstart_learns_motion_and_localizes_moving_object(quickstart_run, tiny_overrides, tmp_path):
    results = read_results(quickstart_run)
    assert results["order_accuracy"] >= 0.6
    assert results["recall_at_1"] >= max(0.95, results["baseline_recall_at_1"])

    # The histograms separate these motions without any training, so the network is also scored alone.
    encoder = load_encoder(quickstart_run)
    untrained_encoder = BackboneEncoder.from_seed(encoder.spec, seed=0)
    paths = sorted(tiny_overrides["data.path"].glob("*/*.mp4"))
    assert compute_network_map(encoder, paths) >= compute_network_map(untrained_encoder, paths) + 0.25

    probe_overrides = {"data.cache": tiny_overrides["data.cache"], "data.generated_videos": 360}
    assert run_config("linear", probe_overrides, tmp_path / "probe", encoder=quickstart_run)["top1"] > 0.9
    for run_directory in (quickstart_run, tmp_path / "probe"):
        accuracy, chance_accuracy = compute_localization_accuracy(load_encoder(run_directory), tmp_path / "padded.mp4")
        print(f"The peak is on the moving object in {accuracy:.1%} of frames. Chance is {chance_accuracy:.1%}.")
        assert accuracy > 8 * chance_accuracy
