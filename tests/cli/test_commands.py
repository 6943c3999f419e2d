"""Tests for the two entry points, `tcgl` and `python -m tcgl_jax.main`."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image

from tcgl_jax import cli, load_encoder
from tcgl_jax.cli.console import format_results
from tcgl_jax.data_pipelines.video.decoding import read_frames
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.utils import progress
from tests.support import REPOSITORY_ROOT, flatten_tree, start_main, wait_for_exit


def run_cli(*arguments):
    cli.main([str(argument) for argument in arguments])


def list_imported_modules(code):
    """Runs `code` in a new interpreter, and returns the names of the modules that it imported."""
    script = f"import sys, contextlib\nwith contextlib.suppress(SystemExit): {code}\nprint(*sys.modules)"
    return subprocess.run(
        [sys.executable, "-c", script], cwd=REPOSITORY_ROOT, check=True, capture_output=True, text=True
    ).stdout.split()


@pytest.mark.parametrize("module", ["main", "cli"])
def test_help_does_not_import_jax(module):
    assert "jax" not in list_imported_modules(f"from tcgl_jax.{module} import main; main(['--help'])")


def test_inference_does_not_import_tensorflow_or_pytorch(pretrained_run):
    attribute_accesses = ", ".join(f"tcgl_jax.{name}" for name in ("explain", "classify", "open_index", "run"))
    modules = list_imported_modules(
        f"import tcgl_jax; {attribute_accesses}; tcgl_jax.load_encoder({str(pretrained_run)!r})"
    )
    assert not {"tensorflow", "torch"} & {*modules}


def test_sigterm_after_progress_bar_prints_no_warning():
    script = (
        "import os, signal; from tcgl_jax.utils.progress import create_progress_bar\n"
        "list(create_progress_bar('Counting', 'number', [1])); os.kill(os.getpid(), signal.SIGTERM)"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY_ROOT, check=False, capture_output=True)
    assert (result.returncode, result.stderr) == (-15, b"")


def test_unknown_config_key_prints_suggestion(tmp_path):
    assert "Did you mean 'seed'?" in wait_for_exit(start_main("pretrain", tmp_path, {"sed": 1}), expected_code=1)


def test_export_then_explain(pretrained_run, tiny_overrides, tmp_path, capsys):
    model = tmp_path / "new/a.safetensors"
    run_cli("export", pretrained_run, "--out", model)
    np.testing.assert_array_equal(
        flatten_tree(load_encoder(model).variables), flatten_tree(load_encoder(pretrained_run).variables)
    )

    video = tiny_overrides["data.path"] / "bob/0000.mp4"
    outputs = ["--out", tmp_path / "cam.mp4", "--out", tmp_path / "cam.png"]
    run_cli("explain", video, "--model", model, *outputs, "--seconds", 2, "--json")
    assert json.loads(capsys.readouterr().out) == {"path": str(video), "label": None, "score": None}
    assert [frame.to_rgb().shape for frame in read_frames(tmp_path / "cam.mp4", FrameFormat())] == [(240, 320, 3)] * 25
    assert Image.open(tmp_path / "cam.png").size == (8 * 322 - 2, 480)

    for arguments, message in (
        ([video], "overwrite the input video"),
        ([tmp_path / "b.png", "--label", "x"], "no class 'x'"),
    ):
        with pytest.raises(SystemExit, match=message):
            run_cli("explain", video, "--model", model, "--out", *arguments)


def test_prepare_reports_video_count(tiny_overrides, tmp_path, capsys):
    run_cli(
        "prepare",
        tiny_overrides["data.path"] / "hop",
        "--config",
        "quickstart",
        f"--config.data.cache={tmp_path}",
        "--json",
    )
    assert json.loads(capsys.readouterr().out) == {"videos": 10, "unreadable": {}}


def test_progress_writes_throttled_lines_to_log(capsys, monkeypatch):
    assert sum(progress.create_progress_bar("Counting", "number", range(1000), delay=0, leave=True)) == 499_500
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "_LOG_INTERVAL_SECONDS", 0.02)
    for _ in progress.create_progress_bar("Counting", "number", range(3)):
        time.sleep(0.03)
    lines = capsys.readouterr().err.split("\n")
    assert [line[:13] for line in lines] == ["Counting: 1/3", "Counting: 2/3", "Counting: 3/3", ""]


def test_format_results_separates_long_value_from_name():
    assert format_results({"encoder_trained_on": "captioned images"}) == "encoder_trained_on captioned images"


def test_main_does_not_restart_calling_process():
    script = (
        "import sys; print('started', flush=True); sys.argv = ['tcgl', 'cache']; from tcgl_jax.cli import main; main()"
    )
    environment = {name: value for name, value in os.environ.items() if name != "GLIBC_TUNABLES"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).count("started") == 1
