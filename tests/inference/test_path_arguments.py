"""Commands and public functions validate their input and output paths."""

import numpy as np
import pytest
from PIL import Image

import tcgl_jax


def test_commands_keep_user_files_and_expand_home_directory(
    run_command, examples_directory, pretrained_run, tmp_path, monkeypatch
):
    user_video = examples_directory / "hop/0004.mp4"
    user_image = tmp_path / "photo.jpg"
    Image.new("RGB", (8, 8)).save(user_image)
    user_weights = tmp_path / "model.safetensors"
    user_weights.write_bytes(b"another program's")
    explain_command = ["explain", examples_directory / "bob/0000.mp4", "--model", pretrained_run, "--seconds", 1]
    for command, output_path in (
        (explain_command, user_video),
        (explain_command, user_image),
        (["preview"], user_image),
        (["export", pretrained_run], user_weights),
    ):
        original_content = output_path.read_bytes()
        with pytest.raises(SystemExit, match="exists and was not created by tcgl_jax"):
            run_command(*command, "--out", output_path)
        assert output_path.read_bytes() == original_content

    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    for _ in range(2):  # A command may overwrite its own earlier output.
        run_command(*explain_command, "--out=~/a.mp4", "--out=~/a.png", "--out=~/a.jpg")
        run_command("export", pretrained_run, "--out=~/a.safetensors")
    run_command("embed", "~/a.mp4", "--encoder=~/a.safetensors", "--out=~/a.npz")
    run_command("index", "~", "--encoder=~/a.safetensors", "--out=~/.index")
    run_command("search", "~/.index", "~/a.mp4", "--html=~/a.html")
    assert len(list((tmp_path / "home").iterdir())) == 7
    assert not (tmp_path / "~").exists()


@pytest.mark.parametrize("value", [np.zeros((4, 16, 16, 3)), 7], ids=["float_frames", "integer"])
def test_public_functions_reject_non_path_arguments(examples_directory, pretrained_run, tmp_path, value):
    encoder = tcgl_jax.load_encoder(pretrained_run)
    video_path = examples_directory / "bob/0000.mp4"
    tcgl_jax.build_index(video_path.parent, tmp_path / "index", encoder)
    for call in (
        lambda: tcgl_jax.check(value),
        lambda: tcgl_jax.embed([value], encoder),
        lambda: tcgl_jax.embed(video_path, value),
        lambda: encoder.embed_videos(value),
        lambda: tcgl_jax.classify(value, encoder, examples_directory),
        lambda: tcgl_jax.classify(video_path, value, examples_directory),
        lambda: tcgl_jax.classify(video_path, encoder, value),
        lambda: tcgl_jax.explain(encoder, value),
        lambda: tcgl_jax.frame_strip(value),
        lambda: tcgl_jax.build_index(value, tmp_path),
        lambda: tcgl_jax.open_index(value),
        lambda: tcgl_jax.open_index(tmp_path / "index").search(value),
        lambda: tcgl_jax.export_encoder(encoder, value),
        lambda: tcgl_jax.import_encoder(value),
        lambda: tcgl_jax.load_config(value),
        lambda: tcgl_jax.run(tcgl_jax.load_config("quickstart"), value),
        lambda: tcgl_jax.generate_videos(value),
        lambda: tcgl_jax.write_video(value, value, 25),
    ):
        with pytest.raises(tcgl_jax.UserError, match=r"Expected a path|must be a non-empty uint8"):
            call()
