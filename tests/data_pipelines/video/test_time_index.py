import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tcgl_jax.data_pipelines.video.time_index import MAX_DRIFT_SECONDS, compute_time_anchors, find_frame_range


@given(
    durations=st.lists(st.sampled_from([0.02, 0.04, 0.04, 0.5, 15]), min_size=1, max_size=80),
    fraction=st.floats(0, 1),
    delay_seconds=st.floats(0, 9),
)
def test_find_frame_range_starts_at_frame_on_display(durations, fraction, delay_seconds):
    boundaries = delay_seconds + np.cumsum([0, *durations])
    frame_rate = len(durations) / sum(durations)
    anchors = compute_time_anchors(boundaries[:-1].tolist(), frame_rate, is_resampled=False, end_seconds=boundaries[-1])

    start = delay_seconds + 0.999 * fraction * sum(durations)
    frame_range = find_frame_range(start, np.inf, anchors, frame_rate, len(durations))
    if frame_range:
        frame_start, frame_end = boundaries[frame_range.start], boundaries[frame_range.start + 1]
        assert frame_start - MAX_DRIFT_SECONDS <= start + 1e-9 <= frame_end + MAX_DRIFT_SECONDS + 2e-9
    else:
        assert start > boundaries[-1] - MAX_DRIFT_SECONDS
