"""Resolution of a config's `data` section to a catalog of videos, labels and splits."""

import dataclasses
import functools

from ml_collections import ConfigDict

from tcgl_jax.data_pipelines.datasets.annotations.loading import find_split_numbers, read_annotations
from tcgl_jax.data_pipelines.datasets.annotations.row_matching import match_rows
from tcgl_jax.data_pipelines.datasets.catalog import TRAIN, Catalog, CatalogEntry, scan_directory
from tcgl_jax.data_pipelines.datasets.diagnostics import warn_about_layout, warn_about_splits
from tcgl_jax.data_pipelines.datasets.exclusion import is_excluded
from tcgl_jax.data_pipelines.datasets.splitting import assign_splits
from tcgl_jax.data_pipelines.video.synthetic import get_generated_directory
from tcgl_jax.errors import UserError
from tcgl_jax.utils.files import get_cache_directory
from tcgl_jax.utils.paths import parse_local_path


class VideoCollection:
    """The videos that a config selects: a directory, a `tfds:` dataset or, by default, synthetic videos.

    Args:
        data_config: The config's `data` section.

    Attributes:
        root: The directory of the videos.
        cache_directory: The directory for prepared frames, features and downloads.
    """

    def __init__(self, data_config: ConfigDict) -> None:
        self._config = data_config
        self.cache_directory = get_cache_directory(data_config.cache)
        default_annotation_path = None
        if data_config.path.startswith("tfds:"):
            # Imported lazily, because it imports TensorFlow.
            from tcgl_jax.data_pipelines.datasets.tfds_datasets import prepare_tfds_directory

            dataset_name = data_config.path.removeprefix("tfds:")
            self.root, default_annotation_path = prepare_tfds_directory(dataset_name, self.cache_directory)
        elif data_config.path:
            self.root = parse_local_path(data_config.path)
        else:
            self.root = get_generated_directory(self.cache_directory, data_config.generated_videos)
        self._annotation_path = parse_local_path(data_config.splits) if data_config.splits else default_annotation_path
        self._catalogs: dict[int, Catalog] = {}

    @functools.cached_property
    def _scanned_files(self) -> list[CatalogEntry]:
        return scan_directory(self.root, self._config.exclude)

    def _read_catalog(self, split_number: int) -> Catalog:
        files = self._scanned_files
        if not self._annotation_path:
            warn_about_layout(files)
            return Catalog(files)
        catalog = match_rows(read_annotations(self._annotation_path, split_number), files, self.root)
        if exclude := self._config.exclude:
            return Catalog(catalog.entries, [name for name in catalog.missing if not is_excluded(name, exclude)])
        return catalog

    def get_split_numbers(self) -> list[int]:
        """Returns `[data.split_number]` or, if that is 0, every split number that the annotation files define."""
        return select_split_numbers(self._config.split_number, find_split_numbers(self._annotation_path))

    def get_catalog(self, split_number: int | None = None) -> Catalog:
        """Returns the videos, with only the splits that the annotation files or the directory layout define.

        Args:
            split_number: Selects one of the numbered splits of a dataset such as UCF101. The default is the first.

        Returns:
            The catalog, sorted by path and time range.

        Raises:
            UserError: If there are no videos, or if the annotation files are invalid.
        """
        split_number = split_number or find_split_numbers(self._annotation_path)[0]
        if split_number not in self._catalogs:
            self._catalogs[split_number] = self._read_catalog(split_number)
        catalog = self._catalogs[split_number]
        entries = sorted(catalog.entries, key=lambda entry: (entry.path, entry.time_range or ()))
        return dataclasses.replace(catalog, entries=entries)

    def get_split_catalog(self, split_number: int) -> Catalog:
        """Returns the catalog of `get_catalog(split_number)`, with every video assigned to a split.

        Raises:
            UserError: If no video is in the training split.
        """
        catalog = self.get_catalog(split_number)
        entries = assign_splits(
            catalog.entries,
            seed=self._config.split_seed,
            test_fraction=self._config.test_fraction,
            validation_fraction=self._config.validation_fraction,
            max_validation_videos=self._config.validation_videos,
        )
        if all(entry.split != TRAIN for entry in entries):
            raise UserError(
                f"None of the {len(entries)} videos is in the training split. Check data.path and data.splits."
            )
        warn_about_splits(entries)
        return Catalog(entries, catalog.missing)


def select_split_numbers(requested: int, available: list[int]) -> list[int]:
    """Returns `[requested]`, or all of `available` if `requested` is 0. Raises `UserError` if it is not available."""
    if requested not in (0, *available):
        raise UserError(f"data.split_number must be 0 or one of {available}, got {requested}.")
    return [requested] if requested else available
