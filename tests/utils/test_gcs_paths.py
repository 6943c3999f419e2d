"""Tests for runs and exported encoders at `gs://` paths, against a local fake of Google Cloud Storage."""

import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

from tests.support import read_losses, read_results, run_config, start_main, wait_for_exit
from tests.utils.fake_gcs import FakeGcsServer

pytestmark = pytest.mark.slow


@pytest.fixture
def bucket_objects(tmp_path, monkeypatch):
    """Directs every client to a fake server, and yields the content of each object in `gs://bucket`, by name."""
    server = FakeGcsServer()
    for name in ("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"):
        monkeypatch.setenv(name, f"http://{server.address}")
    # These variables stop the clients from looking for real credentials, and from asking Google for the bucket's type.
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, server.address)
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    monkeypatch.setenv("FSSPEC_GS_TOKEN", "anon")
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.objects
        server.shutdown()


def run_command(*arguments):
    """Runs `tcgl` in a subprocess, and returns its output."""
    command = [sys.executable, "-m", "tcgl_jax.cli", *map(str, arguments)]
    return wait_for_exit(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))


def test_gcs_run_resumes_and_exports_like_local_run(bucket_objects, tiny_overrides, tmp_path):
    overrides = tiny_overrides | {
        "optimizer.schedule": "constant",
        "optimizer.warmup_fraction": 0.0,
        "train.checkpoint_every": 2,
    }
    local_run = tmp_path / "local"
    run_config("pretrain", overrides, local_run)

    def run_in_bucket(extra_overrides, expected_code=0):
        return wait_for_exit(start_main("pretrain", "gs://bucket/runs/a", overrides | extra_overrides), expected_code)

    run_in_bucket({"train.steps": 6})
    del bucket_objects["runs/a/checkpoints/6/commit_success.txt"]  # Simulates a kill while saving step 6.
    assert "Training steps 5 to 8" in run_in_bucket({})
    bucket_objects["runs/a/checkpoints/8/description/metadata"] = b"{"
    assert "Checkpoint 8 is corrupted" in run_in_bucket({})
    assert any(name.startswith("runs/a/tensorboard/events") for name in bucket_objects)
    metric_rows = map(json.loads, bucket_objects["runs/a/metrics.jsonl"].splitlines())
    assert [(row["step"], row["loss"]) for row in metric_rows] == list(read_losses(local_run).items())
    assert json.loads(bucket_objects["runs/a/results.json"]) == read_results(local_run)
    assert b"pretrain: a" in bucket_objects["runs/a/report.html"]
    assert "holds a different run" in run_in_bucket({"seed": 1}, expected_code=1)

    def compute_embeddings(encoder, output_path):
        run_command("embed", tiny_overrides["data.path"] / "bob", "--encoder", encoder, "--out", output_path)
        return np.load(output_path)["embeddings"]

    run_command("export", "gs://bucket/runs/a/", "--out", "gs://bucket/a.safetensors")
    remote_embeddings = compute_embeddings("gs://bucket/a.safetensors", tmp_path / "remote.npz")
    np.testing.assert_array_equal(remote_embeddings, compute_embeddings(local_run, tmp_path / "local.npz"))
    assert not os.path.exists("gs:")


@pytest.mark.usefixtures("bucket_objects")
def test_classify_loads_tarn_run_from_gcs(tiny_overrides, pretrained_run):
    overrides = tiny_overrides | {
        "encoder": pretrained_run,
        "episodes.ways": 2,
        "episodes.validation": 20,
        "episodes.test": 20,
        "classes.splits": 2,
    }
    wait_for_exit(start_main("few_shot", "gs://bucket/few", overrides))
    video_directory = tiny_overrides["data.path"]
    query_path = video_directory / "bob/0000.mp4"
    output = run_command("classify", query_path, "--examples", video_directory, "--model", "gs://bucket/few/split_1")
    assert " bob " in output


@pytest.mark.usefixtures("bucket_objects")
def test_missing_bucket_fails_before_preparing_videos(tiny_overrides, tmp_path):
    process = start_main("pretrain", "gs://absent/run", tiny_overrides | {"data.cache": tmp_path / "cache"})
    assert "Check that the bucket exists" in wait_for_exit(process, expected_code=1)
    assert not (tmp_path / "cache").exists()
