"""Inspects the programs that XLA compiles for GPUs, without a GPU. These tests require `make gpu-compiler`."""

import json
import subprocess
import sys

import pytest

from tests.support import REPOSITORY_ROOT

pytestmark = pytest.mark.slow

# The paper's network and clip size, with twice its batch size and two snippet tuples per video.
FULL_SIZE_CONFIG = "configs/defaults.py"
HALF_PRECISION_DTYPE_BY_GPU = {"t4": "float16", "a100": "bfloat16", "h100": "bfloat16"}


def compile_for_gpu(gpu, config_name, *flags):
    """Returns the report of `benchmarks compile`, after asserting that every convolution can use tensor cores."""
    command = [sys.executable, "-m", "benchmarks", "compile", "--gpu", gpu, "--config", config_name, "--json", *flags]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    if "make gpu-compiler" in process.stderr:
        pytest.skip("JAX's CUDA plugin is not installed")
    assert "Traceback" not in process.stderr, process.stderr
    assert process.returncode == 0, process.stderr

    report = json.loads(process.stdout)
    for convolution in report["convolutions"]:
        assert convolution["dtype"] == HALF_PRECISION_DTYPE_BY_GPU[gpu], convolution
        assert convolution["layout"] == "channels-last", convolution
        input_channels, output_channels = convolution["channels"]
        assert output_channels % 8 == 0, convolution
        # For the smallest feature maps, XLA computes the kernel gradient as a forward convolution whose input
        # channels are the batch axis.
        has_batch_as_input_channels = convolution["pass"] == "backward" and convolution["call"] == "forward"
        assert has_batch_as_input_channels or input_channels % 8 == 0, convolution
    return report


@pytest.mark.parametrize(
    ("gpu", "device_count", "max_peak_gb", "max_traffic_gb"),
    [
        ("t4", 1, 8.5, 52),
        ("a100", 1, 10.4, 47),
        ("h100", 1, 10.4, 47),
        ("t4", 8, 2, 6.5),
        ("a100", 8, 2, 6.5),
        ("h100", 8, 2, 6.5),
    ],
)
def test_full_size_network_compiles_to_tensor_core_convolutions(gpu, device_count, max_peak_gb, max_traffic_gb):
    report = compile_for_gpu(gpu, FULL_SIZE_CONFIG, f"--devices={device_count}")
    # Each of 12 layers has a forward pass and two gradients, except that the stem needs no input gradient.
    assert len(report["convolutions"]) == 35
    assert report["rematerialised"] is False
    assert report["peak_bytes"] < max_peak_gb * 1e9
    assert report["bytes_between_convolutions"] < max_traffic_gb * 1e9


@pytest.mark.parametrize("gpu", ["t4", "h100"])
def test_default_config_compiles_to_tensor_core_convolutions(gpu):
    report = compile_for_gpu(gpu, "pretrain")
    # Each of 10 layers has a forward pass and two gradients, except that the stem needs no input gradient.
    assert len(report["convolutions"]) == 29
    assert report["rematerialised"] is False
    assert report["peak_bytes"] < 3e9


@pytest.mark.parametrize(
    ("gpu", "device_count", "config_name", "backbone", "max_peak_gb"),
    [
        ("h100", 1, FULL_SIZE_CONFIG, "c3d", 19),
        ("a100", 8, FULL_SIZE_CONFIG, "c3d", 2.3),
        ("h100", 1, FULL_SIZE_CONFIG, "r2plus1d", 36),
        ("t4", 8, FULL_SIZE_CONFIG, "r2plus1d", 4.8),
        ("t4", 1, FULL_SIZE_CONFIG, "r3d_light", 9),
        ("t4", 1, "pretrain_paper", "r3d", 5.7),
        ("t4", 1, "finetune", "r3d", 2.2),
        ("h100", 8, "finetune", "r3d", 0.7),
    ],
)
def test_backbones_compile_to_tensor_core_convolutions(gpu, device_count, config_name, backbone, max_peak_gb):
    report = compile_for_gpu(gpu, config_name, f"--devices={device_count}", f"--config.model.backbone={backbone}")
    assert {convolution["pass"] for convolution in report["convolutions"]} == {"forward", "backward"}
    assert report["peak_bytes"] < max_peak_gb * 1e9


@pytest.mark.parametrize("gpu", HALF_PRECISION_DTYPE_BY_GPU)
def test_pretrained_encoders_compile_in_half_precision(gpu):
    resnet_report = compile_for_gpu(gpu, "retrieval", "--config.encoder=resnet50")
    xclip_report = compile_for_gpu(gpu, "retrieval", "--config.encoder=xclip")
    assert len(resnet_report["convolutions"]) == 53
    matmul_counts = xclip_report["matrix_products"]
    assert matmul_counts[HALF_PRECISION_DTYPE_BY_GPU[gpu]] > 50 * matmul_counts.get("float32", 0)
    assert max(resnet_report["peak_bytes"], xclip_report["peak_bytes"]) < 1.5e9
