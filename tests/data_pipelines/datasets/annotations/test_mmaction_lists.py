"""Tests for lists in MMAction2's format."""

import pytest

from tcgl_jax.data_pipelines.datasets.annotations.loading import find_split_numbers, read_annotations
from tcgl_jax.data_pipelines.datasets.annotations.row_matching import match_rows
from tcgl_jax.errors import UserError
from tests.data_pipelines.datasets.helpers import scan_empty_files


@pytest.mark.parametrize(
    ("name_template", "train_text", "val_text", "expected_labels"),
    [
        ("{}.txt", "cat/a 1.mp4 0\ndog/b.mp4 1\n", "dog/c.mp4 1\n", ["cat", "dog", "dog"]),
        (
            "pets_{}_split_2_videos.txt",
            "\ufeffPets 2\r\n\r\ncat\\a 1.MP4\t0\r\ndog\\b.avi,1",
            "dog/c.mp4 01 ",
            ["cat", "dog", "dog"],
        ),
        ("{}_list_rawframes.txt", "cat/a 90 0\ndog/b 75 1\n", "dog/c 80 1\n", ["cat", "dog", "dog"]),
        ("{}.txt", "a 1.mp4 7\nb.mp4 3\n", "c.mp4 7\n", ["7", "3", "7"]),
    ],
)
def test_mmaction_lists_give_labels_and_splits(tmp_path, name_template, train_text, val_text, expected_labels):
    (tmp_path / name_template.format("train")).write_bytes(train_text.encode())
    (tmp_path / name_template.format("val")).write_bytes(val_text.encode())
    first_path = "cat/a 1.mp4" if "a 1" in train_text else "cat/a.mp4"
    files = scan_empty_files(tmp_path / "videos", first_path, "dog/b.mp4", "dog/c.mp4")
    (split_number,) = find_split_numbers(tmp_path)
    entries = match_rows(read_annotations(tmp_path, split_number), files).entries
    assert [entry.label for entry in entries] == expected_labels
    assert [entry.split for entry in entries] == ["train", "train", "validation"]


def test_mmaction_list_rejects_multiple_labels(tmp_path):
    (tmp_path / "train.txt").write_text("a.mp4 0\nb.mp4 1 2\n")
    with pytest.raises(UserError, match="line 2: expected a video and one class index"):
        read_annotations(tmp_path, 1)


def test_mmaction_list_rejects_empty_file(tmp_path):
    (tmp_path / "train.txt").write_text("a.mp4 0\n")
    (tmp_path / "val.txt").touch()
    with pytest.raises(UserError, match=r"val\.txt lists no videos"):
        read_annotations(tmp_path, 1)
