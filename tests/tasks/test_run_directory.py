import shutil

import filelock
import numpy as np
import pytest

from tcgl_jax import UserError, load_encoder
from tcgl_jax.data_pipelines.datasets.dataset import Dataset
from tcgl_jax.training.metrics import read_metrics
from tests.support import FIXTURES_DIRECTORY, flatten_tree, read_losses, read_results, run_config


@pytest.mark.parametrize(
    ("config_name", "overrides", "expected_message"),
    [
        ("pretrain", {"model.width": 8}, "model.width was 4 and is now 8"),
        ("pretrain", {"train.steps": 2}, "already at step 8"),
        ("retrieval", {"from_scratch": True}, "task was 'pretrain'"),
    ],
)
def test_resume_rejects_incompatible_config(
    tiny_overrides, pretrained_run, tmp_path, config_name, overrides, expected_message
):
    workdir = shutil.copytree(pretrained_run, tmp_path / "run")
    with pytest.raises(UserError, match=expected_message):
        run_config(config_name, tiny_overrides | overrides, workdir)
    assert read_results(workdir) == read_results(pretrained_run)


def test_resume_rejects_changed_videos(tiny_overrides, pretrained_run, tmp_path):
    workdir = shutil.copytree(pretrained_run, tmp_path / "run")
    shutil.copytree(tiny_overrides["data.path"], tmp_path / "videos", ignore=shutil.ignore_patterns("0001*"))
    with pytest.raises(UserError, match="their splits have changed"):
        run_config("pretrain", tiny_overrides, workdir, data__path=tmp_path / "videos")


def test_run_rejects_locked_directory_and_foreign_files(tiny_overrides, tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(UserError, match="Another run"):
        run_config("pretrain", tiny_overrides, tmp_path)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(UserError, match="not written by tcgl_jax"):
        run_config("pretrain", tiny_overrides, tmp_path)


@pytest.mark.slow
def test_format_1_run_resumes_with_its_legacy_config(tiny_overrides, tmp_path, monkeypatch):
    # The bytes of generated videos depend on the processor that encodes them, so use the fixture's fingerprint.
    monkeypatch.setattr(Dataset, "compute_fingerprint", lambda _: "23b92cd847787f362319")
    workdir = shutil.copytree(FIXTURES_DIRECTORY / "format_1/run", tmp_path / "run")
    overrides = tiny_overrides | {
        "data.path": "",
        "data.generated_videos": 12,
        "model.width": 2,
        "model.depth": (0, 0, 0, 0),
    }
    with pytest.raises(UserError, match=r"clip.input was 'motion'.*--config=.*config\.json"):
        run_config("pretrain", overrides, workdir)
    legacy_overrides = {
        "clip.input": "motion",
        "optimizer.name": "adamw",
        "optimizer.learning_rate": 1e-3,
        "model.backbone": "r3d",
        "data.segment_frames": 250,
        "sampling.snippet_frames": 0,
        "sampling.neighbor_rate": 0,
        "augment.smallest_crop": 0.52,
        "loss.lambda_graph": 1,
        "loss.intra_reads_map": False,
        "loss.order_reads_joins": False,
        "loss.video_projection": True,
        "loss.video_temperature": 0.15,
    }
    stored_params = flatten_tree(load_encoder(workdir).variables["params"])
    run_config("pretrain", overrides | legacy_overrides, workdir, train__steps=3, train__checkpoint_every=3)
    metric_rows = read_metrics(workdir)
    assert [row["step"] for row in metric_rows] == [3]
    # Step 3 continues from the stored weights: one AdamW step changes a weight by about the learning rate at most.
    shutil.rmtree(workdir / "checkpoints/2")
    max_update = np.abs(flatten_tree(load_encoder(workdir).variables["params"]) - stored_params).max()
    assert 0 < max_update < 2 * metric_rows[0]["learning_rate"]


@pytest.mark.slow
def test_resume_skips_files_that_were_unreadable_at_start(tiny_overrides, tmp_path):
    video_directory = shutil.copytree(tiny_overrides["data.path"], tmp_path / "videos")
    overrides = tiny_overrides | {"data.path": video_directory}
    video_path = video_directory / "bob/0000.mp4"
    original_bytes = video_path.read_bytes()
    video_path.write_bytes(b"")
    run_config("pretrain", overrides, tmp_path / "run", train__steps=4)
    video_path.write_bytes(original_bytes)
    assert run_config("pretrain", overrides, tmp_path / "run")["videos_unreadable"] == 1
    assert list(read_losses(tmp_path / "run")) == list(range(1, 9))
