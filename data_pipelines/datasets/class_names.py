"""Conversion between spellings of a class name, such as `ApplyEyeMakeup`, `apply_eye_makeup` and `apply eye makeup`."""

import re
import unicodedata

from tcgl_jax.data_pipelines.datasets.name_normalization import normalize_name


def get_class_key(name: str) -> str:
    """Returns a key that all spellings of `name` share. Sorting by it gives UCF101's and HMDB51's class indices."""
    return re.sub(r"[\s_-]", "", normalize_name(name))


def class_name_to_text(name: str) -> str:
    """Converts a CamelCase or snake_case `name` to lowercase, space-separated words for a text encoder."""
    return normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", unicodedata.normalize("NFC", name)))
