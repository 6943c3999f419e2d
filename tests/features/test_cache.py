"""Quantization of cached features, and detection of corrupt entries."""

import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from tcgl_jax import build_index, load_encoder, write_video
from tcgl_jax.data_pipelines.video.formats import Segment
from tcgl_jax.features.cache import FEATURES_DIRECTORY_NAME, FeatureCache
from tcgl_jax.utils.arrays import quantize_int16
from tcgl_jax.utils.files import get_cache_directory
from tests.support import FIXTURES_DIRECTORY, make_seeded_clips

DIGEST = "ab"


def write_entry(cache_directory, seed, clip_count, has_checksum):
    """Writes an entry whose first segment is blank, and returns its namespace and its path."""
    rng = np.random.default_rng(seed)
    outputs = {name: rng.standard_normal((clip_count, 2, 16), np.float32) for name in ("features", "context")}
    blank_outputs = {name: 0 * array[:1] for name, array in outputs.items()}
    namespace = FeatureCache(cache_directory).get_namespace()
    namespace.put(DIGEST, None, [(Segment(0, 0, 1, 25), blank_outputs), (Segment(1, 1, 2, 25), outputs)])
    (path,) = cache_directory.glob(f"{FEATURES_DIRECTORY_NAME}/*/{DIGEST}/*")
    if not has_checksum:
        path.write_bytes(safetensors.numpy.save(safetensors.numpy.load(path.read_bytes())))
    assert len(namespace.get(DIGEST, None)) == 2
    return namespace, path


@given(seed=st.integers(0, 99), exponent=st.integers(-20, 20))
def test_quantization_error_is_relative_to_row_magnitude(seed, exponent):
    magnitudes = np.float32([[0], [1], [10.0**exponent]])
    vectors = np.random.default_rng(seed).standard_normal((3, 17), np.float32) * magnitudes
    values, scales = quantize_int16(vectors)
    assert (np.abs(values * scales - vectors) <= 1.6e-5 * np.abs(vectors).max(1, keepdims=True)).all()


@given(seed=st.integers(0, 99), clip_count=st.integers(1, 20), has_checksum=st.booleans(), fraction=st.floats(0, 1))
def test_get_misses_on_zeroed_entry(seed, clip_count, has_checksum, fraction):
    with tempfile.TemporaryDirectory() as cache_directory:
        namespace, path = write_entry(Path(cache_directory), seed, clip_count, has_checksum)
        content = path.read_bytes()
        # Without a checksum, the zeros must cover one row of 16 int16 values.
        min_zeroed_bytes = 2 if has_checksum else 32
        offset = int(fraction * (len(content) - min_zeroed_bytes))
        path.write_bytes(content[:offset].ljust(len(content), b"\0"))
        assert namespace.get(DIGEST, None) is None


@given(seed=st.integers(0, 99), data=st.data())
def test_get_misses_on_flipped_bit_in_any_tensor(seed, data):
    with tempfile.TemporaryDirectory() as cache_directory:
        namespace, path = write_entry(Path(cache_directory), seed, 3, has_checksum=True)
        content = bytearray(path.read_bytes())
        header_end = 8 + int.from_bytes(content[:8], "little")
        content[data.draw(st.integers(header_end, len(content) - 1))] ^= 1
        path.write_bytes(content)
        assert namespace.get(DIGEST, None) is None


def test_video_with_corrupt_entry_is_encoded_again(tmp_path):
    encoder = load_encoder(FIXTURES_DIRECTORY / "format_1/export.safetensors")
    write_video(tmp_path / "videos/a.mp4", make_seeded_clips((25, 16, 16, 3)), 12.5)
    build_index(tmp_path / "videos", tmp_path / "first", encoder)
    (entry_path,) = get_cache_directory().glob(f"{FEATURES_DIRECTORY_NAME}/*/*/*")
    entry_path.write_bytes(entry_path.read_bytes()[:-64] + bytes(64))

    updates = [build_index(tmp_path / "videos", tmp_path / name, encoder) for name in ("second", "third")]
    assert [(update.embedded, update.segments) for update in updates] == [(1, 1), (0, 1)]
    assert (tmp_path / "second/parts-0.bin").read_bytes() == (tmp_path / "first/parts-0.bin").read_bytes()
