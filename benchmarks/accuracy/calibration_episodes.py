"""Samples the few-shot episodes to which `calibration_weights.py` fits, as varied as the uses of `classify`.

Shapes: a video's timeline is P feature vectors of size D, evenly spaced in time.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tcgl_jax
from benchmarks.accuracy.ucf101 import get_class_name, get_group_number, get_recording_id, list_class_names
from benchmarks.accuracy.video_files import FRAME_RATE, decode_frames, resize_frames

UNKNOWN_CLASS = -1

_ACTION_EPISODE_COUNT = 1500
# A value that is listed twice is sampled twice as often.
_WAY_COUNTS = (2, 2, 3, 5, 5, 10, 26)
_SHOT_COUNTS = (1, 1, 2, 3, 3, 5)
_RECORDINGS_PER_CLASS = (3, 4, 4, 6, 10, 14)
_UNKNOWN_CLASS_COUNTS = (1, 2, 5, 10, 21)
_SMALL_QUERY_COUNTS = (1, 1, 3, 10, 20)
_QUERY_MODE_PROBABILITIES = {"all": 0.35, "imbalanced": 0.2, "few": 0.2, "one class": 0.1, "one per recording": 0.15}

_ACTION_PAIR_COUNT = 6
_EPISODES_PER_PAIR = 5
# Each order of an action pair has two sets of videos, which share no recording.
_FIRST_SET_SIZE = 3
_SECOND_SET_SIZE = 5
_VIDEOS_PER_ORDER = _FIRST_SET_SIZE + _SECOND_SET_SIZE
_FRAME_SHAPE = (128, 170)
_ACTION_SECONDS_RANGE = (3, 7)


class Episode(NamedTuple):
    """A few-shot classification problem.

    Attributes:
        timelines: Features [support videos + queries, P, D], with the support videos first.
        support_labels: The support videos' class indices.
        query_labels: The queries' class indices, or `UNKNOWN_CLASS`.
    """

    timelines: np.ndarray
    support_labels: np.ndarray
    query_labels: np.ndarray


def _sample_action_episode(
    timelines: np.ndarray, class_names: np.ndarray, groups: np.ndarray, rng: np.random.Generator
) -> Episode | None:
    """Samples an episode of UCF101 classes, with unknown classes half of the time. It is None if it has no query."""
    way_count = rng.choice(_WAY_COUNTS)
    max_shot_count = rng.choice(_SHOT_COUNTS)
    recording_count = rng.choice(_RECORDINGS_PER_CLASS)
    unknown_class_count = rng.choice(_UNKNOWN_CLASS_COUNTS) * rng.integers(2)
    query_mode = rng.choice(list(_QUERY_MODE_PROBABILITIES), p=list(_QUERY_MODE_PROBABILITIES.values()))

    support = []  # (video index, label) pairs, as are the queries
    queries = []
    episode_classes = rng.permutation(np.unique(class_names))[: way_count + unknown_class_count]
    for class_index, class_name in enumerate(episode_classes):
        is_in_class = class_names == class_name
        class_groups = rng.permutation(np.unique(groups[is_in_class]))[:recording_count]
        recordings = [rng.permutation(np.flatnonzero(is_in_class & (groups == group))) for group in class_groups]
        is_known = class_index < way_count
        label = class_index if is_known else UNKNOWN_CLASS
        shot_count = min(max_shot_count, len(recordings) - 1) if is_known else 0
        support += [(video_indices[0], label) for video_indices in recordings[:shot_count]]
        if query_mode == "one class" and label > 0:
            continue
        end = rng.integers(shot_count, len(recordings) + 1) if query_mode == "imbalanced" else len(recordings)
        for video_indices in recordings[shot_count:end]:
            if query_mode == "one per recording":
                video_indices = video_indices[:1]
            queries += [(video_index, label) for video_index in video_indices]
    if not queries:
        return None

    shuffled_queries = rng.permutation(queries)
    if query_mode == "few":
        shuffled_queries = shuffled_queries[: rng.choice(_SMALL_QUERY_COUNTS)]
    video_indices, labels = np.concatenate([support, shuffled_queries]).T
    return Episode(timelines[video_indices], labels[: len(support)], labels[len(support) :])


def _sample_action_frames(paths: list[Path], class_name: str, set_index: int, rng: np.random.Generator) -> np.ndarray:
    """Returns the first seconds of a random video of the class. The two sets use alternate recordings."""
    recording_ids = sorted({get_recording_id(path) for path in paths if get_class_name(path) == class_name})
    candidates = [path for path in paths if get_recording_id(path) in recording_ids[set_index::2]]
    path = candidates[rng.integers(len(candidates))]
    frame_count = int(rng.uniform(*_ACTION_SECONDS_RANGE) * FRAME_RATE)
    return resize_frames(decode_frames(path)[:frame_count], *_FRAME_SHAPE)


def _write_action_pair_videos(paths: list[Path], output_directory: Path) -> list[Path]:
    """Writes videos of two actions in sequence, and returns their paths, ordered by pair, order and video."""
    rng = np.random.default_rng(0)
    class_pairs = rng.permutation(list_class_names(paths))[: 2 * _ACTION_PAIR_COUNT].reshape(_ACTION_PAIR_COUNT, 2)
    output_paths = []
    for pair_index, (class_a, class_b) in enumerate(class_pairs):
        for order_name, class_names in (("ab", (class_a, class_b)), ("ba", (class_b, class_a))):
            for video_index in range(_VIDEOS_PER_ORDER):
                set_index = 0 if video_index < _FIRST_SET_SIZE else 1
                actions = [_sample_action_frames(paths, class_name, set_index, rng) for class_name in class_names]
                path = output_directory / f"order{pair_index}" / f"{order_name}{video_index}.mp4"
                if not path.exists():
                    tcgl_jax.write_video(path, np.concatenate(actions), FRAME_RATE)
                output_paths.append(path)
    return output_paths


def _sample_two_class_episodes(timelines: np.ndarray, rng: np.random.Generator) -> Iterator[Episode]:
    """Yields episodes from `timelines` [2, _VIDEOS_PER_ORDER, P, D], with support from one set of videos."""
    for _ in range(_EPISODES_PER_PAIR):
        support_indices = np.arange(_FIRST_SET_SIZE)
        query_indices = _FIRST_SET_SIZE + rng.permutation(_SECOND_SET_SIZE)
        if rng.choice([False, True]):
            support_indices, query_indices = query_indices, support_indices
        shot_count = rng.integers(1, _FIRST_SET_SIZE + 1)
        support = timelines[:, support_indices[:shot_count]]
        queries = timelines[:, query_indices]
        yield Episode(
            timelines=np.concatenate([*support, *queries]),
            support_labels=np.arange(2).repeat(shot_count),
            query_labels=np.arange(2).repeat(len(query_indices)),
        )


def _mix_orders(pair_timelines: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns timelines [_VIDEOS_PER_ORDER, P, D], each taken from a random one of the pair's two orders."""
    return pair_timelines[rng.integers(2, size=_VIDEOS_PER_ORDER), range(_VIDEOS_PER_ORDER)]


