"""Tests for the benchmark harness and the HLO parser, and smoke tests of the benchmark commands."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from scipy.spatial.distance import pdist, squareform

from benchmarks.gpu.hlo_parser import describe_convolution, parse_kernels
from benchmarks.harness import Benchmark, Implementation, run_benchmark
from benchmarks.peer_options import PeerOptions
from tcgl_jax import load_config, load_encoder
from tests.support import REPOSITORY_ROOT, TINY_OVERRIDES

BENCHMARKS_COMMAND = (sys.executable, "-m", "benchmarks")

HLO_TEXT = """
%body (p: (f32[10])) -> (f32[10]) {
  %p = (f32[10]{0}) parameter(0)
  %g = f32[10]{0} get-tuple-element(%p), index=0
  %square = f32[10]{0} fusion(%g, %g), kind=kLoop, calls=%fused
  ROOT %t = (f32[10]{0}) tuple(%square)
}

ENTRY %main (x: bf16[2,8,4,4], dy: bf16[2,16,4,4], v: (f32[10])) -> bf16[16,8,1,1] {
  %x = bf16[2,8,4,4]{3,2,1,0} parameter(0)
  %dy = bf16[2,16,4,4]{3,2,1,0} parameter(1)
  %v = (f32[10]{0}) parameter(2)
  %loop = (f32[10]{0}) while(%v), condition=%test, body=%body, backend_config={"known_trip_count":{"n":"3"}}
  ROOT %conv = (bf16[16,8,1,1]{3,2,1,0}, u8[999]{0}) custom-call(%x, %dy), dim_labels=bf01_oi01->bf01, CALL
}
""".replace("CALL", 'custom_call_target="__cudnn$convBackwardFilter", metadata={op_name="transpose(a)/conv1/b"}')


def make_constant_benchmark(our_output, peer_output):
    """Returns a benchmark whose two workloads return the given non-negative constants."""
    implementations = {
        "ours": Implementation("functools:partial", (abs, our_output)),
        "peer": Implementation("functools:partial", (abs, peer_output)),
    }
    return Benchmark(1, "calls", implementations, tolerance=0.01)


def format_override_flags(overrides):
    return [f"--config.{key}={value}" for key, value in overrides.items()]


@pytest.fixture
def without_tensorflow_or_pyav(tmp_path, monkeypatch):
    """Makes importing TensorFlow or PyAV fail in subprocesses."""
    pytest.importorskip("torch")
    blocked_modules = dict.fromkeys(("tensorflow", "tensorflow_datasets", "av"))
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update({blocked_modules})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")


def test_run_benchmark_rejects_mismatched_outputs():
    with pytest.raises(AssertionError, match=r"peer differs from ours by 0\.1"):
        run_benchmark(make_constant_benchmark(1.0, 1.1), round_count=1)


def test_run_benchmark_skips_peer_with_nan_output(capsys):
    measurements = run_benchmark(make_constant_benchmark(1.0, float("nan")), round_count=1)
    assert list(measurements) == ["ours"]
    assert "peer is skipped" in capsys.readouterr().err


def test_run_benchmark_rejects_nan_in_our_output():
    with pytest.raises(AssertionError, match="differs from ours by nan"):
        run_benchmark(make_constant_benchmark(float("nan"), 1.0), round_count=1)


def test_parse_kernels_counts_loop_iterations_and_excludes_workspaces():
    square, convolution = parse_kernels(HLO_TEXT)
    assert square.bytes_moved == 3 * (40 + 40)
    assert convolution.bytes_moved == 2 * (256 + 512 + 128)


def test_describe_convolution_identifies_kernel_gradient():
    _, convolution = parse_kernels(HLO_TEXT)
    assert describe_convolution(convolution) == {
        "layer": "conv1",
        "pass": "backward",
        "call": "kernel gradient",
        "dtype": "bfloat16",
        "layout": "channels-first",
        "channels": [8, 16],
    }


@pytest.mark.slow
@pytest.mark.usefixtures("without_tensorflow_or_pyav")
def test_gpu_command_passes_on_accelerator_path(tiny_overrides, monkeypatch):
    pytest.importorskip("cv2")
    monkeypatch.setenv("TCGL_ACCELERATOR_PATH", "1")
    overrides = {key: value for key, value in TINY_OVERRIDES.items() if "checkpoint" not in key} | {
        "dtype": "float16",
        "train.steps": 100,
        "train.batch_size": 8,
        "train.log_every": 10,
        "model.width": 8,
        "model.depth": "0,1,1,1",
        "model.region_size": 16,
        "clip.frames": 8,
        "clip.size": 16,
        "clip.short_side": 18,
        "sampling.frame_sets": 4,
    }
    flags = ["--config=quickstart", "--only=values", "--only=race", "--only=pretrain", "--minutes=30"]
    command = [*BENCHMARKS_COMMAND, "gpu", tiny_overrides["data.path"], *flags, *format_override_flags(overrides)]
    numerics, speed, pretraining = map(json.loads, subprocess.check_output(command, text=True).splitlines())
    assert 0 < numerics["relative_errors"]["features of r3d"] < 0.01
    assert list(speed["videos_per_second"]) == ["ours", "ours, channels-first", "PyTorch, eager"]
    assert pretraining["resumed_after"] == 50
    assert pretraining["passed"] is True


@pytest.mark.slow
@pytest.mark.usefixtures("without_tensorflow_or_pyav")
def test_step_benchmark_matches_pytorch_without_tensorflow_or_pyav():
    command = [*BENCHMARKS_COMMAND, "step/pretrain_cpu", "--rounds", "1", "--skip", "compiled"]
    assert "| step/pretrain_cpu |" in subprocess.check_output(command, text=True)


@pytest.mark.slow
def test_openvino_conversion_preserves_output():
    pytest.importorskip("openvino")
    script = (
        "import torch\n"
        "from benchmarks.peers.openvino_runtime import compile_model, convert_model\n"
        "model, inputs = torch.nn.Linear(8, 4), torch.ones(2, 8)\n"
        "actual = compile_model(convert_model(model, inputs), 'CPU')(inputs.numpy())[0]\n"
        "torch.testing.assert_close(torch.from_numpy(actual), model(inputs), atol=0.05, rtol=0)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY_ROOT, check=True)


@pytest.mark.slow
def test_pytorch_pretraining_improves_retrieval(tiny_overrides):
    pytest.importorskip("torch")
    pytest.importorskip("cv2")
    from benchmarks.peers.pretraining_run import train_and_evaluate

    def compute_mean_average_precision(step_count):
        overrides = {"data.path": tiny_overrides["data.path"], "train.batch_size": 16, "train.steps": step_count}
        metrics = train_and_evaluate(load_config("pretrain_cpu", overrides), PeerOptions("channels-last"))
        return metrics["mean_average_precision"]

    assert compute_mean_average_precision(step_count=1) < compute_mean_average_precision(step_count=100)


@pytest.mark.slow
def test_accuracy_command_reports_recall_for_csv_collection(tiny_overrides, tmp_path):
    collection_directory = tmp_path / "collection"
    video_directory = shutil.copytree(tiny_overrides["data.path"], collection_directory / "videos")
    paths = sorted(video_directory.glob("*/*.mp4"))
    rows = [f"{path.relative_to(video_directory)},{path.parent.name},{path.stem}" for path in paths]
    (collection_directory / "list.csv").write_text("\n".join(["path,label,group", *rows]))
    flags = ["--seeds", "0", "--keep", tmp_path, *format_override_flags(TINY_OVERRIDES)]
    output = subprocess.check_output([*BENCHMARKS_COMMAND, "accuracy", collection_directory, *flags], text=True)

    embeddings = load_encoder(tmp_path / "collection-pretrain-0").embed_videos(paths)
    distances = squareform(pdist(embeddings, "cosine"))
    np.fill_diagonal(distances, np.inf)
    labels = np.array([path.parent.name for path in paths])
    expected_recall = np.mean(labels[distances.argmin(axis=1)] == labels)
    assert f"pretraining, seed 0: R@1 {expected_recall:.1%}" in output
