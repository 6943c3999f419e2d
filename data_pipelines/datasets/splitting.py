"""Seeded train, validation and test splits that are stratified by class and never divide a group."""

import collections
import dataclasses
import hashlib

from tcgl_jax.data_pipelines.datasets.catalog import TEST, TRAIN, VALIDATION, CatalogEntry


def _select_held_out_groups(entries: list[CatalogEntry], fraction: float, salt: str) -> set[str]:
    """Returns groups that contain about `fraction` of `entries`. Every class keeps at least one group."""
    group_sizes = collections.Counter(entry.group for entry in entries)
    group_labels = {entry.group: entry.label for entry in sorted(entries, key=lambda entry: entry.path)}
    groups_by_label = collections.defaultdict(list)
    for group, label in group_labels.items():
        groups_by_label[label or ""].append(group)

    def hash_group(group: str) -> bytes:
        # Unlike a random permutation, an order by hash changes few assignments when videos are added.
        return hashlib.sha256(f"{salt}/{group}".encode(errors="surrogateescape")).digest()

    held_out_groups = set()
    quota = 0.0  # The number of videos still to hold out. The rounding error carries over to the next class.
    for _, groups in sorted(groups_by_label.items()):
        quota += fraction * sum(group_sizes[group] for group in groups)
        for group in sorted(groups, key=hash_group)[:-1]:
            if group_sizes[group] < 2 * quota:  # Holding it out brings the quota closer to zero.
                held_out_groups.add(group)
                quota -= group_sizes[group]
    return held_out_groups


def _hold_out_groups(
    entries: list[CatalogEntry], candidates: list[CatalogEntry], split: str, fraction: float, seed: int
) -> list[CatalogEntry]:
    """Returns `entries` with the groups of about `fraction` of `candidates` moved from training to `split`."""
    groups = _select_held_out_groups(candidates, fraction, salt=f"{seed}/{split}")
    return [
        dataclasses.replace(entry, split=split) if entry.split == TRAIN and entry.group in groups else entry
        for entry in entries
    ]


def _fill_missing_splits(entries: list[CatalogEntry], has_test_split: bool) -> list[CatalogEntry]:
    """Defaults each split to its group's, or else to training. Without a test split, renames validation to test."""
    group_splits = {entry.group: entry.split for entry in entries if entry.split}
    filled_entries = []
    for entry in entries:
        split = entry.split or group_splits.get(entry.group, TRAIN)
        if split == VALIDATION and not has_test_split:
            split = TEST
        filled_entries.append(entry if entry.split == split else dataclasses.replace(entry, split=split))
    return filled_entries


def assign_splits(
    entries: list[CatalogEntry], seed: int, test_fraction: float, validation_fraction: float, max_validation_videos: int
) -> list[CatalogEntry]:
    """Completes the splits that the annotation files or the directory layout define.

    A given validation split without a test split becomes the test split, as is usual for Kinetics. A new validation
    split is then held out, so that checkpoints are never selected on the videos that are scored.

    Args:
        entries: The videos, whose `split` may be None.
        seed: The random seed.
        test_fraction: The fraction of labeled videos to hold out, if no validation or test split is given.
        validation_fraction: The fraction of training videos to hold out, unless both of those splits are given.
        max_validation_videos: The approximate maximum size of a generated validation split.

    Returns:
        The entries in their original order, each with a split.
    """
    given_splits = {entry.split for entry in entries}
    entries = _fill_missing_splits(entries, has_test_split=TEST in given_splits)
    if given_splits.isdisjoint({VALIDATION, TEST}):
        labeled_entries = [entry for entry in entries if entry.label]
        entries = _hold_out_groups(entries, labeled_entries, TEST, test_fraction, seed)
    train_entries = [entry for entry in entries if entry.split == TRAIN]
    if train_entries and not given_splits.issuperset({VALIDATION, TEST}):
        fraction = min(validation_fraction, max_validation_videos / len(train_entries))
        entries = _hold_out_groups(entries, train_entries, VALIDATION, fraction, seed)
    return entries
