"""Partitions of the classes into disjoint training, validation and test sets, for few-shot and zero-shot learning."""

import collections
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tcgl_jax.data_pipelines.datasets.catalog import TEST, TRAIN, VALIDATION, CatalogEntry
from tcgl_jax.data_pipelines.datasets.class_names import get_class_key
from tcgl_jax.data_pipelines.datasets.matlab import read_matlab_structs
from tcgl_jax.errors import UserError

# Maps each class name to `TRAIN`, `VALIDATION` or `TEST`.
ClassSplit = dict[str, str]

# The 64/12/24 proportions of the Kinetics few-shot benchmark of CMN (Compound Memory Networks).
_FEW_SHOT_VALIDATION_FRACTION = 0.12
_FEW_SHOT_TEST_FRACTION = 0.24
_ZERO_SHOT_VALIDATION_FRACTION = 0.2
_MIN_ZERO_SHOT_CLASSES = 2  # Per split, since classification needs at least two.


def get_class_names(entries: Sequence[CatalogEntry]) -> list[str]:
    """Returns the distinct labels of `entries`, sorted by `get_class_key`."""
    return sorted({entry.label for entry in entries if entry.label}, key=lambda name: (get_class_key(name), name))


def _split_randomly(classes: Sequence[str], test_count: int, validation_count: int, seed: Sequence[int]) -> ClassSplit:
    train_count = len(classes) - test_count - validation_count
    splits = [TEST] * test_count + [VALIDATION] * validation_count + [TRAIN] * train_count
    shuffled_classes = [classes[index] for index in np.random.default_rng(seed).permutation(len(classes))]
    return dict(zip(shuffled_classes, splits, strict=True))


def _get_predefined_split(entries: Sequence[CatalogEntry]) -> ClassSplit | None:
    """Returns the split that the entries define, or None unless it partitions the classes rather than their videos."""
    splits_by_class = collections.defaultdict[str, set[str]](set)
    for entry in entries:
        if entry.label and entry.split:
            splits_by_class[entry.label].add(entry.split)
    shared_classes = [name for name, splits in splits_by_class.items() if len(splits) > 1]
    used_splits = set[str]().union(*splits_by_class.values())
    if 2 * len(shared_classes) >= len(splits_by_class) or len(used_splits) < 2:
        return None
    if shared_classes:
        raise UserError(f"The given splits partition the classes, but class {shared_classes[0]!r} is in two splits.")
    class_split = {name: next(iter(splits_by_class[name]), TRAIN) for name in get_class_names(entries)}
    if TEST in used_splits:
        return class_split
    return {name: TEST if split == VALIDATION else split for name, split in class_split.items()}


def _ensure_validation_classes(
    class_split: ClassSplit, fraction: float, min_classes: int, seed: Sequence[int]
) -> ClassSplit:
    """Moves `fraction` of the training classes to validation if it has none, and checks the size of each split."""
    train_classes = [name for name, split in class_split.items() if split == TRAIN]
    if VALIDATION not in class_split.values() and len(train_classes) >= 2 * min_classes:
        validation_count = max(min_classes, round(fraction * len(train_classes)))
        class_split = class_split | _split_randomly(train_classes, 0, validation_count, seed)
    counts = collections.Counter(class_split.values())
    if min(counts[TRAIN], counts[VALIDATION], counts[TEST]) < min_classes:
        raise UserError(
            f"Training, validation and testing each need {min_classes} separate classes, "
            f"but there are {counts[TRAIN] + counts[VALIDATION]} seen and {counts[TEST]} unseen classes."
        )
    return class_split


