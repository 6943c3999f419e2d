"""Tests for `data.path=tfds:NAME`."""

import shutil

import tensorflow_datasets as tfds

from tcgl_jax import write_video
from tests.data_pipelines.datasets.prepared_videos import make_counter_frames, prepare_dataset


class TwoClassVideos(tfds.core.GeneratorBasedBuilder):
    """Registers itself with TFDS as `two_class_videos`. One class name contains a slash."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "video": tfds.features.Video((None, 16, 24, 3)),
            "label": tfds.features.ClassLabel(names=["a/b", "c"]),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(), "test": self._generate_examples()}

    def _generate_examples(self):
        for label in (0, 1):
            yield label, {"video": list(make_counter_frames(5 + label)), "label": label}


def test_tfds_dataset_keeps_labels_and_splits(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    dataset, _ = prepare_dataset(tmp_path, path="tfds:two_class_videos")
    for videos in (dataset.train, dataset.test):
        assert [(video.label, video.frame_count) for video in videos] == [("a_b", 5), ("c", 6)]


def test_tfds_ucf101_keeps_file_names_and_official_splits(tmp_path, monkeypatch):
    """The download is replaced by local directories with the layout of the archives."""
    directories = {"videos": tmp_path / "zip", "lists": tmp_path / "lists"}
    (directories["videos"] / "UCF101/Swing").mkdir(parents=True)
    (directories["lists"] / "ucfTrainTestlist").mkdir(parents=True)
    write_video(tmp_path / "source.mp4", make_counter_frames(50), 25)
    for split, name in {"train": "Swing/v_Swing_g08_c01.avi", "test": "Swing/v_Swing_g01_c01.avi"}.items():
        shutil.copy(tmp_path / "source.mp4", directories["videos"] / "UCF101" / name)
        (directories["lists"] / f"ucfTrainTestlist/{split}list01.txt").write_text(name)
    monkeypatch.setattr(tfds.download.DownloadManager, "download_and_extract", lambda _, urls: directories)

    dataset, _ = prepare_dataset(tmp_path, path="tfds:ucf101")
    assert [(video.label, video.identifiers[1]) for video in dataset.train + dataset.test] == [
        ("Swing", "v_swing_g08_c01"),
        ("Swing", "v_swing_g01_c01"),
    ]
