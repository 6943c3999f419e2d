"""Helpers that several test files share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

import tcgl_jax
from tcgl_jax.training.metrics import read_metrics

FIXTURES_DIRECTORY = Path(__file__).parent / "fixtures"
REPOSITORY_ROOT = Path(__file__).parents[1]

TINY_OVERRIDES = {
    "model.width": 4,
    "model.depth": (0, 1, 0, 0),
    "model.histogram_features": 0,  # The descriptor compiles for each batch shape, so only slow tests use it.
    "clip.frames": 4,
    "clip.size": 12,
    "clip.short_side": 14,
    "clip.frame_rate": 12.5,
    "clip.squash_width": 0,
    "sampling.frame_sets": 2,
    "sampling.interval": 2,
    "train.steps": 8,
    "train.batch_size": 4,
    "train.log_every": 1,
    "train.checkpoint_every": 4,
    "eval.batch_size": 4,
    "eval.clips": 2,
    "eval.monitor_clips": 2,
    "dtype": "float32",
}


def compute_relative_error(actual, expected):
    """Returns the L2 norm of `actual - expected`, divided by that of `expected`."""
    actual = np.asarray(actual, np.float64)
    expected = np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def flatten_tree(tree):
    """Returns all leaves of a pytree as one vector."""
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def load_reference_outputs(network_name):
    """Returns a PyTorch network's parameter `shapes`, and its outputs for the seeded weights and clips below."""
    return json.loads((FIXTURES_DIRECTORY / f"{network_name}.json").read_text())


def make_seeded_weights(shapes):
    """Returns the weights that the reference outputs were computed with, given their `shapes` by name."""
    weights = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        noise = np.random.RandomState(seed).uniform(-1, 1, shape)
        if len(shape) == 5:  # A 3D convolution kernel, with He initialization.
            weight = noise * (6 / np.prod(shape[1:])) ** 0.5
        elif name.rpartition(".")[2] in ("weight", "running_var"):
            weight = 1 + noise / 4
        else:
            weight = noise / 10
        weights[name] = weight.astype(np.float32)
    return weights


def make_seeded_clips(shape=(2, 16, 112, 112, 3)):
    """Returns the uint8 noise that the reference outputs were computed on."""
    return np.random.RandomState(1000).randint(0, 256, shape).astype(np.uint8)


def write_tiny_hub(directory):
    """Writes the models that `fixtures/tiny_*.json` describe, each in its own subdirectory."""
    for model_name in ("xclip", "resnet", "siglip"):
        reference = load_reference_outputs(f"tiny_{model_name}")
        model_directory = directory / model_name
        model_directory.mkdir(parents=True)
        for file_name, content in reference["files"].items():
            (model_directory / file_name).write_text(json.dumps(content))
        weights = {}
        for name, weight in make_seeded_weights(reference["shapes"]).items():
            if weight.ndim in (2, 4) and "weight" in name:  # A matrix or a 2D kernel is centered and scaled by fan-in.
                weight = (weight - 1) * 8 / np.prod(weight.shape[1:]) ** 0.5
            weights[name] = np.array(weight, np.float32)
        safetensors.numpy.save_file(weights, model_directory / "model.safetensors")
    (directory / "siglip/tokenizer.model").write_bytes((FIXTURES_DIRECTORY / "tiny_siglip.model").read_bytes())


def run_config(name, overrides, workdir, **changes):
    """Runs a packaged config in this process. `changes` are further overrides, with `__` for each dot in a key."""
    dotted_changes = {key.replace("__", "."): value for key, value in changes.items()}
    return tcgl_jax.run(tcgl_jax.load_config(name, overrides | dotted_changes), workdir)


def read_losses(workdir):
    """Returns a run's training loss by step."""
    return {row["step"]: row["loss"] for row in read_metrics(workdir)}


def read_results(workdir):
    return json.loads((workdir / "results.json").read_text())


def start_main(config, workdir, overrides, **environment):
    """Starts `python -m tcgl_jax.main` as a subprocess, with stdout and stderr in one pipe."""
    flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    command = [sys.executable, "-m", "tcgl_jax.main", f"--config={config}", f"--workdir={workdir}", *flags]
    return subprocess.Popen(
        command,
        cwd=REPOSITORY_ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_exit(process, expected_code=0):
    """Returns the output of `process`, after asserting its exit code and that it printed no traceback."""
    try:
        output, _ = process.communicate(timeout=900)
    finally:
        process.kill()
    assert process.returncode == expected_code, output[-4000:]
    assert "Traceback" not in output, output[-4000:]
    return output
