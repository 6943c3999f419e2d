import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tcgl_jax.index.database import open_database
from tcgl_jax.index.segment_files import CorruptIndexError
from tcgl_jax.index.vector_records import decode_vectors
from tcgl_jax.index.video_rows import FileVersion

PLACEHOLDER_VERSION = FileVersion(state="null", digest="")


@settings(max_examples=20)
@given(
    segment_counts=st.lists(st.integers(1, 3), min_size=1, max_size=4),
    file_name=st.sampled_from(["segments-0.bin", "parts-0.bin"]),
    data=st.data(),
)
def test_remove_corrupt_rows_removes_only_video_with_flipped_bit(segment_counts, file_name, data):
    with tempfile.TemporaryDirectory() as directory, open_database(Path(directory)) as database:
        database.update_metadata(parts=4)
        for video_index, segment_count in enumerate(segment_counts):
            times = np.arange(segment_count)[:, None] + [0.0, 1.0]
            features = np.random.default_rng(video_index).standard_normal((segment_count, 4, 5), np.float32)
            database.add_video(str(video_index), PLACEHOLDER_VERSION, times, features)
        expected_vectors = np.split(decode_vectors(database.map_segment_records()), np.cumsum(segment_counts)[:-1])

        path = Path(directory, file_name)
        content = bytearray(path.read_bytes())
        byte_offset = data.draw(st.integers(0, len(content) - 1))
        content[byte_offset] ^= 1 << data.draw(st.integers(0, 7))
        path.write_bytes(content)
        corrupt_segment = byte_offset * sum(segment_counts) // len(content)
        corrupt_video = np.repeat(range(len(segment_counts)), segment_counts)[corrupt_segment]

        assert [row.path for row in database.remove_corrupt_rows()] == [str(corrupt_video)]
        database.verify_segments()
        assert len(database.list_rows()) == len(segment_counts) - 1
        for row in database.list_rows():
            vectors = decode_vectors(database.map_segment_records()[row.segment_slice])
            np.testing.assert_array_equal(vectors, expected_vectors[int(row.path)])


def test_compute_similarities_detects_any_zeroed_segment(tmp_path):
    with open_database(tmp_path) as database:
        database.update_metadata()
        times = np.tile([0.0, 1.0], (100, 1))
        database.add_video("a.mp4", PLACEHOLDER_VERSION, times, np.ones((100, 1, 4), np.float32))
        record_size = database.map_segment_records().itemsize
        with (tmp_path / "segments-0.bin").open("r+b") as file:
            file.seek(70 * record_size)
            file.write(bytes(record_size))
        with pytest.raises(CorruptIndexError, match="segment 70"):
            database.compute_similarities(np.full(4, 0.5, np.float32))
