"""Scores `Index.duplicates` on edited copies of videos, indexed together with all of the originals."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tcgl_jax
from benchmarks.accuracy.ucf101 import get_recording_id
from benchmarks.accuracy.video_files import FRAME_RATE, decode_frames, index_videos, resize_frames

_COPIES_PER_EDIT = 8
_BLACK_ENDING_COUNT = 8
_BLACK_ENDING_SECONDS = 8
_REDUCED_FRAME_RATE = 12
_MAX_PAIR_COUNT = 100_000


@dataclasses.dataclass(frozen=True)
class _Edit:
    """How a copy differs from its original.

    Attributes:
        transform: The function to apply to the uint8 frames [T, H, W, 3].
        frame_rate: The copy's frame rate.
        crf: The copy's H.264 constant rate factor. A higher value gives lower quality.
        is_embedded: Whether the copy is placed between two other videos.
    """

    transform: Callable[[np.ndarray], np.ndarray] = lambda frames: frames
    frame_rate: int = FRAME_RATE
    crf: int = 26
    is_embedded: bool = False


class _Copy(NamedTuple):
    file_names: tuple[str, str]  # of the copy and its original
    edit_name: str
    start_seconds: float  # where the original's content starts in the copy


def _crop_and_resize(frames: np.ndarray, scale: float, position: float) -> np.ndarray:
    """Crops to `scale` of each side, at `position` from 0 (top left) to 1, and restores the original size."""
    height, width = frames.shape[1:3]
    crop_height, crop_width = round(scale * height), round(scale * width)
    top, left = round(position * (height - crop_height)), round(position * (width - crop_width))
    return resize_frames(frames[:, top : top + crop_height, left : left + crop_width], height, width)


def _shift_colors(frames: np.ndarray) -> np.ndarray:
    gamma, channel_gains, channel_offsets = 0.7, (0.8, 1, 0.6), (30, 0, 10)
    return (255 * (frames / 255) ** gamma * channel_gains + channel_offsets).astype(np.uint8)


def _add_logo(frames: np.ndarray) -> np.ndarray:
    """Draws a yellow rectangle with black stripes in the top left corner."""
    frames = frames.copy()
    frames[:, 6:30, 6:50] = (250, 220, 0)
    frames[:, 12:24, 12:44:4] = 0
    return frames


def _reduce_frame_rate(frames: np.ndarray) -> np.ndarray:
    frame_count = len(frames) * _REDUCED_FRAME_RATE // FRAME_RATE
    return frames[(np.arange(frame_count) * FRAME_RATE / _REDUCED_FRAME_RATE).astype(int)]


_EDITS = {
    "re-encoded": _Edit(crf=34),
    "downscaled": _Edit(lambda frames: resize_frames(frames, 64, 84)),
    "trimmed": _Edit(lambda frames: frames[len(frames) // 4 : -len(frames) // 8]),
    "mirrored": _Edit(lambda frames: frames[:, :, ::-1]),
    "letterboxed": _Edit(lambda frames: np.pad(frames, ((0, 0), (32, 32), (0, 0), (0, 0)))),
    "cropped": _Edit(functools.partial(_crop_and_resize, scale=0.8, position=0.5)),
    "cropped to a corner": _Edit(functools.partial(_crop_and_resize, scale=0.75, position=0)),
    "recolored": _Edit(_shift_colors),
    "with a logo": _Edit(_add_logo),
    f"at {_REDUCED_FRAME_RATE} frames per second": _Edit(_reduce_frame_rate, frame_rate=_REDUCED_FRAME_RATE),
    "inside a longer video": _Edit(is_embedded=True),
}


def _write_copies(sources: Iterator[Path], directory: Path, recordings_by_file: dict[str, set[str]]) -> list[_Copy]:
    """Writes copies of successive `sources` for each edit, and adds the new files to `recordings_by_file`."""
    copies = []
    for edit_name, edit in _EDITS.items():
        for _ in range(_COPIES_PER_EDIT):
            original_path = next(sources)
            frames = edit.transform(decode_frames(original_path))
            recording_ids = {get_recording_id(original_path)}
            start_seconds = 0.0
            if edit.is_embedded:
                padding_paths = next(sources), next(sources)
                prefix, suffix = (resize_frames(decode_frames(path), *frames.shape[1:3]) for path in padding_paths)
                frames = np.concatenate([prefix, frames, suffix])
                recording_ids.update(map(get_recording_id, padding_paths))
                start_seconds = len(prefix) / FRAME_RATE
            file_name = f"{len(recordings_by_file)}.mp4"
            recordings_by_file[file_name] = recording_ids
            tcgl_jax.write_video(directory / file_name, frames, edit.frame_rate, edit.crf)
            copies.append(_Copy((file_name, original_path.name), edit_name, start_seconds))
    return copies


def _write_black_endings(sources: Iterator[Path], directory: Path, recordings_by_file: dict[str, set[str]]) -> None:
    """Writes different videos that all end in black frames, and adds them to `recordings_by_file`."""
    for _ in range(_BLACK_ENDING_COUNT):
        path = next(sources)
        frames = np.pad(decode_frames(path), ((0, _BLACK_ENDING_SECONDS * FRAME_RATE), (0, 0), (0, 0), (0, 0)))
        file_name = f"{len(recordings_by_file)}.mp4"
        recordings_by_file[file_name] = {get_recording_id(path)}
        tcgl_jax.write_video(directory / file_name, frames, FRAME_RATE)


def score_duplicate_detection(paths: list[Path], output_directory: Path, encoder_name: str | None) -> dict[str, float]:
    """Writes 8 copies for each edit and 8 distractors that end in black frames, and finds duplicates.

    Args:
        paths: At least 112 videos with UCF101's file names.
        output_directory: Where to write the videos and the index.
        encoder_name: The encoder, or None for the default.

    Returns:
        The recall for each edit, the accuracy of the start times, the running time, and two counts of other pairs.
        Pairs from different recordings are false positives. Pairs of unedited clips show either a repeated movement or
        footage that UCF101 contains twice.
    """
    video_directory = output_directory / "copies"
    recordings_by_file = {path.name: {get_recording_id(path)} for path in paths}
    sources = (paths[index] for index in np.random.default_rng(0).permutation(len(paths)))
    copies = _write_copies(sources, video_directory, recordings_by_file)
    _write_black_endings(sources, video_directory, recordings_by_file)

    index = index_videos(paths, video_directory, encoder_name)
    start = time.perf_counter()
    hit_pairs = index.duplicates(k=_MAX_PAIR_COUNT)
    seconds = time.perf_counter() - start
    detected_starts = {(Path(first.path).name, Path(second.path).name): first.start for first, second in hit_pairs}

    recall_by_edit = {}
    for edit_name in _EDITS:
        is_detected = [copy.file_names in detected_starts for copy in copies if copy.edit_name == edit_name]
        recall_by_edit[edit_name] = np.mean(is_detected)
    detected_copies = [copy for copy in copies if copy.file_names in detected_starts]
    start_errors = np.abs([detected_starts[copy.file_names] - copy.start_seconds for copy in detected_copies])
    original_names = {path.name for path in paths}
    return recall_by_edit | {
        "all copies": np.mean(list(recall_by_edit.values())),
        "start within 1 second": np.mean(start_errors <= 1),
        "pairs from different recordings": sum(
            recordings_by_file[first].isdisjoint(recordings_by_file[second]) for first, second in detected_starts
        ),
        "pairs of unedited clips": sum(original_names.issuperset(file_names) for file_names in detected_starts),
        "seconds": round(seconds),
    }
