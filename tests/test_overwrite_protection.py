"""Tests that no writer overwrites a file that tcgl_jax did not create."""

import numpy as np
import pytest

from tcgl_jax import Embeddings, UserError, check, cli, generate_videos, write_video
from tcgl_jax.utils.files import validate_output_path
from tests.data_pipelines.media import encode_video
from tests.support import make_seeded_clips

FRAMES = make_seeded_clips((4, 16, 16, 3))
EMBEDDINGS = Embeddings(["a.mp4"], np.ones((1, 3), np.float32), {})


@pytest.mark.parametrize("name", ["user.mp4", "USER.MOV", "user.mkv", "user.avi"])
def test_writers_do_not_overwrite_user_video(tmp_path, name):
    video = encode_video(tmp_path / name, FRAMES[:2])
    content = video.read_bytes()
    link = tmp_path / f"link{video.suffix}"
    link.symlink_to(video)
    for path in (video, link):
        with pytest.raises(UserError, match="was not created by tcgl_jax"):
            write_video(path, FRAMES, 25)
        with pytest.raises(UserError, match="was not created by tcgl_jax"):
            EMBEDDINGS.save(path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == {video: content, link: content}


def test_generate_videos_overwrites_only_generated_videos(tmp_path):
    for _ in range(2):
        generate_videos(tmp_path, 1)
    assert b"tcgl_jax" not in (tmp_path / "bob/0000.mp4").read_bytes()  # Stored runs identify it by its digest.
    content = encode_video(tmp_path / "bob/0000.mp4", FRAMES).read_bytes()
    with pytest.raises(UserError, match="was not created by tcgl_jax"):
        generate_videos(tmp_path, 1)
    assert (tmp_path / "bob/0000.mp4").read_bytes() == content


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_only_write_video_overwrites_its_output(tmp_path, name):
    for frames in (FRAMES[:2], FRAMES):
        write_video(tmp_path / name, frames, 25)
    assert check(tmp_path / name)[0].frames == 4
    with pytest.raises(UserError):
        validate_output_path(tmp_path / name, ".mp4")


def test_embeddings_overwrite_only_embeddings(tmp_path):
    for _ in range(2):
        EMBEDDINGS.save(tmp_path / "a.npz")
    np.savez(tmp_path / "weights.npz", kernel=np.ones(3))
    with pytest.raises(SystemExit, match="was not created by tcgl_jax"):
        cli.main(["embed", "absent.mp4", "--out", str(tmp_path / "weights.npz")])
    assert list(np.load(tmp_path / "weights.npz")) == ["kernel"]


@pytest.mark.parametrize(
    ("frames", "frame_rate"), [(FRAMES / 255, 25), (FRAMES[:, :1], 25), (FRAMES, 0), (FRAMES, 1e15)]
)
def test_failed_write_preserves_existing_video(tmp_path, frames, frame_rate):
    path = tmp_path / "a.mp4"
    write_video(path, FRAMES, 25)
    content = path.read_bytes()
    with pytest.raises(UserError, match=r"[Ff]rame"):
        write_video(path, frames, frame_rate)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [content]
