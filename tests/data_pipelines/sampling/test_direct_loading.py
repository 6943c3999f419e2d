import numpy as np
import pytest

from tcgl_jax import Frames, UserError, load_encoder, write_video
from tcgl_jax.data_pipelines.datasets.catalog import WHOLE_FILE, TimeRange
from tcgl_jax.data_pipelines.sampling import direct_loading
from tcgl_jax.data_pipelines.sampling.direct_loading import read_segment_clips, read_time_range
from tcgl_jax.data_pipelines.sampling.specs import ClipSamplingSpec, MultiClipSampler, TiledSamplingSpec, UniformSampler
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.encoders.base import ClipSelection
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.features.extraction import ExtractionRequest
from tests.data_pipelines.media import encode_video, make_solid_frames
from tests.support import make_seeded_clips

UNIFORM_SAMPLER = UniformSampler(frame_count=8, max_clips=10)


def write_timestamp_video(path, timestamps):
    """Writes a lossless video in which each frame's brightness is twice its time in seconds."""
    return encode_video(path, make_solid_frames(2 * np.array(timestamps)), "ffv1", "gray", timestamps=timestamps)


def read_sampled_times(path, segmentations):
    """Returns each segment's index, start, end and frame times `[2 clips, 2 frames]`, for a timestamp video."""
    sampling_spec = ClipSamplingSpec(FrameFormat(), 16, MultiClipSampler(frame_count=2, clip_count=2))
    return [
        (segment.segment_index, segment.start, segment.end, (clips.mean((2, 3, 4)) / 2).round().tolist())
        for segment, clips in read_segment_clips(path, sampling_spec, segmentations, threads=1)
    ]


def test_read_time_range_returns_frames_and_rate(tmp_path):
    path = tmp_path / "a.mp4"
    write_video(path, make_solid_frames(10 * np.arange(20), (32, 48)), frame_rate=10)
    frames, frame_rate = read_time_range(path, FrameFormat(), start=0.55, duration_seconds=0.5)
    np.testing.assert_allclose(frames.mean((1, 2, 3)), [50, 60, 70, 80, 90], atol=3)
    assert frame_rate == pytest.approx(10)
    with pytest.raises(UserError, match=r"ends at 2\.0 s"):
        read_time_range(path, FrameFormat(), start=5, duration_seconds=1)


@pytest.mark.parametrize("max_buffer_bytes", [0, 1 << 30])
def test_time_ranges_are_equal_from_buffer_and_second_pass(tmp_path, monkeypatch, max_buffer_bytes):
    monkeypatch.setattr(direct_loading, "_MAX_BUFFER_BYTES", max_buffer_bytes)
    path = write_timestamp_video(tmp_path / "a.mkv", range(100))
    actual = read_sampled_times(path, [TimeRange(50, 60), TimeRange(30, 55), TimeRange(200, 300)])
    assert actual == [(1, 30, 55, [[30, 31], [53, 54]]), (0, 50, 60, [[50, 51], [58, 59]])]
    ((*_, frame_times),) = read_sampled_times(path, [WHOLE_FILE])
    assert frame_times == [[0, 1], [98, 99]]


def test_time_range_far_past_the_end_yields_nothing(tmp_path):
    path = encode_video(tmp_path / "a.mp4", make_seeded_clips((3, 48, 64, 3)))
    sampling_spec = ClipSamplingSpec(FrameFormat(short_side=32), 32, UNIFORM_SAMPLER)
    assert not list(read_segment_clips(path, sampling_spec, [TimeRange(1e30, 2e30)], threads=1))


def test_consecutive_segments_keep_presentation_times_across_a_pause(tmp_path):
    path = write_timestamp_video(tmp_path / "a.mkv", [*range(12), *range(100, 124)])
    actual = [(start, round(end), frame_times[0][0]) for _, start, end, frame_times in read_sampled_times(path, [10])]
    assert actual == [(0, 10, 0), (10, 100, 10), (100, 110, 100), (110, 123, 110)]


def test_unchanged_segment_is_not_encoded_again(tiny_hub_directory):
    frames = make_seeded_clips((1, 16, 16, 3)).repeat(40, 0)
    frames[25:, 4:6, 4:6] ^= 128
    video = Frames(frames, frame_rate=1)
    sampling_spec = TiledSamplingSpec(FrameFormat(short_side=32), 32, UNIFORM_SAMPLER)
    assert [len(clips) for _, clips in read_segment_clips(video, sampling_spec, [10.0], threads=1)] == [1, 0, 1, 1]

    encoder = load_encoder(tiny_hub_directory / "siglip")
    ((_, segments),) = encoder.extract([ExtractionRequest(video, 10.0)], ClipSelection(), FeatureCache())
    expected = encoder.embed_videos(np.split(frames, 4))
    np.testing.assert_allclose([segment.embedding for segment in segments], expected, atol=1e-3)
