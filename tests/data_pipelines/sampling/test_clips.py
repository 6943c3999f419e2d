import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tcgl_jax.data_pipelines.datasets.dataset import Video
from tcgl_jax.data_pipelines.sampling.clips import (
    CropSampler,
    get_evenly_spaced_clips,
    get_shuffled_index,
    sample_snippets,
    split_into_segments,
)
from tcgl_jax.data_pipelines.video.formats import ClipFormat

SEEDS = st.integers(0, 1000)
FIRST_FRAME = 7


def make_video(frame_count=100, height=40, width=50):
    return Video("a.mp4", FIRST_FRAME, frame_count, height, width, label=None, identifiers=(), frame_rate=25.0)


@given(total_frames=st.integers(1, 120), snippet_count=st.integers(2, 4), seed=SEEDS)
def test_sample_snippets_is_in_bounds_and_ordered_for_any_length(total_frames, snippet_count, seed):
    snippet_length, interval = 16, 8
    rng = np.random.default_rng(seed)
    snippets = np.array(sample_snippets(rng, total_frames, snippet_length, snippet_count, interval))
    assert snippets.shape == (snippet_count, snippet_length)
    assert 0 <= snippets.min() <= snippets.max() < total_frames
    assert (np.diff(snippets, axis=0) >= 0).all()
    assert set(np.diff(snippets).ravel()) <= ({1} if total_frames >= snippet_length else {0, 1})
    if total_frames >= (snippet_length + interval) * snippet_count - interval:
        assert (snippets[1:, 0] - snippets[:-1, -1] == interval + 1).all()


def test_evenly_spaced_clips_follow_evaluation_protocol():
    clips = get_evenly_spaced_clips(total_frames=100, clip_length=16, clip_count=10)
    assert [clip[0] for clip in clips] == [0, 9, 18, 28, 37, 46, 56, 65, 74, 84]


@given(frame_count=st.integers(1, 100_000))
def test_split_into_segments_partitions_the_video(frame_count):
    segments = split_into_segments([make_video(frame_count)], segment_frames=250)
    lengths = [segment.frame_count for segment in segments]
    assert [segment.first_frame for segment in segments] == list(FIRST_FRAME + np.cumsum([0, *lengths[:-1]]))
    assert sum(lengths) == frame_count
    assert all(min(frame_count, 125) <= length <= 375 for length in lengths)


@given(height=st.integers(32, 200), width=st.integers(32, 200), mode=st.sampled_from(["resized", "fixed"]), seed=SEEDS)
def test_sample_crops_stays_inside_frame_and_canvas(height, width, mode, seed):
    clip_format = ClipFormat(
        frames=4, size=32, input="rgb", frame_rate=0, short_side=min(height, width), squash_width=0
    )
    sampler = CropSampler(clip_format, mode, min_scale=0.5, random_flip=True)
    crops, _ = sampler.sample_crops(np.random.default_rng(seed), make_video(1, height, width), 3, flip=True)

    canvas_height, canvas_width, _ = sampler.canvas_shape
    for crop in crops:
        assert crop.height <= canvas_height
        assert crop.width <= canvas_width
        assert 0 <= crop.top <= height - crop.height
        assert 0 <= crop.left <= width - crop.width
    if mode == "resized":
        assert len(set(crops)) == 1
    else:
        assert {(crop.height, crop.width) for crop in crops} == {(32, 32)}


@given(item_count=st.integers(1, 50), epoch=st.integers(0, 5), seed=SEEDS)
def test_shuffled_index_visits_each_item_once_per_epoch(item_count, epoch, seed):
    positions = range(epoch * item_count, (epoch + 1) * item_count)
    assert sorted(get_shuffled_index(seed, position, item_count) for position in positions) == list(range(item_count))
