"""Benchmarks one nearest-neighbor query over a million segments against FAISS's exact index."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

import tcgl_jax
from benchmarks.harness import OURS, Benchmark, Implementation, Workload
from benchmarks.speed.workspace import Workspace
from tcgl_jax.index.database import open_database
from tcgl_jax.index.vector_records import decode_vectors
from tcgl_jax.index.video_rows import FileVersion, read_file_state
from tcgl_jax.utils.arrays import l2_normalize

_VIDEO_COUNT = 1000
_SEGMENTS_PER_VIDEO = 1000
_EMBEDDING_SIZE = 512
_HIT_COUNT = 5


def make_workload(index_directory: Path, query: np.ndarray) -> Workload:
    """Returns a workload that gets the top scores for `query` [D] from `Index.nearest`."""
    index = tcgl_jax.open_index(index_directory)
    return lambda: [hit.score for hit in index.nearest(query, _HIT_COUNT)]


def make_faiss_workload(index_directory: Path, query: np.ndarray) -> Workload:
    """Returns a workload that gets the top scores for `query` [D] from a flat FAISS index of the same vectors."""
    import faiss

    index = faiss.IndexFlatIP(_EMBEDDING_SIZE)
    with open_database(index_directory) as database:
        index.add(decode_vectors(database.map_segment_records()))

    def search_index() -> np.ndarray:
        scores, _ = index.search(query[None], _HIT_COUNT)
        return scores[0]

    return search_index


def _write_random_index(directory: Path, rng: np.random.Generator) -> None:
    """Writes an index of random unit vectors, whose videos are empty files."""
    directory.mkdir()
    times = np.zeros((_SEGMENTS_PER_VIDEO, 2))
    with open_database(directory) as database:
        database.update_metadata(root=str(directory))
        for video_index in range(_VIDEO_COUNT):
            path = directory / f"{video_index:04d}.mp4"
            path.touch()
            vectors = l2_normalize(rng.standard_normal((_SEGMENTS_PER_VIDEO, _EMBEDDING_SIZE), np.float32))
            database.add_video(path.name, FileVersion(read_file_state(path), digest=""), times, vectors[:, None])
        database.commit()


def _create_benchmark(index_directory: Path) -> Benchmark:
    rng = np.random.default_rng(0)
    _write_random_index(index_directory, rng)
    query = l2_normalize(rng.standard_normal(_EMBEDDING_SIZE, np.float32))
    implementations = {
        OURS: Implementation(f"{__name__}:make_workload", (index_directory, query)),
        "FAISS": Implementation(f"{__name__}:make_faiss_workload", (index_directory, query)),
    }
    return Benchmark(1, "queries", implementations, tolerance=1e-4)


def get_benchmarks(workspace: Workspace) -> dict[str, Callable[[], Benchmark]]:
    """Returns the factory for the search benchmark."""
    return {"a million segments": lambda: _create_benchmark(workspace.directory / "index")}
