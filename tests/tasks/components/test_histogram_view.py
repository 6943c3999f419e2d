"""Runs the default recipe, which has a histogram view, on classes that differ only in their direction of motion."""

import shutil

import numpy as np
import pytest

import tcgl_jax
from tcgl_jax.encoders.serialization.export_format import read_export
from tcgl_jax.tasks.components import histogram_view
from tests.support import TINY_OVERRIDES, read_results, run_config

pytestmark = pytest.mark.slow

NETWORK_FEATURE_COUNT = 8
HISTOGRAM_FEATURE_COUNT = 24


def render_swipe(rng, is_vertical):
    """Returns uint8 [20, 32, 32, 3]: a square that moves right or down over a dark, textured background."""
    background = rng.integers(0, 25, (8, 8, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    frames = np.tile(background, (20, 1, 1, 1))
    top = rng.integers(4, 18)
    side = rng.integers(6, 11)
    color = rng.integers(40, 70, 3)
    for index, frame in enumerate(frames):
        frame[top : top + side, index : index + side] = color
    return frames.swapaxes(1, 2) if is_vertical else frames


@pytest.fixture(scope="module")
def swipe_run(tmp_path_factory):
    """Returns the overrides and the directory of a run on videos where `left` mirrors `right`, `up` reverses `down`."""
    root = tmp_path_factory.mktemp("swipes")
    rng = np.random.default_rng(0)
    for index in range(20):
        right = render_swipe(rng, is_vertical=False)
        down = render_swipe(rng, is_vertical=True)
        split = "test" if index < 6 else "train"
        for label, frames in {"right": right, "left": right[:, :, ::-1], "down": down, "up": down[::-1]}.items():
            tcgl_jax.write_video(root / f"videos/{split}/{label}/{index}.mp4", frames, frame_rate=25)
    overrides = TINY_OVERRIDES | {
        "data.path": root / "videos",
        "data.cache": root / "cache",
        "model.histogram_features": HISTOGRAM_FEATURE_COUNT,
        "clip.frames": 8,
        "clip.size": 24,
        "clip.short_side": 24,
        "train.steps": 20,
    }
    run_config("pretrain", overrides, root / "run")
    return overrides, root / "run"


def test_histogram_view_separates_mirrored_and_reversed_classes(swipe_run, tmp_path):
    overrides, workdir = swipe_run
    assert read_results(workdir)["recall_at_1"] >= 0.95
    for task in ("linear", "finetune"):
        results = run_config(task, overrides, tmp_path / task, encoder=workdir, classifier__falls_back=False)
        assert results["top1"] >= 0.95


def test_export_includes_histogram_view(swipe_run, tmp_path):
    overrides, workdir = swipe_run
    tcgl_jax.export_encoder(workdir, tmp_path / "encoder.safetensors")
    encoder = tcgl_jax.load_encoder(tmp_path / "encoder.safetensors")
    assert encoder.identity == tcgl_jax.load_encoder(workdir).identity
    frames = render_swipe(np.random.default_rng(1), is_vertical=False)
    assert encoder.embed_clips(frames[None, :7, :30]).shape == (1, NETWORK_FEATURE_COUNT + HISTOGRAM_FEATURE_COUNT)
    view, _ = read_export(workdir / "histogram_view.safetensors")
    np.testing.assert_array_equal(encoder.variables["batch_stats"]["fusion"]["projection"], view["projection"])
    assert tcgl_jax.explain(encoder, overrides["data.path"] / "test/up/0.mp4").heat.max() == 1


def test_resume_recomputes_corrupted_view_and_reuses_intact_view(swipe_run, tmp_path, monkeypatch):
    overrides, original_workdir = swipe_run
    workdir = shutil.copytree(original_workdir, tmp_path / "run")
    view_path = workdir / "histogram_view.safetensors"
    expected_view, _ = read_export(view_path)
    view_path.write_bytes(view_path.read_bytes()[:-100])
    run_config("pretrain", overrides, workdir)
    recomputed_view, _ = read_export(view_path)
    np.testing.assert_equal(recomputed_view, expected_view)
    monkeypatch.delattr(histogram_view, "_fit_view")
    assert run_config("pretrain", overrides, workdir) == read_results(original_workdir)
