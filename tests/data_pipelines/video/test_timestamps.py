"""Seeking returns the frame that a player displays at the requested time."""

import pytest

from tcgl_jax.data_pipelines.datasets.catalog import TimeRange
from tcgl_jax.data_pipelines.sampling.direct_loading import decode_time_range, read_segment_clips
from tcgl_jax.data_pipelines.sampling.specs import ClipSamplingSpec, MultiClipSampler
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tests.data_pipelines.media import (
    encode_video,
    make_numbered_frames,
    read_frame_number,
    write_with_delayed_start,
    write_with_long_pauses,
)


def read_number_at(path, seconds):
    ((frames, _),) = decode_time_range(path, FrameFormat(), seconds, duration_seconds=0.1, threads=1)
    return read_frame_number(frames[0])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_times_include_delay_of_video_after_audio(tmp_path, name):
    path = write_with_delayed_start(tmp_path / name, make_numbered_frames(range(600)), delay_seconds=5)
    # The audio encoder's delay moves the origin back by up to one frame.
    assert [read_number_at(path, seconds + 0.03) for seconds in (6, 19, 25)] == [25, 350, 500]

    sampling_spec = ClipSamplingSpec(FrameFormat(), 16, MultiClipSampler(frame_count=1, clip_count=1))
    assert not list(read_segment_clips(path, sampling_spec, [TimeRange(0, 4)], threads=1))
    frames, _ = next(decode_time_range(path, FrameFormat(), start=0, duration_seconds=2, threads=1))
    assert len(frames) == 50


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_seek_into_pause_returns_frame_on_display(tmp_path, name):
    path = write_with_long_pauses(tmp_path / name)
    assert [read_number_at(path, seconds) for seconds in (5, 14, 22, 29.9, 30, 31)] == [24, 200, 375, 375, 750, 775]


@pytest.mark.parametrize(
    ("name", "codec", "codec_options"),
    [
        ("a.mp4", "libx265", {"x265-params": "keyint=24:bframes=3:b-adapt=0:scenecut=0:log-level=0:pools=1"}),
        ("a.mkv", "libx264", {"x264-params": "keyint=24:bframes=3:b-adapt=0:scenecut=0:open-gop=1"}),
        ("a.avi", "mpeg4", {"g": "24", "bf": "2", "qmax": "4"}),
    ],
)
def test_seek_is_frame_accurate_with_b_frames(tmp_path, name, codec, codec_options):
    path = encode_video(tmp_path / name, make_numbered_frames(range(560)), codec, codec_options=codec_options)
    expected = [250, *range(520, 550)]
    assert [read_number_at(path, number / 25) for number in expected] == expected


def test_seek_is_frame_accurate_in_real_files(real_data_directory):
    directory = real_data_directory / "faults"
    assert read_number_at(directory / "late_video.mp4", 30) == 625
    assert read_number_at(directory / "sparse.mp4", 22) == 375
    expected = list(range(735, 760))
    assert [read_number_at(directory / "open_gop.mp4", number / 25) for number in expected] == expected
