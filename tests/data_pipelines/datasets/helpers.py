"""Helpers that create small datasets on disk."""

from tcgl_jax.data_pipelines.datasets.annotations.loading import read_annotations
from tcgl_jax.data_pipelines.datasets.annotations.row_matching import match_rows
from tcgl_jax.data_pipelines.datasets.catalog import scan_directory


def create_empty_files(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()


def scan_empty_files(root, *paths):
    """Creates empty files at `paths` under `root`, and returns the scanned catalog entries."""
    create_empty_files(root, *paths)
    return scan_directory(root)


def match_csv(directory, csv_text, *paths):
    """Returns the catalog for a CSV annotation file and empty videos at `paths`, all created in `directory`."""
    csv_path = directory / "list.csv"
    csv_path.write_bytes(csv_text.encode())
    return match_rows(read_annotations(csv_path, 1), scan_empty_files(directory / "videos", *paths))
