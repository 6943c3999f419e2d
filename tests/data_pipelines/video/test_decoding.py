import json

import av
import numpy as np
import pytest

from tcgl_jax.data_pipelines.video.decoding import read_frames
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.data_pipelines.video.writing import write_video
from tcgl_jax.errors import UnreadableVideoError
from tests.data_pipelines.media import decode_video, make_solid_frames


def write_brightness_ramp(path, frame_rate, size=(32, 48)):
    """Writes 2 seconds in which each frame's brightness is 100 times its time in seconds."""
    levels = (100 * np.arange(2 * frame_rate) / frame_rate).round()
    write_video(path, make_solid_frames(levels, size), frame_rate)
    return path


def decode_ramp_times(path, frame_rate):
    return decode_video(path, FrameFormat(frame_rate)).mean((1, 2, 3)) / 100


@pytest.mark.parametrize("source_rate", [5, 25, 30, 60])
def test_read_frames_resamples_any_frame_rate_to_the_same_times(tmp_path, source_rate):
    times = decode_ramp_times(write_brightness_ramp(tmp_path / "a.mp4", source_rate), frame_rate=10)
    assert len(times) in (19, 20)
    np.testing.assert_allclose(times, np.arange(len(times)) / 10, atol=0.5 / source_rate + 0.03)


@pytest.mark.parametrize(
    ("size", "frame_format", "expected_size"),
    [
        ((64, 32), FrameFormat(short_side=16), (32, 16)),
        ((32, 96), FrameFormat(short_side=16), (16, 48)),
        ((64, 32), FrameFormat(short_side=16, squash_width=21), (16, 21)),
    ],
)
def test_read_frames_keeps_aspect_ratio_unless_squashed(tmp_path, size, frame_format, expected_size):
    path = write_brightness_ramp(tmp_path / "a.mp4", 5, size)
    assert next(read_frames(path, frame_format)).to_rgb().shape == (*expected_size, 3)


def test_read_frames_decodes_concatenated_recordings(tmp_path):
    path = tmp_path / "concatenated.ts"
    path.write_bytes(2 * write_brightness_ramp(tmp_path / "a.ts", 25).read_bytes())
    np.testing.assert_allclose(decode_ramp_times(path, frame_rate=5), np.arange(20) % 10 / 5, atol=0.05)


@pytest.mark.parametrize(
    ("content", "reason"), [(b"", "empty"), (b"not a video" * 50, "Invalid data"), (None, "No such file")]
)
def test_read_frames_reports_why_a_file_is_unreadable(tmp_path, content, reason):
    if content is not None:
        (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(UnreadableVideoError, match=reason):
        list(read_frames(tmp_path / "a.mp4", FrameFormat()))


def test_read_frames_matches_ffmpeg_on_real_files(real_data_directory):
    directory = real_data_directory / "formats"
    for name, expected in json.loads((directory / "expected.json").read_text()).items():
        if not expected["frames"]:
            with pytest.raises(UnreadableVideoError, match="no video stream"):
                list(read_frames(directory / name, FrameFormat()))
            continue
        frames = read_frames(directory / name, FrameFormat())
        first_frame = next(frames).to_rgb()
        frame_count = 1 + sum(1 for _ in frames)
        height, width = expected["upright_height"], expected["upright_width"]
        assert (frame_count, *first_frame.shape) == (expected["frames"], height, width, 3), name
        mean_color = first_frame[: height // 2, : width // 2].mean((0, 1))
        np.testing.assert_allclose(mean_color, expected["first_frame_top_left_quarter_rgb"], atol=2.5, err_msg=name)


def test_resampling_real_avi_files_to_their_own_rate_keeps_every_frame(real_data_directory):
    for path in [*real_data_directory.glob("originals/*/*.avi"), *real_data_directory.glob("formats/*.avi")]:
        with av.open(path) as container:
            frame_rate = float(container.streams.video[0].average_rate)
        stored_count = sum(1 for _ in read_frames(path, FrameFormat()))
        resampled_count = sum(1 for _ in read_frames(path, FrameFormat(frame_rate)))
        assert abs(stored_count - resampled_count) <= 1, path.name
