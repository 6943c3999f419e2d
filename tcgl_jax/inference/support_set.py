"""Loads the labeled examples for few-shot classification, from class directories or from an index's labels."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tcgl_jax.data_pipelines.datasets.catalog import TimeRange, scan_class_directories
from tcgl_jax.data_pipelines.video.worker_pool import reorder_by_index
from tcgl_jax.encoders.base import ClipSelection, Encoder
from tcgl_jax.errors import UnreadableVideoError, UserError
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.features.extraction import ExtractionRequest
from tcgl_jax.features.segment_features import SegmentFeatures
from tcgl_jax.index.database import open_database
from tcgl_jax.index.file_status import FileStatusCache
from tcgl_jax.index.video_index import is_index
from tcgl_jax.labeling.label_store import LabelStore

_log = logging.getLogger(__name__)


class SupportSet(NamedTuple):
    """The features of E labeled examples.

    Attributes:
        classes: The class names, sorted.
        labels: `[E]`, each example's index in `classes`.
        features: Each example's features.
    """

    classes: list[str]
    labels: np.ndarray
    features: list[SegmentFeatures]


class _Example(NamedTuple):
    request: ExtractionRequest
    class_name: str


def _list_directory_examples(directory: Path) -> list[_Example]:
    entries = scan_class_directories(directory)
    return [_Example(ExtractionRequest(directory / entry.path), str(entry.label)) for entry in entries]


def _list_index_examples(directory: Path) -> list[_Example]:
    """Returns the confirmed labels of the index in `directory` whose videos are present."""
    labels = LabelStore(directory).read_labels().labels
    if not labels:
        raise UserError(f"{directory} has no labels yet. Add some with: tcgl serve {directory}")
    with open_database(directory) as database:
        file_status = FileStatusCache(database)
        current_rows = file_status.filter_current(database.list_rows())
    paths_by_digest = {row.identity: file_status.get_path(row) for row in current_rows}

    examples = []
    absent_paths = []
    for (digest, last_path, start, end), class_name in labels:
        if digest in paths_by_digest:
            examples.append(_Example(ExtractionRequest(paths_by_digest[digest], TimeRange(start, end)), class_name))
        else:
            absent_paths.append(last_path)
    if absent_paths:
        _log.warning("Skipped %d labels of videos that are absent, such as %r.", len(absent_paths), absent_paths[0])
    if not examples:
        raise UserError(f"All the labeled videos of {directory} are absent. If they moved, run `tcgl index` again.")
    return examples


def load_support_set(directory: Path, encoder: Encoder, clip_selection: ClipSelection) -> SupportSet:
    """Extracts the features of labeled examples. An unreadable or static example is skipped with a warning.

    Args:
        directory: A directory with one subdirectory of videos for each class, or an index with confirmed labels.
        encoder: The encoder.
        clip_selection: The clips to encode from each example.

    Returns:
        The usable examples.

    Raises:
        UserError: If there are no examples, or a class has no usable example.
    """
    examples = _list_index_examples(directory) if is_index(directory) else _list_directory_examples(directory)
    results = encoder.extract([example.request for example in examples], clip_selection, FeatureCache())
    class_names = []
    features = []
    for result, example in zip(reorder_by_index(results), examples, strict=True):
        if isinstance(result, UnreadableVideoError):
            _log.warning("Skipped the example %r: %s", str(example.request.video), result.reason)
        elif not result or not result[0].features.any():
            _log.warning("Skipped the example %r: it is static", str(example.request.video))
        else:
            class_names.append(example.class_name)
            features.append(result[0])
    if empty_classes := {example.class_name for example in examples} - set(class_names):
        raise UserError(f"The class {min(empty_classes)!r} has no usable example in {directory}.")
    classes, labels = np.unique(class_names, return_inverse=True)
    return SupportSet(classes.tolist(), labels, features)
