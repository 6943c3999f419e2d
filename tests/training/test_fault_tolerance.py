"""End-to-end runs under faults: SIGKILL, a full disk, a corrupted checkpoint, invalid data and concurrent runs."""

import random
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

from tcgl_jax import UserError, load_encoder
from tcgl_jax.training.metrics import read_metrics
from tests.support import (
    REPOSITORY_ROOT,
    flatten_tree,
    read_losses,
    read_results,
    run_config,
    start_main,
    wait_for_exit,
)

# The limit is below the size of a checkpoint's largest file, whose write then fails as it would on a full disk.
MAIN_WITH_FILE_SIZE_LIMIT_SCRIPT = """
import os, resource
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "0"
resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))
from tcgl_jax.main import main
main()
"""


def test_run_quarantines_corrupted_checkpoint_and_repeats_its_steps(tiny_overrides, pretrained_run, tmp_path):
    workdir = shutil.copytree(pretrained_run, tmp_path / "run")
    data_files = (workdir / "checkpoints/8/state").glob("ocdbt*/d/*")
    largest_file = max(data_files, key=lambda path: path.stat().st_size)
    largest_file.write_bytes(largest_file.read_bytes()[:10])

    assert run_config("pretrain", tiny_overrides, workdir) == read_results(pretrained_run)
    assert read_losses(workdir) == read_losses(pretrained_run)
    assert len(list(workdir.glob("damaged-checkpoint-8-*"))) == 1


@pytest.mark.slow
def test_run_reports_full_disk_and_keeps_earlier_checkpoints(tiny_overrides, pretrained_run, tmp_path):
    workdir = shutil.copytree(pretrained_run, tmp_path / "run")
    overrides = tiny_overrides | {"train.steps": 12}
    flags = ["--config=pretrain", f"--workdir={workdir}"]
    flags += [f"--config.{key}={value}" for key, value in overrides.items()]

    command = [sys.executable, "-c", MAIN_WITH_FILE_SIZE_LIMIT_SCRIPT, *flags]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True)

    assert process.returncode == 1, process.stderr
    assert "Traceback" not in process.stderr, process.stderr
    assert "the earlier ones are untouched: File too large" in process.stderr
    np.testing.assert_array_equal(
        flatten_tree(load_encoder(workdir).variables), flatten_tree(load_encoder(pretrained_run).variables)
    )
    run_config("pretrain", overrides, workdir)
    assert [row["step"] for row in read_metrics(workdir)] == list(range(1, 13))


def test_run_rejects_missing_labels_before_preparing_videos(tiny_overrides, pretrained_run, tmp_path):
    single_class_directory = tiny_overrides["data.path"] / "bob"
    cache_directory = tmp_path / "cache"
    overrides = {"encoder": pretrained_run, "data.path": single_class_directory, "data.cache": cache_directory}
    with pytest.raises(UserError, match="two or more classes"):
        run_config("linear", tiny_overrides | overrides, tmp_path / "run")
    assert not cache_directory.exists()


@pytest.mark.slow
def test_concurrent_runs_share_frame_cache(tiny_overrides, pretrained_run, tmp_path):
    overrides = tiny_overrides | {"data.cache": tmp_path}
    processes = [start_main("pretrain", tmp_path / name, overrides) for name in ("first", "second")]
    for process in processes:
        wait_for_exit(process)
    assert read_losses(tmp_path / "first") == read_losses(tmp_path / "second") == read_losses(pretrained_run)


def get_latest_checkpoint_step(workdir):
    return max((int(path.name) for path in workdir.glob("checkpoints/*") if path.name.isdigit()), default=0)


def is_modified_since(directory, pattern, start_time):
    try:
        return any(path.stat().st_mtime > start_time for path in directory.glob(pattern))
    except FileNotFoundError:  # The run renamed a temporary file during the scan.
        return False


@pytest.mark.slow
@pytest.mark.schedule_first
def test_run_is_unchanged_by_fifty_random_kills(tiny_overrides, tmp_path):
    overrides = tiny_overrides | {"train.steps": 200, "train.checkpoint_every": 5}
    expected_workdir = tmp_path / "uninterrupted"
    run_config("pretrain", overrides, expected_workdir)
    workdir = tmp_path / "run"
    cache_directory = tmp_path / "cache"
    overrides |= {"data.cache": cache_directory}

    def finish_run_and_compare():
        wait_for_exit(start_main("pretrain", workdir, overrides))
        assert [row["step"] for row in read_metrics(workdir)] == list(range(1, 201))
        assert read_losses(workdir) == read_losses(expected_workdir)
        assert read_results(workdir) == read_results(expected_workdir)

    def has_reached_phase(phase, start_time, start_step):
        if phase == "preparation":
            return is_modified_since(cache_directory, "prepared/*/video_folder", start_time)
        if phase == "checkpoint_write":
            return is_modified_since(workdir, "checkpoints/*", start_time)
        if phase == "training":
            return get_latest_checkpoint_step(workdir) > start_step
        return phase == "startup"

    # Each process is killed at a random delay after it reaches a randomly chosen phase.
    max_delay_seconds = {"startup": 6.0, "preparation": 0.3, "checkpoint_write": 0.5, "training": 0.5}
    rng = random.Random(0)
    phases = ["preparation"] * 6 + rng.choices(["startup", "training", "checkpoint_write"], weights=(2, 3, 3), k=44)
    for phase in phases:
        start_step = get_latest_checkpoint_step(workdir)
        start_time = time.time()
        if phase == "preparation" and any(cache_directory.glob("prepared/*/video_folder/1.0.0")):
            shutil.rmtree(cache_directory)
        with start_main("pretrain", workdir, overrides) as process:
            while process.poll() is None and not has_reached_phase(phase, start_time, start_step):
                time.sleep(0.02)
            time.sleep(rng.uniform(0, max_delay_seconds[phase]))
            assert process.poll() is None, process.stdout.read()
            process.kill()
        assert get_latest_checkpoint_step(workdir) >= start_step
        if get_latest_checkpoint_step(workdir) > 130:  # On a fast machine the run would end before the last kill.
            finish_run_and_compare()
            shutil.rmtree(workdir)
    finish_run_and_compare()
