import av
import numpy as np
import pytest

from tcgl_jax.data_pipelines.datasets.catalog import WHOLE_FILE
from tcgl_jax.data_pipelines.sampling import direct_loading
from tcgl_jax.data_pipelines.sampling.direct_loading import read_segment_clips
from tcgl_jax.data_pipelines.sampling.specs import ClipSamplingSpec, TiledSamplingSpec, UniformSampler
from tcgl_jax.data_pipelines.video import sparse_decoding
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tests.data_pipelines.media import decode_video, encode_video, write_with_sei_rotation
from tests.support import make_seeded_clips

FRAME_FORMAT = FrameFormat(short_side=32)
SAMPLER = UniformSampler(frame_count=8, max_clips=10)
EXACT_SPEC = ClipSamplingSpec(FRAME_FORMAT, 32, SAMPLER)
# Unlike `EXACT_SPEC`, it may substitute a nearby keyframe for a sampled frame.
TILED_SPEC = TiledSamplingSpec(FRAME_FORMAT, 32, SAMPLER)
CODECS_BY_FILE_NAME = {
    "b_frames.mp4": ("libx264", {"x264-params": "keyint=40:bframes=3:b-adapt=0:scenecut=0"}),
    "open_gop.mkv": ("libx264", {"x264-params": "keyint=18:bframes=3:b-adapt=0:scenecut=0:open-gop=1"}),
    "intra_refresh.mp4": ("libx264", {"x264-params": "keyint=20:intra-refresh=1:scenecut=0"}),
    "hevc.mov": ("libx265", {"x265-params": "keyint=24:log-level=none:pools=none"}),
    "vp9.webm": ("libvpx-vp9", {"g": "30", "deadline": "realtime"}),
}


@pytest.fixture(autouse=True)
def _enable_sparse_decoding_for_small_frames(monkeypatch):
    monkeypatch.setattr(sparse_decoding, "_MIN_PIXELS", 0)


def make_panning_frames(frame_count):
    image = make_seeded_clips((12, 16, 3)).repeat(4, 0).repeat(4, 1)
    return np.stack([np.roll(image, (index // 3, index), (0, 1)) for index in range(frame_count)])


def read_with_full_decode(monkeypatch, path, sampling_spec, segmentations):
    with monkeypatch.context() as patch:
        patch.setattr(sparse_decoding, "_MIN_PIXELS", 1 << 30)
        return list(read_segment_clips(path, sampling_spec, segmentations, threads=1))


def disable_full_decode(monkeypatch):
    monkeypatch.setattr(direct_loading, "read_frames", None)


def assert_segments_equal(actual, expected):
    assert [segment for segment, _ in actual] == [segment for segment, _ in expected]
    for (_, actual_clips), (_, expected_clips) in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_clips, expected_clips)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", CODECS_BY_FILE_NAME)
def test_sparse_decoding_matches_full_decode(tmp_path, monkeypatch, name, threads):
    codec, codec_options = CODECS_BY_FILE_NAME[name]
    timestamps = 0.4 + np.arange(160) / 25 + 1.6 * (np.arange(160) > 70)  # A late start, and a pause after frame 70.
    path = encode_video(
        tmp_path / name, make_panning_frames(160), codec, timestamps=timestamps.tolist(), codec_options=codec_options
    )
    for segmentations in ([WHOLE_FILE], [3.0], [0.5]):
        expected = read_with_full_decode(monkeypatch, path, EXACT_SPEC, segmentations)
        with monkeypatch.context() as patch:
            if name != "intra_refresh.mp4":  # It has no true keyframes after the first, so it may fall back.
                disable_full_decode(patch)
            assert_segments_equal(list(read_segment_clips(path, EXACT_SPEC, segmentations, threads)), expected)


def test_sei_rotation_applies_when_frame_0_is_skipped(tmp_path, monkeypatch):
    frames = make_panning_frames(100)
    path = write_with_sei_rotation(tmp_path / "a.mp4", frames)
    rotated_frames = decode_video(path)
    unrotated_frames = decode_video(encode_video(tmp_path / "b.mp4", frames))
    assert np.abs(np.rot90(unrotated_frames, axes=(1, 2)).astype(int) - rotated_frames).mean() < 8

    frames_after_seek = decode_video(path, start=3)
    assert len(frames_after_seek) == 25
    np.testing.assert_array_equal(frames_after_seek, rotated_frames[75:])

    expected = read_with_full_decode(monkeypatch, path, EXACT_SPEC, [WHOLE_FILE])
    disable_full_decode(monkeypatch)
    assert_segments_equal(list(read_segment_clips(path, EXACT_SPEC, [WHOLE_FILE], threads=1)), expected)


def test_tiled_spec_decodes_only_keyframes_if_they_are_frequent(tmp_path, monkeypatch):
    codec_options = {"x264-params": "keyint=25:scenecut=0"}
    path = encode_video(tmp_path / "a.mp4", make_panning_frames(500), codec_options=codec_options)
    actual = list(read_segment_clips(path, TILED_SPEC, [10.0], threads=1))
    expected = read_with_full_decode(monkeypatch, path, TILED_SPEC, [10.0])
    assert [segment for segment, _ in actual] == [segment for segment, _ in expected]

    # There is one keyframe per second, so a keyframe's index is its time.
    cropped_keyframes = decode_video(path, FRAME_FORMAT)[::25, :, 5:37]
    center_views = np.concatenate([clips[0, :8] for _, clips in actual])
    sampled_times = [
        next(seconds for seconds, keyframe in enumerate(cropped_keyframes) if np.array_equal(keyframe, view))
        for view in center_views
    ]
    uniform_times = 1.25 * (np.arange(16) + 0.5)
    assert np.abs(sampled_times - uniform_times).max() < 0.63


def test_sparse_decoding_falls_back_to_full_decode_at_corruption(tmp_path, monkeypatch):
    codec_options = {"x264-params": "keyint=50:scenecut=0"}
    path = encode_video(tmp_path / "a.mp4", make_panning_frames(300), codec_options=codec_options)
    with av.open(path) as container:
        keyframe_offsets = [packet.pos for packet in container.demux() if packet.is_keyframe]
    with path.open("r+b") as file:
        file.seek(keyframe_offsets[3])
        file.write(b"\xff" * 40)

    actual = list(read_segment_clips(path, EXACT_SPEC, [3.0], threads=1))
    assert [(segment.start, segment.end) for segment, _ in actual[:2]] == [(0, 3), (3, 6)]
    assert_segments_equal(actual[2:], read_with_full_decode(monkeypatch, path, EXACT_SPEC, [3.0])[2:])
