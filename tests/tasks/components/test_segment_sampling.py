from tcgl_jax.data_pipelines.datasets.catalog import TimeRange
from tcgl_jax.tasks.components.segment_sampling import _format_video_key


def test_video_key_format_is_stable():
    """The key seeds the sample and orders its segments, so a stored `adapt` run depends on it to resume."""
    assert _format_video_key("abc", 10.0) == "abc 10.0"
    assert _format_video_key("abc", TimeRange(1.0, 2.5, True)) == "abc Span(start=1.0, end=2.5, maybe_cut=True)"
