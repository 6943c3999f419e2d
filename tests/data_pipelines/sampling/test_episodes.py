import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tcgl_jax import UserError
from tcgl_jax.data_pipelines.datasets.catalog import CatalogEntry
from tcgl_jax.data_pipelines.sampling.episodes import EpisodeSampler, create_episode_batch_fn


def make_entries(class_count, groups_in_class, share_across_classes=False):
    """Returns entries ordered by class. Each class has one entry for each item of `groups_in_class`."""
    entries = []
    for class_index in range(class_count):
        for index, group in enumerate(groups_in_class):
            group_name = group if share_across_classes else f"{class_index}/{group}"
            entries.append(CatalogEntry(f"{class_index}/{index}", f"class{class_index:03d}", group_name))
    return entries


@given(
    ways=st.integers(2, 5), shots=st.integers(1, 3), position=st.integers(0, 999), share_across_classes=st.booleans()
)
def test_episode_keeps_query_groups_out_of_support_set(ways, shots, position, share_across_classes):
    groups_in_class = ["a", "a", "a", "b", "b", "b"]
    videos = make_entries(6, groups_in_class, share_across_classes)
    episode = EpisodeSampler(videos, ways, shots, share_groups=False).sample_episode(seed=0, position=position)
    assert episode.shape == (ways, 1 + shots)
    assert len(np.unique(episode)) == episode.size

    class_indices = episode // len(groups_in_class)
    assert len({frozenset(videos[index].label for index in row) for row in episode}) == ways
    assert len(set(class_indices[:, 0])) == ways
    assert (class_indices == class_indices[:, :1]).all()

    query_groups = {videos[index].group for index in episode[:, 0]}
    support_groups = {videos[index].group for index in episode[:, 1:].ravel()}
    assert not query_groups & support_groups


def test_single_group_classes_require_share_groups():
    videos = make_entries(2, ["a", "a", "a"])
    assert EpisodeSampler(videos, ways=2, shots=2, share_groups=True).sample_episodes(0, 4).shape == (4, 2, 3)
    with pytest.raises(UserError, match="3 videos from 1 recordings"):
        EpisodeSampler(videos, ways=2, shots=1, share_groups=False)


def test_episode_batches_are_independent_of_device_count():
    # Video i has i + 1 segments, and all of its feature values are i.
    video_features = [np.full((1 + index, 1, 2), index, np.float32) for index in range(20)]

    def get_second_batch(device_count, host_index=0, host_count=1):
        iterate_batches = create_episode_batch_fn(
            video_features, lambda position: np.array([position, 9]), lambda video_indices: {}, device_count
        )
        _, batch = iterate_batches(range(2, 6), 2, host_index, host_count)
        return batch["features"]

    features = get_second_batch(device_count=1)
    assert features.shape == (2, 2, 16, 1, 2)
    assert features[:, 0].sum((1, 2, 3)).tolist() == [4 * 5 * 2, 5 * 6 * 2]
    np.testing.assert_array_equal(get_second_batch(device_count=4, host_index=1, host_count=2), features)
