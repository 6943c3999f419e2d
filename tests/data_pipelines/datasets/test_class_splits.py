"""Tests for partitioning the classes for few-shot and zero-shot learning."""

import collections

import pytest
import scipy.io

from tcgl_jax import UserError
from tcgl_jax.data_pipelines.datasets.annotations.loading import read_annotations
from tcgl_jax.data_pipelines.datasets.annotations.row_matching import match_rows
from tcgl_jax.data_pipelines.datasets.catalog import CatalogEntry
from tcgl_jax.data_pipelines.datasets.class_splits import (
    create_few_shot_splits,
    create_zero_shot_splits,
    get_class_names,
)


def make_entries(class_count, videos_per_class=1, get_split=lambda class_index, video_index: None):
    entries = []
    for class_index in range(class_count):
        for video_index in range(videos_per_class):
            path = f"{class_index}/{video_index}"
            entries.append(CatalogEntry(path, f"class{class_index:03d}", path, get_split(class_index, video_index)))
    return entries


def count_classes(class_split):
    """Returns the numbers of training, validation and test classes."""
    counts = collections.Counter(class_split.values())
    return [counts["train"], counts["validation"], counts["test"]]


@pytest.mark.parametrize(("class_count", "expected"), [(26, [14, 6, 6]), (100, [64, 12, 24]), (15, [5, 5, 5])])
def test_seeded_few_shot_splits_have_expected_sizes(class_count, expected):
    entries = make_entries(class_count, 2, lambda _, video_index: ("train", "test")[video_index])
    first_split, second_split = create_few_shot_splits(entries, ways=5, split_count=2, seed=0)
    assert count_classes(first_split) == count_classes(second_split) == expected
    assert first_split != second_split


@pytest.mark.parametrize(("class_count", "unseen_count", "expected"), [(101, 0, 50), (101, 20, 20), (51, 0, 25)])
def test_seeded_zero_shot_splits_are_distinct_and_reproducible(class_count, unseen_count, expected):
    entries = make_entries(class_count)
    splits = create_zero_shot_splits(entries, unseen_count, split_count=30, seed=0, split_file=None)
    for split in splits:
        train_count, validation_count, test_count = count_classes(split)
        assert (train_count + validation_count + test_count, test_count) == (class_count, expected)
    assert len(splits) == len({tuple(sorted(split.items())) for split in splits}) == 30
    assert create_zero_shot_splits(entries, unseen_count, split_count=2, seed=0, split_file=None) == splits[:2]


def test_few_shot_splits_keep_annotated_class_split_and_reject_leakage():
    entries = make_entries(7, 2, lambda class_index, _: "test" if class_index < 2 else "train")
    (split,) = create_few_shot_splits(entries, ways=2, split_count=3, seed=0)
    assert count_classes(split) == [3, 2, 2]
    assert split["class000"] == split["class001"] == "test"

    entries = make_entries(7, 2, lambda class_index, video_index: "test" if class_index + video_index < 3 else "train")
    with pytest.raises(UserError, match="'class002' is in two"):
        create_few_shot_splits(entries, ways=2, split_count=1, seed=0)
    with pytest.raises(UserError, match="need 15 classes"):
        create_few_shot_splits(make_entries(14), ways=5, split_count=1, seed=0)


@pytest.mark.parametrize(
    ("name", "expected"), [("cmn_kinetics100", [64, 12, 24]), ("arn_ucf", [70, 10, 21]), ("arn_hmdb", [31, 10, 10])]
)
def test_published_few_shot_lists_give_published_class_counts(real_data_directory, name, expected):
    directory = real_data_directory / "protocols" / name
    rows = read_annotations(directory, 1)
    paths = [f"{row.label.replace(' ', '_')}/{row.name.rpartition('/')[2]}.mp4" for row in rows]
    catalog = match_rows(rows, [CatalogEntry(path, None, "") for path in paths])
    line_count = sum(len(path.read_text().splitlines()) for path in directory.iterdir())
    assert (len(catalog.entries), catalog.missing) == (line_count, [])
    assert count_classes(create_few_shot_splits(catalog.entries, ways=5, split_count=1, seed=0)[0]) == expected


@pytest.mark.parametrize("dataset", ["UCF101", "HMDB51"])
def test_published_zero_shot_splits_select_published_classes(real_data_directory, dataset):
    directory = real_data_directory / "protocols/xu_zero_shot"
    split_file = directory / "Split.mat"
    names = scipy.io.loadmat(directory / "Label.mat", simplify_cells=True)["VideoLabel"][dataset]["ClassName"]
    unseen_class_numbers = scipy.io.loadmat(split_file, simplify_cells=True)["Split"][dataset]["Test"]
    entries = [CatalogEntry(name, name, name) for name in sorted(names)]
    assert get_class_names(entries) == list(names)

    splits = create_zero_shot_splits(entries, unseen_count=0, split_count=30, seed=0, split_file=split_file)
    for split, class_numbers in zip(splits, unseen_class_numbers[:30], strict=True):
        assert {name for name, subset in split.items() if subset == "test"} == set(names[class_numbers - 1])
    with pytest.raises(UserError, match="these videos have 30"):
        create_zero_shot_splits(entries[:30], unseen_count=0, split_count=30, seed=0, split_file=split_file)
