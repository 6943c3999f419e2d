"""Corrupt index files are detected by queries and repaired by `build_index`."""

import itertools
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from tcgl_jax import Hit, UserError, build_index, load_encoder, open_index, write_video
from tcgl_jax.index.database import open_database
from tcgl_jax.index.search import SearchQuery
from tcgl_jax.index.segment_files import CorruptIndexError
from tcgl_jax.labeling.label_store import LabelStore, TimeRange
from tests.index.corruption import corrupt_file
from tests.support import FIXTURES_DIRECTORY

ENCODER_PATH = FIXTURES_DIRECTORY / "format_1/export.safetensors"


class ReferenceIndex(NamedTuple):
    video_directory: Path
    index_directory: Path
    query: SearchQuery
    hits: list[Hit]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """An intact index of four videos of two segments each, with one label. Tests must not change it."""
    directory = tmp_path_factory.mktemp("reference_index")
    video_directory = directory / "videos"
    index_directory = directory / "index"
    for seed in range(4):
        frames = np.random.default_rng(seed).integers(0, 256, (25, 16, 16, 3), np.uint8)
        write_video(video_directory / f"{seed}.mp4", frames, 12.5)
    build_index(video_directory, index_directory, ENCODER_PATH, segment_seconds=1)
    with open_database(index_directory) as database:
        digest = database.get_row("3.mp4").identity
    LabelStore(index_directory).set_labels([(TimeRange(digest, "3.mp4"), "jump")])
    index = open_index(index_directory)
    query = index.create_query_from_index("0.mp4")
    return ReferenceIndex(video_directory, index_directory, query, index.search_moments(query, k=99))


@pytest.fixture
def index_copy(reference, tmp_path):
    return shutil.copytree(reference.index_directory, tmp_path / "index")


@pytest.mark.parametrize(
    ("file_pattern", "corruption"),
    [
        *itertools.product(["segments-0.bin", "parts-0.bin", "encoder-*"], ["truncate", "zero_tail", "delete"]),
        *itertools.product(["index.sqlite"], ["truncate", "zero", "zero_tail", "empty", "delete"]),
    ],
)
def test_corrupt_file_is_detected_and_repaired_with_labels_intact(reference, index_copy, file_pattern, corruption):
    (path,) = index_copy.glob(file_pattern)
    corrupt_file(path, corruption)
    with pytest.raises(UserError, match="tcgl index"):
        open_index(index_copy).search_moments(reference.query)

    assert build_index(reference.video_directory, index_copy).segments == 8
    assert open_index(index_copy).search_moments(reference.query, k=99) == reference.hits
    stored_labels = LabelStore(index_copy).read_labels()
    assert stored_labels == LabelStore(reference.index_directory).read_labels()
    assert len(stored_labels.labels) == 1


def test_repair_encodes_only_corrupt_videos(reference, index_copy):
    path = index_copy / "parts-0.bin"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(CorruptIndexError):
        open_index(index_copy).duplicates()
    assert build_index(reference.video_directory, index_copy).embedded == 1
    assert build_index(reference.video_directory, index_copy).embedded == 0


def test_search_detects_flipped_bit_in_hit(reference, index_copy):
    path = index_copy / "parts-0.bin"
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)
    with pytest.raises(CorruptIndexError):
        open_index(index_copy).search_moments(reference.query, k=99)


def test_repair_requires_encoder_argument_if_encoder_is_lost(reference, tmp_path):
    video_directory = reference.video_directory
    index_directory = tmp_path / "index"
    encoder_copy = Path(shutil.copy(ENCODER_PATH, tmp_path))
    build_index(video_directory, index_directory, encoder_copy)
    encoder_copy.unlink()
    corrupt_file(next(index_directory.glob("encoder-*")), "zero")
    with pytest.raises(UserError, match="--encoder"):
        build_index(video_directory, index_directory)
    assert build_index(video_directory, index_directory, load_encoder(ENCODER_PATH)).embedded == 0

    (index_directory / "index.sqlite").unlink()
    (index_directory / "index-settings.json").unlink()
    with pytest.raises(UserError, match="--encoder"):
        build_index(video_directory, index_directory)
    assert build_index(video_directory, index_directory, ENCODER_PATH).segments == 4
    assert open_index(index_directory).encoder.identity == load_encoder(ENCODER_PATH).identity
