"""Warnings about a catalog that is valid but probably not what the user intended."""

import logging
from collections.abc import Sequence

from tcgl_jax.data_pipelines.datasets.catalog import SPLIT_NAMES, TEST, TRAIN, CatalogEntry
from tcgl_jax.data_pipelines.datasets.layout import parse_split_directory

_log = logging.getLogger(__name__)


def _warn_about_videos_outside_splits(entries: Sequence[CatalogEntry]) -> None:
    if paths := [entry.path for entry in entries if not entry.split]:
        _log.warning(
            "%d videos are outside the split directories, such as %r. They are used only where no label is needed.",
            len(paths),
            paths[0],
        )


def _warn_about_unused_split_directories(entries: Sequence[CatalogEntry]) -> None:
    parent_names = [set(entry.path.split("/")[:-1]) for entry in entries if entry.label]
    if not parent_names:
        return
    # A directory that contains every video, such as a single `train/`, is expected to be ignored.
    unshared_names = set.union(*parent_names) - set.intersection(*parent_names)
    if split_like_names := sorted(name for name in unshared_names if parse_split_directory(name, SPLIT_NAMES)):
        _log.warning(
            "The directories %s are not read as splits, and the classes include %r. If they are splits, arrange the "
            "videos as SPLIT/CLASS/VIDEO and skip other directories with data.exclude.",
            split_like_names,
            next(entry.label for entry in entries if split_like_names[0] in entry.path.split("/")),
        )


def warn_about_layout(entries: Sequence[CatalogEntry]) -> None:
    """Warns about videos outside the split directories, and about split-like directories that are read as classes."""
    if any(entry.split for entry in entries):
        _warn_about_videos_outside_splits(entries)
    else:
        _warn_about_unused_split_directories(entries)


def warn_about_splits(entries: Sequence[CatalogEntry]) -> None:
    """Warns about test classes with no training video, and about groups that are in both train and test."""
    train_entries = [entry for entry in entries if entry.split == TRAIN]
    test_entries = [entry for entry in entries if entry.split == TEST]
    test_labels = {entry.label for entry in test_entries if entry.label}
    if test_only_labels := test_labels.difference(entry.label for entry in train_entries):
        _log.warning(
            "These test classes have no training video, so they cannot be predicted: %s.", sorted(test_only_labels)
        )
    if shared_groups := {entry.group for entry in train_entries} & {entry.group for entry in test_entries}:
        _log.warning(
            "%d recordings have clips in both train and test, such as %r. This can inflate the scores.",
            len(shared_groups),
            min(shared_groups),
        )
