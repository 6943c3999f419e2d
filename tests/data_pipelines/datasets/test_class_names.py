"""Tests for the conversion of class names."""

import pytest

from tcgl_jax.data_pipelines.datasets.class_names import class_name_to_text


@pytest.mark.parametrize(
    ("name", "expected"), [("ApplyEyeMakeup", "apply eye makeup"), ("ride_bike", "ride bike"), ("A  dog", "a dog")]
)
def test_class_name_to_text_splits_words(name, expected):
    assert class_name_to_text(name) == expected
