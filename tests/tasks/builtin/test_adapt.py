import itertools
import shutil

import numpy as np
import pytest

from tcgl_jax import (
    UserError,
    adapt,
    build_index,
    classify,
    cli,
    export_encoder,
    load_encoder,
    open_index,
    write_video,
)
from tcgl_jax.training.metrics import read_metrics
from tcgl_jax.utils.arrays import l2_normalize
from tests.support import make_seeded_clips, read_losses, run_config


def test_adapted_encoder_works_with_every_command_and_task(video_directory, mock_hub, tmp_path, capsys):
    workdir = tmp_path / "run"
    export_path = tmp_path / "adapted.safetensors"
    cli.main(["adapt", str(video_directory), "--out", str(workdir)])
    assert "frozen" in capsys.readouterr().out
    paths = sorted(video_directory.glob("*/*"))
    unseen_video = make_seeded_clips((9, 16, 16, 3))
    export_encoder(workdir, export_path)
    embeddings = load_encoder(workdir).embed_videos([*paths, unseen_video])
    np.testing.assert_array_equal(load_encoder(export_path).embed_videos([*paths, unseen_video]), embeddings)

    # An index outlives the run, and its text search ranks videos as the frozen encoder does.
    build_index(video_directory, tmp_path / "adapted", workdir)
    build_index(video_directory, tmp_path / "frozen")
    shutil.rmtree(workdir)
    adapted_index = open_index(tmp_path / "adapted")
    frozen_index = open_index(tmp_path / "frozen")
    adapted_hits = adapted_index.nearest(adapted_index.encoder.embed_texts(["hop"])[0], 9)
    frozen_hits = frozen_index.nearest(frozen_index.encoder.embed_texts(["hop"])[0], 9)
    assert [hit.path for hit in adapted_hits] == [hit.path for hit in frozen_hits]
    frozen_score = frozen_index.search(text="hop")[0].score
    assert adapted_index.search(text="hop")[0].score == pytest.approx(frozen_score, abs=0.02)
    expected_scores = np.sort(l2_normalize(embeddings[:-1]) @ l2_normalize(embeddings[0]))[::-1]
    scores = [hit.score for hit in adapted_index.nearest(embeddings[0], 99)]
    np.testing.assert_allclose(scores, expected_scores, atol=1e-3)
    assert classify(paths, export_path, labels="bob,hop") == classify(paths, labels="bob,hop")

    # Each class is three files with the same pixels and different bytes, so every task has a known answer.
    copies_directory = tmp_path / "copies"
    original_paths = sorted(video_directory.glob("*/000[0-5].mp4"))
    for original_path, padding_bytes in itertools.product(original_paths, range(1, 4)):
        copy_path = copies_directory / original_path.parent.name / f"{padding_bytes}.mp4"
        copy_path.parent.mkdir(parents=True, exist_ok=True)
        copy_path.write_bytes(original_path.read_bytes() + bytes(padding_bytes))
    predictions = classify(original_paths, export_path, examples=copies_directory)
    assert [(prediction.path, prediction.label) for prediction in predictions] == [
        (str(path), path.parent.name) for path in original_paths
    ]

    overrides = {"data.path": copies_directory, "encoder": export_path, "episodes.ways": 2, "episodes.test": 20}
    linear = run_config("linear", overrides, tmp_path / "linear")
    assert (linear["top1"], linear["videos_evaluated"]) == (1, 4)
    few_shot = run_config("few_shot", overrides, tmp_path / "few_shot")
    assert (few_shot["accuracy"], few_shot["baseline_accuracy"], few_shot["videos_evaluated"]) == (1, 1, 6)
    assert load_encoder(tmp_path / "few_shot").identity == load_encoder(export_path).identity
    export_encoder(tmp_path / "linear", export_path)
    assert classify(paths, export_path) == classify(paths, tmp_path / "linear")


def test_adapt_training_is_independent_of_labels_names_and_duplicates(video_directory, tiny_hub_directory, tmp_path):
    unlabeled_directory = tmp_path / "unlabeled"
    unlabeled_directory.mkdir()
    for index, path in enumerate(2 * sorted(video_directory.glob("*/*"), reverse=True)):
        shutil.copy(path, unlabeled_directory / f"{index}.mp4")
    overrides = {"encoder": tiny_hub_directory / "xclip", "train.log_every": 1, "adapt.max_segments": 20}
    labeled_results = run_config("adapt", overrides, tmp_path / "labeled_run", data__path=video_directory)
    unlabeled_results = run_config("adapt", overrides, tmp_path / "unlabeled_run", data__path=unlabeled_directory)
    assert labeled_results["segments"] == 20
    assert "recall_at_1" in labeled_results
    assert "recall_at_1" not in unlabeled_results
    assert read_losses(tmp_path / "labeled_run") == read_losses(tmp_path / "unlabeled_run")
    resumed_results = run_config("adapt", overrides, tmp_path / "unlabeled_run", data__path=unlabeled_directory)
    assert resumed_results == unlabeled_results


def test_adapt_excludes_test_videos_and_minimizes_every_loss_term(video_directory, tiny_hub_directory, tmp_path):
    overrides = {
        "encoder": tiny_hub_directory / "xclip",
        "data.path": video_directory,
        "data.test_fraction": 0.4,
        "adapt.frame_graph": True,
        "adapt.lambda_order": 1,
        "train.steps": 60,
        "train.log_every": 1,
    }
    results = run_config("adapt", overrides, tmp_path / "run")
    assert (results["segments"], results["videos_evaluated"]) == (18, 12)
    rows = read_metrics(tmp_path / "run")
    for name, min_decrease in {"graph_loss": 0.3, "anchor_loss": 0.08, "order_loss": 0.2}.items():
        assert np.mean([row[name] for row in rows[-10:]]) < rows[0][name] - min_decrease, name
    for row in rows:  # A term can also decrease as a side effect of the others, so check that the loss includes each.
        assert row["loss"] == pytest.approx(row["graph_loss"] + 4 * row["anchor_loss"] + row["order_loss"], rel=1e-5)


def test_adapt_requires_at_least_four_segments(tiny_hub_directory, tmp_path):
    video_path = tmp_path / "videos/a.mp4"
    write_video(video_path, make_seeded_clips((200, 16, 16, 3)), frame_rate=4)  # 50 seconds
    assert adapt(video_path.parent, tmp_path / "long_run", tiny_hub_directory / "xclip")["segments"] == 5
    write_video(video_path, make_seeded_clips((120, 16, 16, 3)), frame_rate=4)  # 30 seconds
    with pytest.raises(UserError, match="at least 4"):
        adapt(video_path.parent, tmp_path / "short_run", tiny_hub_directory / "xclip")


@pytest.mark.slow
def test_adapt_motion_pretrains_and_ensembles_motion_encoder(video_directory, tiny_hub_directory, tmp_path):
    overrides = {
        "encoder": tiny_hub_directory / "xclip",
        "data.path": video_directory,
        "adapt.motion": True,
        "adapt.motion_steps": 2,
    }
    workdir = tmp_path / "run"
    results = run_config("adapt", overrides, workdir)
    assert run_config("adapt", overrides, workdir) == results
    _, motion_encoder = load_encoder(workdir).base.members
    assert motion_encoder.identity == load_encoder(workdir / "motion").identity