def sample_episodes(
    paths: list[Path], output_directory: Path, compute_timelines: Callable[[Sequence[Path]], np.ndarray]
) -> Iterator[Episode]:
    """Samples episodes whose classes are single actions, ordered pairs of actions, and unordered pairs.

    Args:
        paths: Videos with UCF101's file names, from at least 24 classes.
        output_directory: Where to write the videos of action pairs.
        compute_timelines: Maps video paths to features [videos, P, D].

    Yields:
        The episodes, in a fixed order.
    """
    rng = np.random.default_rng(0)
    timelines = compute_timelines(paths)
    class_names = np.array([get_class_name(path) for path in paths])
    groups = np.array([get_group_number(path) for path in paths])
    for _ in range(_ACTION_EPISODE_COUNT):
        if episode := _sample_action_episode(timelines, class_names, groups, rng):
            yield episode

    for half_index in range(2):
        half_classes = list_class_names(paths)[half_index::2]
        half_paths = [path for path in paths if get_class_name(path) in half_classes]
        pair_paths = _write_action_pair_videos(half_paths, output_directory / f"half{half_index}")
        pairs = compute_timelines(pair_paths).reshape(_ACTION_PAIR_COUNT, 2, _VIDEOS_PER_ORDER, *timelines.shape[1:])
        for pair, previous_pair in zip(pairs, np.roll(pairs, 1, axis=0), strict=True):
            # The classes are the two orders of one pair, so only order distinguishes them.
            yield from _sample_two_class_episodes(pair, rng)
            # The classes are two different pairs in random orders, so order is misleading.
            unordered_classes = np.stack([_mix_orders(pair, rng), _mix_orders(previous_pair, rng)])
            yield from _sample_two_class_episodes(unordered_classes, rng)
