"""Tests for finding the videos in a directory."""

import errno
import os

import pytest
from PIL import ExifTags, Image

from tcgl_jax import UserError, check, write_video
from tcgl_jax.data_pipelines.datasets.scanning import scan_videos
from tests.data_pipelines.media import encode_video, make_solid_frames


def test_scan_warns_about_files_without_video_extension(tmp_path, caplog):
    encode_video(tmp_path / "a.mpg", make_solid_frames([9] * 3), "mpeg2video").rename(tmp_path / "MOV001.MOD")
    encode_video(tmp_path / "cctv.h264", make_solid_frames([9] * 3))
    for name in ("AVSEQ01.DAT", "recording"):
        encode_video(tmp_path / "b.mp4", make_solid_frames([9])).rename(tmp_path / name)
    (tmp_path / "notes.txt").touch()
    assert [result.frames for result in check(tmp_path)] == [3, 3]
    (warning,) = caplog.messages
    assert "AVSEQ01.DAT" in warning
    assert "recording" in warning
    assert "notes.txt" not in warning


@pytest.mark.parametrize(
    ("names", "photo_evidence", "is_video"),
    [
        (["img_00001.jpg", "img_00002.jpg", "img_00003.jpg"], None, True),
        (["frame4000.png", "frame4005.png", "frame4010.png", "frame4020.png", "frame4025.png"], None, True),
        (["IMG_4017.JPG", "IMG_4034.JPG", "IMG_4051.JPG"], None, False),
        (["DSC00001.JPG", "DSC00002.JPG"], None, False),
        (["trip12.jpg", "trip13.jpg", "trip40.jpg", "trip47.jpg"], None, False),
        (["1.jpg", "2.jpg", "3.jpg"], "camera_exif", False),
        (["1.jpg", "2.jpg", "3.jpg"], "varying_size", False),
    ],
)
def test_scan_distinguishes_frame_directories_from_photos(tmp_path, names, photo_evidence, is_video):
    exif = Image.Exif()
    if photo_evidence == "camera_exif":
        exif[ExifTags.Base.Make] = "Camera manufacturer"
    for index, name in enumerate(names):
        width = 16 + index if photo_evidence == "varying_size" else 16
        Image.new("RGB", (width, 16)).save(tmp_path / name, exif=exif)
    if is_video:
        assert [result.frames for result in check(tmp_path)] == [len(names)]
    else:
        with pytest.raises(UserError, match=f"no video files.*{names[0]}"):
            check(tmp_path)


def test_scan_continues_after_unreadable_subdirectory(tmp_path, monkeypatch, caplog):
    for name in ("a", "locked", "z"):
        write_video(tmp_path / name / "a.mp4", make_solid_frames([9]), 25)
    (tmp_path / "mounted").symlink_to(tmp_path / "nowhere")
    original_scandir = os.scandir

    def mock_scandir(path):  # File permissions would have no effect when the tests run as root.
        if str(path).endswith("locked"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return original_scandir(path)

    monkeypatch.setattr(os, "scandir", mock_scandir)
    result = scan_videos(tmp_path)
    assert result.videos == [("a", "a.mp4"), ("z", "a.mp4")]
    assert list(result.unreadable) == [("locked",), ("mounted",)]
    assert "Permission denied" in caplog.text
