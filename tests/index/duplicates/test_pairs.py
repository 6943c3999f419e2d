"""End-to-end tests of `Index.duplicates`."""

import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from tcgl_jax import build_index, open_index, write_video
from tcgl_jax.index.duplicates import candidates, detection
from tests.data_pipelines.media import decode_video
from tests.index.footage import FRAME_RATE, render_clouds, render_exercise


class AlteredCopy(NamedTuple):
    frames: np.ndarray
    frame_rate: float = FRAME_RATE
    start_in_original: float = 0
    start_in_copy: float = 0
    overlap_seconds: float = 8


@pytest.fixture
def propose_all_pairs(monkeypatch):
    """Makes every pair of videos a candidate, because the tiny model's features are random."""
    monkeypatch.setattr(candidates, "_MIN_SIMILARITY", -1)
    monkeypatch.setattr(detection, "_MAX_FAILURE_COUNT", 99)


@pytest.fixture
def encoder_path(tiny_hub_directory):
    return tiny_hub_directory / "siglip"


def find_duplicate_paths(video_directory, encoder_path):
    """Indexes `video_directory`, and returns the relative paths of each pair of duplicates."""
    index_directory = video_directory.with_name("index")
    build_index(video_directory, index_directory, encoder_path)
    pairs = open_index(index_directory).duplicates()
    return sorted(tuple(str(Path(hit.path).relative_to(video_directory)) for hit in pair) for pair in pairs)


def test_duplicates_pairs_excerpt_but_not_repetition(encoder_path, tmp_path, propose_all_pairs, monkeypatch):
    directory = tmp_path / "videos"
    write_video(directory / "first.mp4", render_exercise(3), FRAME_RATE)
    write_video(directory / "second.mp4", render_exercise(4), FRAME_RATE)
    write_video(directory / "excerpt.mp4", render_exercise(3)[2 * FRAME_RATE + 1 :, 10:, 12:], FRAME_RATE, crf=26)
    assert find_duplicate_paths(directory, encoder_path) == [("excerpt.mp4", "first.mp4")]

    # Without copy verification the repetitions are paired, and a second search decodes nothing.
    monkeypatch.setattr(detection, "MAX_MISMATCH", np.inf)
    monkeypatch.setattr(detection, "imap_ordered", lambda function, jobs: (pytest.fail("decoded") for _ in jobs))
    assert ("first.mp4", "second.mp4") in find_duplicate_paths(directory, encoder_path)


@pytest.mark.slow
def test_duplicates_separates_real_repetitions_from_copies(
    real_data_directory, encoder_path, tmp_path, propose_all_pairs
):
    directory = tmp_path / "videos"
    directory.mkdir()
    for group in ("BodyWeightSquats_g10", "PushUps_g24", "PullUps_g11", "JumpingJack_g16"):
        for path in real_data_directory.glob(f"ucf26/videos/*/v_{group}_*"):
            shutil.copy(path, directory)
    mirrored_frames = decode_video(directory / "v_PushUps_g24_c02.mp4")[:, :, ::-1]
    write_video(directory / "copy.mp4", mirrored_frames, 25, crf=28)
    assert find_duplicate_paths(directory, encoder_path) == [
        ("copy.mp4", "v_PushUps_g24_c02.mp4"),
        ("v_PullUps_g11_c03.mp4", "v_PullUps_g11_c04.mp4"),  # UCF101 has the same frames in both.
    ]


def test_duplicates_ignores_links_to_same_file(encoder_path, tmp_path):
    directory = tmp_path / "videos"
    original_path = directory / "day1/a.mp4"
    write_video(original_path, render_clouds(0, 1), FRAME_RATE)
    (directory / "current").symlink_to("day1")
    (directory / "alias.mp4").symlink_to(original_path)
    (directory / "hard.mp4").hardlink_to(original_path)
    (directory / "frames").mkdir()
    (directory / "linked_frames").mkdir()
    for index, frame in enumerate(render_clouds(1, 1)[:4]):
        Image.fromarray(frame).save(directory / f"frames/{index}.png")
        (directory / f"linked_frames/{index}.png").symlink_to(directory / f"frames/{index}.png")
    assert find_duplicate_paths(directory, encoder_path) == []

    shutil.copy(original_path, directory / "real copy.mp4")
    assert find_duplicate_paths(directory, encoder_path) == [("day1/a.mp4", "real copy.mp4")]


def test_duplicates_locates_altered_copies_without_false_positives(encoder_path, tmp_path, propose_all_pairs):
    original = render_clouds(0, 8)
    with_logo = original.copy()
    with_logo[:, 2:12, 2:16] = 255
    copies = {
        "mirrored": AlteredCopy(original[:, :, ::-1]),
        "trimmed": AlteredCopy(original[2 * FRAME_RATE : 7 * FRAME_RATE], start_in_original=2, overlap_seconds=5),
        "letterboxed": AlteredCopy(np.pad(original, ((0, 0), (12, 12), (0, 0), (0, 0)))),
        "cropped": AlteredCopy(original[:, :38, 12:]),
        "recolored": AlteredCopy(original[..., [0, 1, 1]] // 2 + 60),
        "logo": AlteredCopy(with_logo),
        "subsampled": AlteredCopy(original[::2, ::2, ::2], frame_rate=FRAME_RATE / 2),
        "within_longer_video": AlteredCopy(
            np.concatenate([render_clouds(1, 13), original, render_clouds(2, 9)]), start_in_copy=13
        ),
    }
    directory = tmp_path / "videos"
    write_video(directory / "0.mp4", original, FRAME_RATE)  # Its name sorts first, so it is first in each pair.
    for name, copy in copies.items():
        write_video(directory / f"{name}.mp4", copy.frames, copy.frame_rate, crf=24)
    # Unrelated videos that end with the same fade to black, and two byte-identical static videos.
    black_frames = np.zeros((6 * FRAME_RATE, 48, 64, 3), np.uint8)
    fade_gains = np.linspace(3, 0, 5 * FRAME_RATE).clip(0, 1)[:, None, None, None]
    for seed in (3, 4):
        fading_frames = (render_clouds(seed, 5) * fade_gains).astype(np.uint8)
        write_video(directory / f"other{seed}.mp4", np.concatenate([fading_frames, black_frames]), FRAME_RATE)
    write_video(directory / "static.mp4", black_frames, FRAME_RATE)
    shutil.copy(directory / "static.mp4", directory / "static copy.mp4")

    build_index(directory, tmp_path / "index", encoder_path)
    index = open_index(tmp_path / "index")
    pairs = {tuple(Path(hit.path).stem for hit in pair): pair for pair in index.duplicates()}
    assert [names for names in pairs if not set(names) <= {"0", *copies}] == [("static copy", "static")]
    for name, copy in copies.items():
        for hit, start in zip(pairs["0", name], (copy.start_in_original, copy.start_in_copy), strict=True):
            assert (hit.start, hit.end) == pytest.approx((start, start + copy.overlap_seconds), abs=0.8), name
    assert len(index.duplicates(min_score=1)) == 1
    assert len(index.duplicates(k=3)) == 3
