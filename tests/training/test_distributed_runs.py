"""End-to-end runs in subprocesses: with interruptions, on several devices and on several hosts."""

import shutil
import signal
import socket
import time

import numpy as np
import pytest

from tcgl_jax import load_encoder
from tcgl_jax.training.metrics import read_metrics
from tests.support import (
    compute_relative_error,
    flatten_tree,
    read_losses,
    read_results,
    run_config,
    start_main,
    wait_for_exit,
)

pytestmark = pytest.mark.slow

INTERRUPTED_EXIT_CODE = 130

# As `sitecustomize.py`, this prints a line for each entry that a process adds to the feature cache.
LOG_CACHE_WRITES_SCRIPT = """
import sys
def log_cache_write(event, arguments):
    if event == "os.rename" and "features-2" in str(arguments[1]) and ".json" not in str(arguments[1]):
        print("cache write:", arguments[1], flush=True)
sys.addaudithook(log_cache_write)
"""


@pytest.fixture(scope="module")
def single_device_run(tiny_overrides, tmp_path_factory):
    """The overrides and the workdir of a finished run. Seed 0 would amplify rounding differences at step 5."""
    overrides = tiny_overrides | {"seed": 1}
    workdir = tmp_path_factory.mktemp("single_device")
    run_config("pretrain", overrides, workdir)
    return overrides, workdir


def wait_for_step(process, workdir, step):
    while process.poll() is None and not any(row["step"] >= step for row in read_metrics(workdir)):
        time.sleep(0.005)


def start_two_hosts(config_name, workdir, overrides):
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        _, free_port = probe_socket.getsockname()
    overrides = overrides | {"hosts.coordinator": f"127.0.0.1:{free_port}", "hosts.count": 2}
    return [start_main(config_name, workdir, overrides | {"hosts.index": index}) for index in (0, 1)]


def wait_for_all(processes, expected_code=0):
    """Returns the output of each process. If one fails, the others are killed."""
    try:
        return [wait_for_exit(process, expected_code) for process in processes]
    finally:
        for process in processes:
            process.kill()


def assert_runs_match(workdir, expected_workdir, tolerance):
    expected_losses = read_losses(expected_workdir)
    assert [row["step"] for row in read_metrics(workdir)] == list(expected_losses)
    assert read_losses(workdir) == pytest.approx(expected_losses, rel=tolerance, abs=0)
    assert read_results(workdir) == pytest.approx(read_results(expected_workdir), abs=100 * tolerance)
    variables = flatten_tree(load_encoder(workdir).variables)
    expected_variables = flatten_tree(load_encoder(expected_workdir).variables)
    assert compute_relative_error(variables, expected_variables) <= 10 * tolerance


def test_interrupted_run_matches_uninterrupted_run(tiny_overrides, pretrained_run, tmp_path):
    process = start_main("pretrain", tmp_path, tiny_overrides)
    wait_for_step(process, tmp_path, 1)
    process.send_signal(signal.SIGTERM)
    assert "The same command resumes" in wait_for_exit(process, INTERRUPTED_EXIT_CODE)
    assert len(read_losses(tmp_path)) < 8

    process = start_main("pretrain", tmp_path, tiny_overrides)
    wait_for_step(process, tmp_path, 7)
    process.kill()
    wait_for_exit(process, expected_code=-signal.SIGKILL)

    wait_for_exit(start_main("pretrain", tmp_path, tiny_overrides))
    assert_runs_match(tmp_path, pretrained_run, tolerance=0)


def test_four_devices_match_single_device(single_device_run, tmp_path):
    overrides, expected_workdir = single_device_run
    assert "on 4 x cpu" in wait_for_exit(start_main("pretrain", tmp_path, overrides, JAX_NUM_CPU_DEVICES="4"))
    assert_runs_match(tmp_path, expected_workdir, tolerance=1e-4)


def test_interrupted_two_host_run_resumes_on_one_or_two_hosts(single_device_run, tmp_path):
    overrides, expected_workdir = single_device_run
    overrides = overrides | {"data.cache": tmp_path / "cache"}
    two_host_workdir = tmp_path / "two_hosts"
    primary_process, secondary_process = start_two_hosts("pretrain", two_host_workdir, overrides)
    wait_for_step(primary_process, two_host_workdir, 1)
    secondary_process.send_signal(signal.SIGTERM)
    wait_for_all([primary_process, secondary_process], INTERRUPTED_EXIT_CODE)
    assert len(read_losses(two_host_workdir)) < 8
    one_host_workdir = shutil.copytree(two_host_workdir, tmp_path / "one_host")

    primary_output, _ = wait_for_all(start_two_hosts("pretrain", two_host_workdir, overrides))
    assert "on 2 x cpu" in primary_output
    assert_runs_match(two_host_workdir, expected_workdir, tolerance=1e-4)

    wait_for_exit(start_main("pretrain", one_host_workdir, overrides))
    assert_runs_match(one_host_workdir, expected_workdir, tolerance=1e-4)


def test_sigterm_stops_two_hosts_outside_training_loop(tiny_overrides, tmp_path):
    processes = start_two_hosts("pretrain", tmp_path / "run", tiny_overrides | {"data.cache": tmp_path / "cache"})
    while processes[0].poll() is None and not (tmp_path / "cache/prepared").exists():
        time.sleep(0.01)
    for process in processes:
        process.send_signal(signal.SIGTERM)
    wait_for_all(processes, expected_code=-signal.SIGTERM)
    assert not (tmp_path / "run/checkpoints").exists()


def test_two_hosts_agree_on_corrupted_checkpoints(tiny_overrides, pretrained_run, tmp_path):
    workdir = shutil.copytree(pretrained_run, tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints/8/state")
    primary_output, _ = wait_for_all(start_two_hosts("pretrain", workdir, tiny_overrides))
    assert "steps 5 to 8" in primary_output
    assert_runs_match(workdir, pretrained_run, tolerance=1e-4)

    for step in (4, 8):
        shutil.rmtree(workdir / f"checkpoints/{step}/state")
    outputs = wait_for_all(start_two_hosts("pretrain", workdir, tiny_overrides), expected_code=1)
    assert all("no intact checkpoint" in output for output in outputs)


@pytest.mark.parametrize("task", ["linear", "finetune"])
def test_two_host_classifier_matches_one_host(tiny_overrides, pretrained_run, tmp_path, task):
    overrides = tiny_overrides | {"encoder": pretrained_run}
    wait_for_all(start_two_hosts(task, tmp_path / "two_hosts", overrides))
    wait_for_exit(start_main(task, tmp_path / "one_host", overrides))

    assert read_results(tmp_path / "two_hosts") == read_results(tmp_path / "one_host")
    one_host_kernel = load_encoder(tmp_path / "one_host").head["kernel"]
    two_host_kernel = load_encoder(tmp_path / "two_hosts").head["kernel"]
    np.testing.assert_allclose(one_host_kernel, two_host_kernel, rtol=0.02, atol=1e-3)


def test_two_hosts_encode_each_video_once(tiny_overrides, tiny_hub_directory, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(LOG_CACHE_WRITES_SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    overrides = tiny_overrides | {"encoder": tiny_hub_directory / "xclip", "data.cache": tmp_path / "cache"}
    outputs = wait_for_all(start_two_hosts("linear", tmp_path / "two_hosts", overrides))
    assert sum(output.count("cache write:") for output in outputs) == 60

    wait_for_exit(start_main("linear", tmp_path / "one_host", overrides | {"data.cache": tmp_path / "empty_cache"}))
    assert read_results(tmp_path / "two_hosts") == read_results(tmp_path / "one_host")
