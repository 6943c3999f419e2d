"""Samples and batches few-shot and zero-shot episodes. Each episode is a pure function of a seed and a position."""

import collections
import math
from collections.abc import Callable, Generator, Sequence
from typing import Protocol

import numpy as np

from tcgl_jax.data_pipelines.sampling.clips import create_example_rng
from tcgl_jax.errors import UserError

_MAX_ATTEMPTS = 200
# After this many failed attempts, queries are drawn from as few groups as possible.
_UNCONSTRAINED_ATTEMPTS = 10
# Padded lengths are rounded up to a multiple of this.
_LENGTH_BUCKET_SIZE = 8


class LabeledVideo(Protocol):
    """Any video record that has a class and a group."""

    @property
    def label(self) -> str | None:
        """The class name."""

    @property
    def group(self) -> str:
        """The recording from which the video was cut."""


class EpisodeSampler:
    """Samples N-way K-shot episodes with one query per class.

    Args:
        videos: The videos to sample from.
        ways: The number of classes per episode.
        shots: The number of support videos per class.
        share_groups: Whether a support video may come from the same group as any query of its episode.

    Raises:
        UserError: If there are too few classes, or a class has too few videos or groups.
    """

    def __init__(self, videos: Sequence[LabeledVideo], ways: int, shots: int, share_groups: bool) -> None:
        self._ways = ways
        self._shots = shots
        # With `share_groups`, every video is its own group, which still keeps a query out of the support set.
        groups = range(len(videos)) if share_groups else [video.group for video in videos]
        group_ids: dict[object, int] = {}
        self._group_ids = np.array([group_ids.setdefault(group, len(group_ids)) for group in groups])

        indices_by_label = collections.defaultdict(list)
        for index, video in enumerate(videos):
            indices_by_label[str(video.label)].append(index)
        if len(indices_by_label) < ways:
            raise UserError(f"episodes.ways is {ways}, but a class split has only {len(indices_by_label)} classes.")

        self._videos_by_class = []
        self._queries_by_class = []
        for label, indices in sorted(indices_by_label.items()):
            group_sizes = collections.Counter(self._group_ids[indices].tolist())
            # A video can be a query if enough videos of its class are outside its group.
            queries = [index for index in indices if len(indices) - group_sizes[self._group_ids[index]] >= shots]
            if not queries:
                raise UserError(
                    f"Class {label!r} has {len(indices)} videos from {len(group_sizes)} recordings: too few for a "
                    f"query and {shots} shots from other recordings. Use fewer shots, or exclude the class."
                )
            self._videos_by_class.append(np.array(indices))
            self._queries_by_class.append(np.array(queries))

    def _sample_queries(self, rng: np.random.Generator, class_indices: np.ndarray, reuse_groups: bool) -> list[int]:
        """Samples one query per class. `reuse_groups` prefers earlier queries' groups, to leave more for support."""
        queries: list[int] = []
        for class_index in class_indices:
            candidates = self._queries_by_class[class_index]
            if reuse_groups:
                is_in_query_group = np.isin(self._group_ids[candidates], self._group_ids[queries])
                if is_in_query_group.any():
                    candidates = candidates[is_in_query_group]
            queries.append(candidates[rng.integers(len(candidates))])
        return queries

    def sample_episode(self, seed: int, position: int) -> np.ndarray:
        """Samples one episode.

        Args:
            seed: The random seed.
            position: The episode's index in the sequence that `seed` defines.

        Returns:
            Indices into `videos`, `[ways, 1 + shots]`, with the queries in column 0.

        Raises:
            UserError: If no attempt leaves enough support videos outside the queries' groups.
        """
        rng = create_example_rng(seed, position)
        class_indices = rng.permutation(len(self._videos_by_class))[: self._ways]
        for attempt in range(_MAX_ATTEMPTS):
            queries = self._sample_queries(rng, class_indices, reuse_groups=attempt >= _UNCONSTRAINED_ATTEMPTS)
            query_groups = self._group_ids[queries]
            support_pools = []
            for class_index in class_indices:
                indices = self._videos_by_class[class_index]
                support_pools.append(indices[(self._group_ids[indices, None] != query_groups).all(1)])
            if min(map(len, support_pools)) >= self._shots:
                return np.column_stack([queries, [rng.permutation(pool)[: self._shots] for pool in support_pools]])
        raise UserError(
            f"The classes share too few recordings to keep queries apart from {self._shots} shots. Use fewer shots."
        )

    def sample_episodes(self, seed: int, count: int) -> np.ndarray:
        """Returns the episodes at the first `count` positions, `[count, ways, 1 + shots]`."""
        return np.stack([self.sample_episode(seed, position) for position in range(count)])


def pad_features(
    video_features: Sequence[np.ndarray], video_indices: np.ndarray, length: int = 0
) -> dict[str, np.ndarray]:
    """Gathers variable-length feature sequences into one zero-padded array.

    Args:
        video_features: Each video's features `[segments, frames, D]`.
        video_indices: Indices into `video_features`, of any shape.
        length: The padded number of segments, or 0 for that of the longest selected video.

    Returns:
        float32 "features" `[*video_indices.shape, length, frames, D]` and int32 "lengths" `video_indices.shape`.
    """
    sequences = [video_features[index] for index in video_indices.ravel()]
    lengths = np.array([len(sequence) for sequence in sequences], np.int32)
    features = np.zeros((len(sequences), length or lengths.max(), *sequences[0].shape[1:]), np.float32)
    for row, sequence in zip(features, sequences, strict=True):
        row[: len(sequence)] = sequence
    return {
        "features": features.reshape(*video_indices.shape, *features.shape[1:]),
        "lengths": lengths.reshape(video_indices.shape),
    }


def create_episode_batch_fn(
    video_features: Sequence[np.ndarray],
    get_video_indices: Callable[[int], np.ndarray],
    get_extras: Callable[[np.ndarray], dict[str, np.ndarray]],
    device_count: int,
) -> Callable[[range, int, int, int], Generator[dict[str, np.ndarray]]]:
    """Creates the training loop's batch source for episodes.

    Args:
        video_features: Each video's features `[segments, frames, D]`.
        get_video_indices: Maps a position to its episode's indices into `video_features`.
        get_extras: Maps a batch of such indices to additional arrays for the batch.
        device_count: The number of devices on all hosts. A batch is repeated until its size is a multiple of this.

    Returns:
        A generator function of `(positions, batch_size, host_index, host_count)`. It yields that host's slice of each
        batch: the result of `pad_features`, and the extras.
    """
    lengths = np.array([len(features) for features in video_features])

    def iterate_batches(
        positions: range, batch_size: int, host_index: int, host_count: int
    ) -> Generator[dict[str, np.ndarray]]:
        repeat_count = math.lcm(batch_size, device_count) // batch_size
        for first_position in positions[::batch_size]:
            episodes = [get_video_indices(first_position + offset) for offset in range(batch_size)]
            video_indices = np.stack(episodes * repeat_count)
            # Bucketing avoids both padding every batch to the longest video and recompiling for every length.
            bucket_length = math.ceil(lengths[video_indices].max() / _LENGTH_BUCKET_SIZE) * _LENGTH_BUCKET_SIZE
            padded_length = min(lengths.max(), bucket_length)
            host_video_indices = np.split(video_indices, host_count)[host_index]
            yield pad_features(video_features, host_video_indices, padded_length) | get_extras(host_video_indices)

    return iterate_batches
