"""Builds a collection whose classes differ only in direction, from real clips and their mirrored or reversed copies.

OpenCV's Farneback flow, which tcgl_jax does not use, selects the excerpts with the strongest net motion. A horizontal
excerpt and its mirror image give `left` and `right`. A vertical one and its time reversal give `up` and `down`.
"""

import csv
import itertools
import math
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

import tcgl_jax
from benchmarks.accuracy.pretraining import CollectionBenchmark
from benchmarks.accuracy.video_files import FRAME_RATE, decode_frames
from tcgl_jax.utils.files import get_or_create_directory

_HORIZONTAL, _VERTICAL = 0, 1
_EXCERPT_FRAME_COUNT = FRAME_RATE
_MAX_SEARCHED_FRAME_COUNT = 3 * _EXCERPT_FRAME_COUNT
_FLOW_SIZE = 64
_FLOW_FRAME_STRIDE = 2
_FARNEBACK_OPTIONS = {"pyr_scale": 0.5, "levels": 2, "winsize": 9, "iterations": 2, "poly_n": 5, "poly_sigma": 1.1}
_MAX_SOURCE_VIDEO_COUNT = 1000
_EXCERPTS_PER_AXIS = 80
# Of every `_SPLIT_PERIOD` consecutive groups, the first `_TEST_GROUPS_PER_PERIOD` are in the test split.
_SPLIT_PERIOD = 5
_TEST_GROUPS_PER_PERIOD = 2


class _Excerpt(NamedTuple):
    """One second of a video.

    Attributes:
        score: The net motion along `axis` minus that along the other axis, relative to the total motion.
        axis: `_HORIZONTAL` or `_VERTICAL`.
        is_positive: Whether the motion is rightward or downward.
        path: The source video.
        start_frame: The index of the first frame, at `FRAME_RATE`.
        group: The source video's recording.
    """

    score: float
    axis: int
    is_positive: bool
    path: Path
    start_frame: int
    group: str


def _compute_foreground_flow(frames: np.ndarray) -> np.ndarray:
    """Returns the flow [T - 1, S, S, 2] of RGB `frames` [T, H, W, 3], minus each frame's median (camera) motion."""
    gray_frames = [
        cv2.resize(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), (_FLOW_SIZE, _FLOW_SIZE), interpolation=cv2.INTER_AREA)
        for frame in frames
    ]
    flow = np.stack(
        [
            cv2.calcOpticalFlowFarneback(frame, next_frame, None, flags=0, **_FARNEBACK_OPTIONS)
            for frame, next_frame in itertools.pairwise(gray_frames)
        ]
    )
    return flow - np.median(flow, (1, 2), keepdims=True)


def _find_best_excerpt(path: Path, group: str) -> _Excerpt | None:
    """Returns the excerpt with the highest score near the start of a video, or None if the video is too short."""
    frames = decode_frames(path)[:_MAX_SEARCHED_FRAME_COUNT]
    if len(frames) < _EXCERPT_FRAME_COUNT:
        return None
    flow = _compute_foreground_flow(frames[::_FLOW_FRAME_STRIDE])
    window = np.ones(_EXCERPT_FRAME_COUNT // _FLOW_FRAME_STRIDE)
    net_motion = np.stack([np.convolve(flow[..., axis].mean((1, 2)), window, "valid") for axis in range(2)])
    total_motion = np.convolve(np.linalg.norm(flow, axis=-1).mean((1, 2)), window, "valid")
    scores = (np.abs(net_motion) - np.abs(net_motion[::-1])) / (total_motion + 1)  # [axes, windows]
    axis, window_index = np.unravel_index(scores.argmax(), scores.shape)
    start_frame = min(int(window_index) * _FLOW_FRAME_STRIDE, len(frames) - _EXCERPT_FRAME_COUNT)
    return _Excerpt(float(scores.max()), int(axis), bool(net_motion[axis, window_index] > 0), path, start_frame, group)


def _select_excerpts(source: CollectionBenchmark) -> list[_Excerpt]:
    """Returns the best horizontal excerpts and then the best vertical ones, with at most one from each video."""
    collection = source.open_collection()
    entries = collection.get_catalog().entries
    stride = math.ceil(len(entries) / _MAX_SOURCE_VIDEO_COUNT)
    candidates = [_find_best_excerpt(collection.root / entry.path, entry.group) for entry in entries[::stride]]
    ranking = sorted(filter(None, candidates), reverse=True)
    excerpts = []
    for axis in (_HORIZONTAL, _VERTICAL):
        excerpts += [excerpt for excerpt in ranking if excerpt.axis == axis][:_EXCERPTS_PER_AXIS]
    return excerpts


def _make_opposite_clips(excerpt: _Excerpt) -> dict[str, np.ndarray]:
    """Returns the frames of the excerpt and of its mirrored or reversed copy, by class name."""
    frames = decode_frames(excerpt.path)[excerpt.start_frame : excerpt.start_frame + _EXCERPT_FRAME_COUNT]
    opposite_frames = frames[::-1] if excerpt.axis == _VERTICAL else frames[:, :, ::-1]
    negative_class, positive_class = ("up", "down") if excerpt.axis == _VERTICAL else ("left", "right")
    if excerpt.is_positive:
        return {negative_class: opposite_frames, positive_class: frames}
    return {negative_class: frames, positive_class: opposite_frames}


def _write_collection(source: CollectionBenchmark, output_directory: Path) -> None:
    excerpts = _select_excerpts(source)
    groups = list(dict.fromkeys(excerpt.group for excerpt in excerpts))
    rows = [("path", "label", "group", "split")]
    for excerpt_index, excerpt in enumerate(excerpts):
        group_index = groups.index(excerpt.group)
        split = "test" if group_index % _SPLIT_PERIOD < _TEST_GROUPS_PER_PERIOD else "train"
        for class_name, frames in _make_opposite_clips(excerpt).items():
            relative_path = f"{class_name}/{excerpt_index:04d}.mp4"
            tcgl_jax.write_video(output_directory / "videos" / relative_path, frames, FRAME_RATE)
            rows.append((relative_path, class_name, f"g{group_index}", split))
    with (output_directory / "list.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def make_direction_set(source: CollectionBenchmark) -> Path:
    """Returns the directory of the direction set made from `source`'s videos, and writes it on first use."""
    directory = source.output_directory / f"{source.directory.name}-direction"
    return get_or_create_directory(directory, lambda path: _write_collection(source, path))
