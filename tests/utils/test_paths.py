"""Tests that URLs are rejected wherever only a local path is supported."""

from pathlib import Path

import numpy as np
import pytest

import tcgl_jax
from tcgl_jax import UserError, cli
from tcgl_jax.utils.paths import parse_local_path
from tests.support import run_config

URL = "gs://bucket/a"


@pytest.mark.parametrize("url", ["gs://b/x", "s3://b/x", "HTTPS://a.org/x", "file:///x", Path("gs://b/x")])
def test_parse_local_path_rejects_url(url):
    with pytest.raises(UserError, match="it is a URL"):
        parse_local_path(url)


def test_parse_local_path_accepts_colons_and_expands_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("gs:/bucket").mkdir(parents=True)
    for name in ("12:30/a.mp4", "take:2", "C:/videos", "a/http://b", "./gs:/bucket", "gs:/bucket"):
        assert parse_local_path(name) == Path(name)
    assert parse_local_path("~/x") == Path.home() / "x"


@pytest.mark.parametrize(
    "command_template",
    [
        f"embed VIDEOS --encoder RUN --out {URL}.npz",
        f"index VIDEOS --encoder RUN --out {URL}",
        f"index {URL} --encoder RUN --out index",
        f"search {URL} --duplicates",
        f"search index --duplicates --html {URL}.html",
        f"classify VIDEOS --encoder RUN --examples {URL}",
        f"explain VIDEOS/0000.mp4 --model RUN --out {URL}.mp4",
        f"preview --out {URL}.png",
        f"prepare {URL}",
        f"prepare VIDEOS --config.data.cache={URL}",
        f"prepare VIDEOS --config.data.splits={URL}",
        f"prepare VIDEOS --config {URL}.py",
        f"import {URL}.pt --out a.safetensors",
        "export s3://bucket/a --out a.safetensors",
        "export RUN --out s3://bucket/a.safetensors",
    ],
)
def test_commands_reject_unsupported_url(command_template, tiny_overrides, pretrained_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    video_directory = tiny_overrides["data.path"] / "bob"
    command = command_template.replace("VIDEOS", str(video_directory)).replace("RUN", str(pretrained_run))
    with pytest.raises(SystemExit, match=r"Cannot use (gs|s3)://bucket/a.*it is a URL"):
        cli.main(command.split())
    assert not any(tmp_path.iterdir())


def test_public_functions_reject_unsupported_url(tiny_overrides, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call_function in (
        lambda: run_config("pretrain", tiny_overrides, "s3://bucket/run"),
        lambda: tcgl_jax.generate_videos(URL),
        lambda: tcgl_jax.write_video(f"{URL}.mp4", np.zeros((1, 2, 2, 3), np.uint8), 25),
        lambda: tcgl_jax.frame_strip(f"{URL}.mp4"),
    ):
        with pytest.raises(UserError, match="it is a URL"):
            call_function()
    assert "it is a URL" in tcgl_jax.check(f"{URL}.mp4")[0].error
    assert not any(tmp_path.iterdir())