def create_few_shot_splits(entries: Sequence[CatalogEntry], ways: int, split_count: int, seed: int) -> list[ClassSplit]:
    """Partitions the classes for few-shot learning.

    Args:
        entries: The dataset's videos.
        ways: The number of classes in an episode, which is the minimum for each split.
        split_count: The number of random partitions.
        seed: The random seed.

    Returns:
        The one partition that the splits of `entries` define, if they do. Otherwise, `split_count` random partitions
        with about 64%, 12% and 24% of the classes for training, validation and testing.

    Raises:
        UserError: If a split would have fewer than `ways` classes, or if the given splits share a few classes.
    """
    if predefined_split := _get_predefined_split(entries):
        return [_ensure_validation_classes(predefined_split, _FEW_SHOT_VALIDATION_FRACTION, ways, [seed])]
    classes = get_class_names(entries)
    if len(classes) < 3 * ways:
        raise UserError(
            f"{ways}-way episodes need {3 * ways} classes ({ways} each for training, validation and testing), got "
            f"{len(classes)}. Lower episodes.ways, or use `tcgl classify --examples`, which needs no training."
        )
    min_classes = min(ways + 1, len(classes) // 3)  # With one extra class, the classes vary between episodes.
    test_count = max(min_classes, round(_FEW_SHOT_TEST_FRACTION * len(classes)))
    validation_count = max(min_classes, round(_FEW_SHOT_VALIDATION_FRACTION * len(classes)))
    return [_split_randomly(classes, test_count, validation_count, [seed, index]) for index in range(split_count)]


def _read_unseen_class_indices(path: Path, class_count: int, split_count: int) -> np.ndarray:
    """Returns zero-based indices [split_count, num_unseen] for the dataset in `path` that has `class_count` classes."""
    datasets = [struct for _, struct in read_matlab_structs(path) if {"Train", "Test"} <= struct.keys()]
    class_counts = []
    for dataset in datasets:
        # Each has one row of one-based class indices per split.
        seen_indices = np.atleast_2d(dataset["Train"])
        unseen_indices = np.atleast_2d(dataset["Test"])
        if np.array_equal(np.unique([*seen_indices[0], *unseen_indices[0]]), np.arange(class_count) + 1):
            if split_count > len(unseen_indices):
                raise UserError(f"classes.splits is {split_count}, but {path} has {len(unseen_indices)} splits.")
            return unseen_indices[:split_count].astype(int) - 1
        class_counts.append(seen_indices.shape[1] + unseen_indices.shape[1])
    raise UserError(f"{path} has splits for datasets of {class_counts} classes, but these videos have {class_count}.")


def create_zero_shot_splits(
    entries: Sequence[CatalogEntry], unseen_count: int, split_count: int, seed: int, split_file: Path | None
) -> list[ClassSplit]:
    """Partitions the classes for zero-shot learning. The test classes are the unseen ones.

    Args:
        entries: The dataset's videos.
        unseen_count: The number of unseen classes. 0 selects the number in `split_file`, or else half of the classes.
        split_count: The number of partitions.
        seed: The random seed.
        split_file: A MATLAB file in the format of Xu et al.'s `Split.mat`, or None.

    Returns:
        The first `split_count` partitions of `split_file`, if it is given. Otherwise, the one partition that the splits
        of `entries` define or, if they define none, `split_count` random partitions.

    Raises:
        UserError: If `split_file` does not match the other arguments, or if a split would have fewer than two classes.
    """
    classes = get_class_names(entries)
    if split_file:
        unseen_indices = _read_unseen_class_indices(split_file, len(classes), split_count)
        if unseen_count not in (0, unseen_indices.shape[1]):
            raise UserError(
                f"classes.unseen is {unseen_count}, but the splits in {split_file} have {unseen_indices.shape[1]}."
            )
        class_splits = []
        for test_indices in unseen_indices:
            class_splits.append({name: TEST if index in test_indices else TRAIN for index, name in enumerate(classes)})
    elif predefined_split := _get_predefined_split(entries):
        class_splits = [predefined_split]
    else:
        # The default leaves enough seen classes for both training and validation.
        default_count = min(len(classes) // 2, max(0, len(classes) - 2 * _MIN_ZERO_SHOT_CLASSES))
        test_count = min(len(classes), unseen_count or default_count)
        class_splits = [_split_randomly(classes, test_count, 0, [seed, index]) for index in range(split_count)]
    return [
        _ensure_validation_classes(split, _ZERO_SHOT_VALIDATION_FRACTION, _MIN_ZERO_SHOT_CLASSES, [seed, index, 1])
        for index, split in enumerate(class_splits)
    ]
