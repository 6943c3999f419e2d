"""Conversion of a `tfds:NAME` dataset to a directory of videos, which is then read like any other."""

import functools
import re
from pathlib import Path

import tensorflow_datasets as tfds
from tensorflow_datasets.video import ucf101

from tcgl_jax.data_pipelines.datasets.catalog import SPLIT_NAMES
from tcgl_jax.data_pipelines.video.file_identity import get_file_state
from tcgl_jax.data_pipelines.video.writing import write_video
from tcgl_jax.errors import UserError
from tcgl_jax.utils.files import compute_fingerprint, get_or_create_directory
from tcgl_jax.utils.progress import create_progress_bar

# TFDS does not store frame rates.
_ASSUMED_FRAME_RATE = 25
# A leading dot would hide a class directory, and a slash would split it.
_UNSAFE_NAME_PATTERN = re.compile(r"^\.|[/\\]")


def _download_ucf101(cache_directory: Path) -> tuple[Path, Path]:
    """Returns the directories of the original videos and lists. TFDS's examples lack the file names, and so groups."""
    manager = tfds.download.DownloadManager(
        download_dir=cache_directory / "downloads", url_infos=ucf101.Ucf101.url_infos
    )
    try:
        directories = manager.download_and_extract({"videos": ucf101.UCF_101_URL, "lists": ucf101.SPLITS_URL})
    except (OSError, tfds.download.DownloadError) as error:
        raise UserError(
            f"Cannot download UCF101: {error}\nTo use a local copy, set data.path and data.splits."
        ) from error
    return Path(directories["videos"]), Path(directories["lists"]) / "ucfTrainTestlist"


def _find_feature_key(builder: tfds.core.DatasetBuilder, feature_type: type) -> str | None:
    """Returns the key of the dataset's first feature of `feature_type`, if it has one."""
    return next((key for key, feature in builder.info.features.items() if isinstance(feature, feature_type)), None)


def _export_videos(builder: tfds.core.DatasetBuilder, output_directory: Path) -> None:
    """Writes each example to `output_directory/SPLIT/[CLASS/]SPLIT-INDEX.mp4`."""
    video_key = _find_feature_key(builder, tfds.features.Video)
    label_key = _find_feature_key(builder, tfds.features.ClassLabel)
    standard_splits = [split for split in builder.info.splits if split in SPLIT_NAMES]
    for split in standard_splits or builder.info.splits:
        examples = tfds.as_numpy(builder.as_dataset(split))
        for index, example in enumerate(create_progress_bar(f"Exporting {split}", "video", examples)):
            directory = output_directory / (split if standard_splits else "train")
            if label_key is not None and example[label_key] >= 0:  # An unlabeled example has -1.
                class_name = builder.info.features[label_key].int2str(example[label_key])
                directory /= _UNSAFE_NAME_PATTERN.sub("_", class_name)
            frames = example[video_key]
            rgb_frames = frames.repeat(3 // frames.shape[-1], axis=-1)
            write_video(directory / f"{split}-{index}.mp4", rgb_frames, _ASSUMED_FRAME_RATE, comment="")


def prepare_tfds_directory(name: str, cache_directory: Path) -> tuple[Path, Path | None]:
    """Downloads a TFDS dataset and exports it as video files, unless that is already done.

    Args:
        name: The dataset's name in TFDS.
        cache_directory: The directory in which to store the videos.

    Returns:
        The directory of the videos, and the directory of their annotation files if the dataset has any.

    Raises:
        UserError: If the dataset does not exist or has no video feature, or if UCF101 cannot be downloaded.
    """
    if name == "ucf101":
        return _download_ucf101(cache_directory)
    try:
        builder = tfds.builder(name)
    except (tfds.core.DatasetNotFoundError, ValueError) as error:
        raise UserError(f"Cannot open tfds:{name}: {str(error).splitlines()[0]}") from error
    if _find_feature_key(builder, tfds.features.Video) is None:
        raise UserError(f"The TFDS dataset {builder.name} has no Video feature.")
    builder.download_and_prepare()
    # The version alone is not a sufficient key, because a dataset can be rebuilt without changing it.
    fingerprint = compute_fingerprint([get_file_state(path) for path in sorted(Path(builder.data_dir).iterdir())])
    directory = cache_directory / "tfds" / f"{builder.info.full_name.replace('/', '-')}-{fingerprint}"
    return get_or_create_directory(directory, functools.partial(_export_videos, builder)), None
