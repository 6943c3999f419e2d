"""Tests for assigning videos to the training, validation and test splits."""

from hypothesis import given
from hypothesis import strategies as st

from tcgl_jax.data_pipelines.datasets.catalog import CatalogEntry
from tcgl_jax.data_pipelines.datasets.splitting import assign_splits


def assign_default_splits(entries, seed=0):
    return assign_splits(entries, seed, test_fraction=0.2, validation_fraction=0.1, max_validation_videos=800)


@given(
    groups=st.lists(st.tuples(st.integers(0, 3), st.integers(1, 6)), min_size=1, max_size=80), seed=st.integers(0, 1000)
)
def test_assign_splits_keeps_groups_together_and_trains_on_every_class(groups, seed):
    entries = []
    for group_index, (class_index, group_size) in enumerate(groups):
        for index in range(group_size):
            entries.append(CatalogEntry(f"{group_index}/{index}", f"class{class_index}", str(group_index)))
    split_entries = assign_default_splits(entries, seed)
    assert len({(entry.group, entry.split) for entry in split_entries}) == len(groups)
    assert {entry.label for entry in split_entries if entry.split == "train"} == {entry.label for entry in entries}
    assert sum(entry.split == "test" for entry in split_entries) <= 0.2 * len(entries) + 3
    assert assign_default_splits(entries[::-1], seed) == split_entries[::-1]


def test_assign_splits_uses_given_validation_set_as_test_set():
    entries = [CatalogEntry(str(i), "a", str(i), "train" if i < 20 else "validation") for i in range(25)]
    splits = [entry.split for entry in assign_default_splits(entries)]
    assert splits[20:] == ["test"] * 5
    assert splits[:20].count("validation") == 2


def test_assign_splits_gives_unassigned_video_the_split_of_its_group():
    entries = [
        CatalogEntry("a", "x", "recording", "test"),
        CatalogEntry("b", "x", "recording"),
        CatalogEntry("c", "x", "other"),
    ]
    assert [entry.split for entry in assign_default_splits(entries)] == ["test", "test", "train"]
