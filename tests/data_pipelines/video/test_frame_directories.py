import numpy as np
from PIL import Image

from tcgl_jax import check, write_video
from tcgl_jax.data_pipelines.datasets.catalog import scan_directory
from tcgl_jax.data_pipelines.video.file_identity import get_file_state
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tests.data_pipelines.media import decode_video, make_solid_frames


def test_frame_directory_is_a_video_among_links_and_unrelated_files(tmp_path):
    root = tmp_path / "videos"
    write_video(tmp_path / "elsewhere/B.MP4", make_solid_frames([1, 2]), 25)
    write_video(root / "jump/a.mp4", make_solid_frames([1]), 25)
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    (root / "jump/loop").symlink_to(root)
    frame_directory = root / "run/take 100%"
    frame_directory.mkdir(parents=True)
    for name in ("jump/._a.mp4", "jump/1.jpg", "jump/2.jpg", ".DS_Store", "run/notes.txt", "run/take 100%/._1.jpg"):
        (root / name).write_bytes(b"unrelated")
    for name, level in (("10.jpg", 200), ("2.PNG", 40), ("1.jpg", 20)):
        Image.new("L", (24, 16), level).save(frame_directory / name)

    paths_and_labels = [(entry.path, entry.label) for entry in scan_directory(root)]
    assert paths_and_labels == [("jump/a.mp4", "jump"), ("linked/B.MP4", "linked"), ("run/take 100%", "run")]
    np.testing.assert_allclose(decode_video(frame_directory), make_solid_frames([20, 40, 200]), atol=2)
    assert [row.frames for row in check([root, frame_directory])] == [1, 2, 3, 3]

    original_state = get_file_state(frame_directory)
    (frame_directory / "10.jpg").write_bytes(b"broken")
    assert get_file_state(frame_directory) != original_state
    assert check(frame_directory)[0].error == "its frame 10.jpg is damaged or too large"


def test_webp_is_a_video_only_if_animated(tmp_path):
    first_image, *other_images = map(Image.fromarray, make_solid_frames([10, 90, 200]).copy())
    path = tmp_path / "animated.webp"
    first_image.save(path, save_all=True, append_images=other_images, duration=[100, 430, 60], lossless=True)
    first_image.save(tmp_path / "still.webp")
    assert [(row.frames, row.seconds) for row in check(tmp_path)] == [(3, 0.59)]
    np.testing.assert_array_equal(decode_video(path, FrameFormat(10)), make_solid_frames([10, 90, 90, 90, 90, 200]))

    path.write_bytes(path.read_bytes()[:60])
    assert "animated WebP" in check(tmp_path)[0].error
