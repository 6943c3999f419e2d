import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tcgl_jax.data_pipelines.sampling.specs import UniformSampler, WindowSampler


def test_window_sampler_aligns_last_window_with_last_frame():
    windows = WindowSampler(frame_count=16, max_clips=64)(total_frames=40, duration_seconds=1)
    assert windows[:, [0, -1]].tolist() == [[0, 15], [16, 31], [24, 39]]


def test_window_sampler_applies_max_clips_and_stride():
    windows = WindowSampler(frame_count=16, max_clips=2, stride=3)(total_frames=160, duration_seconds=1)
    assert windows.tolist() == [[33, 36, 39, 42, 45], [113, 116, 119, 122, 125]]


def test_uniform_sampler_takes_centers_of_equal_intervals():
    clips = UniformSampler(frame_count=8, max_clips=10)(total_frames=80, duration_seconds=3.2)
    assert clips.tolist() == [[5, 15, 25, 35, 45, 55, 65, 75]]


@given(total_frames=st.integers(1, 5000), max_clips=st.integers(1, 9), duration_seconds=st.floats(0.01, 500))
def test_samplers_are_in_bounds_and_ordered_for_any_length(total_frames, max_clips, duration_seconds):
    for sampler in (WindowSampler(16, max_clips, stride=3), UniformSampler(8, max_clips)):
        frame_indices = sampler(total_frames, duration_seconds)
        assert 1 <= len(frame_indices) <= max_clips
        assert 0 <= frame_indices.min() <= frame_indices.max() < total_frames
        assert (np.diff(frame_indices, axis=0) >= 0).all()
        assert (np.diff(frame_indices, axis=1) >= 0).all()
