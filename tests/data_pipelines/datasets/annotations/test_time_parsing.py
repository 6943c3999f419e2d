"""Tests for parsing the times in a CSV annotation file."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tcgl_jax.data_pipelines.datasets.annotations.time_parsing import parse_seconds


@given(st.integers(0, 99), st.integers(0, 99), st.integers(0, 99))
def test_parse_seconds_requires_minutes_and_seconds_below_60(hours, minutes, seconds):
    text = f"{hours}:{minutes:02d}:{seconds:02d}.5"
    if max(minutes, seconds) < 60:
        assert parse_seconds(text, separator=",") == 3600 * hours + 60 * minutes + seconds + 0.5
    else:
        with pytest.raises(ValueError, match="below 60"):
            parse_seconds(text, separator=",")
