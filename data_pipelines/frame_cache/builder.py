"""The TFDS builder that writes one shard of the frame cache: JPEG frames in a TFRecord file, and a frame index."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core.dataset_builder import ShardBasedBuilder
from tensorflow_datasets.core.writer import ExampleWriter

from tcgl_jax.data_pipelines.cpu_tensorflow import tf
from tcgl_jax.data_pipelines.frame_cache.reader import (
    BUILDER_NAME,
    BUILDER_VERSION,
    FORMAT_VERSION,
    FRAME_INDEX_DTYPE,
    FRAME_INDEX_FILE_NAME,
    MANIFEST_FILE_NAME,
    PreparedVideo,
    serialize_frame_format,
)
from tcgl_jax.data_pipelines.frame_cache.transcoding import transcode_videos
from tcgl_jax.data_pipelines.video.decoder_migration import DECODER_VERSION
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.utils.files import write_json

_FRAMES_PER_RECORD = 256
# The TFRecord framing: a length and its checksum before each record, and a checksum after it.
_RECORD_HEADER_BYTES = 12
_RECORD_FOOTER_BYTES = 4
_DATASET_DESCRIPTION = "Videos as JPEG frames, in one `train` split. A long video fills several records."

_KeyedExamples = Iterator[tuple[int, dict[str, Any]]]


class _IndexingWriter(ExampleWriter):
    """A TFRecord writer that records the byte range of every JPEG, to allow random access to single frames.

    Attributes:
        file_name: The name of the TFRecord file.
        frame_locations: Each frame's `(offset, length)` in that file.
    """

    def __init__(self) -> None:
        super().__init__(tfds.core.FileFormat.TFRECORD)
        self.file_name = ""
        self.frame_locations: list[tuple[int, int]] = []

    def write(self, path: Any, examples: Iterable[tuple[Any, bytes]]) -> Any:
        self.file_name = Path(path).name
        return super().write(path, self._record_frame_locations(examples))

    def _record_frame_locations(self, examples: Iterable[tuple[Any, bytes]]) -> Iterator[tuple[Any, bytes]]:
        record_offset = _RECORD_HEADER_BYTES
        for key, record in examples:
            offset_in_record = 0
            for jpeg in tf.train.Example.FromString(record).features.feature["video"].bytes_list.value:
                offset_in_record = record.index(jpeg, offset_in_record)
                self.frame_locations.append((record_offset + offset_in_record, len(jpeg)))
                offset_in_record += len(jpeg)
            record_offset += len(record) + _RECORD_FOOTER_BYTES + _RECORD_HEADER_BYTES
            yield key, record


class _LocalDatasetInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """Disables the lookup of this dataset in the public TFDS bucket."""


class VideoFolder(ShardBasedBuilder):
    """Transcodes videos to a TFDS dataset of JPEG frames with one `train` split. A long video spans several records.

    Args:
        root: The directory that contains the videos.
        paths: The videos, relative to `root`.
        frame_format: The frame rate and size to store.
        data_dir: The TFDS data directory.
        on_video_written: A progress callback, called once per video.
    """

    name = BUILDER_NAME
    VERSION = tfds.core.Version(BUILDER_VERSION)

    def __init__(
        self,
        root: Path,
        paths: Sequence[str],
        frame_format: FrameFormat,
        data_dir: Path,
        on_video_written: Callable[[], object],
    ) -> None:
        self._root = root
        self._paths = paths
        self._frame_format = frame_format
        self._on_video_written = on_video_written
        self._writer = _IndexingWriter()
        self._prepared_videos: list[PreparedVideo] = []
        super().__init__(data_dir=data_dir, file_format="tfrecord")

    def _info(self) -> tfds.core.DatasetInfo:
        features = tfds.features.FeaturesDict(
            {
                "path": tfds.features.Text(),
                "first_frame": np.int64,
                "video": tfds.features.Video((None, None, None, 3), encoding_format="jpeg"),
            }
        )
        return _LocalDatasetInfo(builder=self, features=features, description=_DATASET_DESCRIPTION)

    def _example_writer(self) -> ExampleWriter:
        return self._writer

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Callable[[], _KeyedExamples]]]:
        return {"train": [self._generate_records]}

    def _generate_records(self) -> _KeyedExamples:
        for video, jpegs in transcode_videos(self._root, self._paths, self._frame_format, Path(self.data_dir)):
            encoded_path = video.path.encode(errors="surrogateescape")
            for first_frame in range(0, video.frame_count, _FRAMES_PER_RECORD):
                frames = list(itertools.islice(jpegs, _FRAMES_PER_RECORD))
                yield first_frame, {"path": encoded_path, "first_frame": first_frame, "video": frames}
                frames.clear()  # TFDS keeps a reference to every example of a shard, in order to count them.
            self._prepared_videos.append(video)
            self._on_video_written()

    def _download_and_prepare(self, dl_manager: Any, download_config: Any = None) -> None:
        super()._download_and_prepare(dl_manager, download_config)
        directory = Path(self.data_dir)  # Still the temporary directory, which TFDS renames after this method.
        frame_index = np.array(self._writer.frame_locations, FRAME_INDEX_DTYPE)
        (directory / FRAME_INDEX_FILE_NAME).write_bytes(frame_index.tobytes())
        manifest = {
            "format_version": FORMAT_VERSION,
            "reading": DECODER_VERSION,
            "root": str(self._root),
            "frame_format": serialize_frame_format(self._frame_format),
            "records": self._writer.file_name,
            "videos": [video.to_manifest() for video in self._prepared_videos],
        }
        write_json(directory / MANIFEST_FILE_NAME, manifest)
