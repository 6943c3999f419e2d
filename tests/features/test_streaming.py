import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tcgl_jax.features.streaming import encode_in_batches


@given(st.lists(st.integers(0, 7), max_size=8), st.integers(1, 5))
def test_encode_in_batches_returns_outputs_by_group(clip_counts, batch_size):
    def encode_clips(clips):
        assert len(clips) == batch_size
        return {"features": -clips}

    groups = [(group_id, 10 * group_id + np.arange(clip_count)) for group_id, clip_count in enumerate(clip_counts)]
    results = encode_in_batches(encode_clips, groups, batch_size)
    actual = [(group_id, list(outputs.get("features", []))) for group_id, outputs in results]
    assert actual == [(group_id, list(-clips)) for group_id, clips in groups]
