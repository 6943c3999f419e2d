"""The frame cache's storage format, and random access to its frames without TensorFlow.

A shard is a directory with a TFRecord file of JPEGs, a frame index with each JPEG's byte range, and a JSON manifest
with one row per video.
"""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tcgl_jax.data_pipelines.video.file_identity import get_file_state
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.data_pipelines.video.time_index import TimeAnchors
from tcgl_jax.utils.files import compute_fingerprint, read_json

FORMAT_VERSION = 1
BUILDER_NAME = "video_folder"
BUILDER_VERSION = f"{FORMAT_VERSION}.0.0"
FRAME_CACHE_DIRECTORY_NAME = "prepared"
MANIFEST_FILE_NAME = "manifest.json"
FRAME_INDEX_FILE_NAME = "frames.bin"
FRAME_INDEX_DTYPE = np.dtype([("offset", "<u8"), ("length", "<u4")])
_JPEG_END_MARKER = b"\xff\xd9"


@dataclasses.dataclass(frozen=True)
class PreparedVideo:
    """One video in the frame cache: a row of a shard's manifest.

    Attributes:
        path: The video's path relative to the collection's root.
        frame_count: The number of stored frames, which is 0 if the video is unreadable.
        frame_rate: The requested frame rate, or the average rate if every frame was kept.
        height: The stored height in pixels.
        width: The stored width in pixels.
        digest: The source file's `compute_partial_digest`.
        error: Why the video is unreadable, or "".
        corruption: The corruption in a video that was partly decoded, or "".
        time_anchors: Corrections to `frame_rate`, for mapping times to frame indices.
    """

    path: str
    frame_count: int = 0
    frame_rate: float = 0.0
    height: int = 0
    width: int = 0
    digest: str = ""
    error: str = ""
    corruption: str = ""
    time_anchors: TimeAnchors = ()

    def to_manifest(self) -> dict[str, Any]:
        """Returns the row under its stored keys, which are independent of the field names."""
        return {
            "path": self.path,
            "frames": self.frame_count,
            "frame_rate": self.frame_rate,
            "height": self.height,
            "width": self.width,
            "digest": self.digest,
            "error": self.error,
            "damage": self.corruption,
            "marks": self.time_anchors,
        }

    @classmethod
    def from_manifest(cls, row: dict[str, Any]) -> "PreparedVideo":
        """Inverts `to_manifest`. The oldest manifests lack the keys "damage" and "marks"."""
        return cls(
            path=row["path"],
            frame_count=row["frames"],
            frame_rate=row["frame_rate"],
            height=row["height"],
            width=row["width"],
            digest=row["digest"],
            error=row["error"],
            corruption=row.get("damage", ""),
            time_anchors=row.get("marks", ()),
        )


def serialize_frame_format(frame_format: FrameFormat) -> dict[str, float]:
    """Returns the manifest's "frame_format". Its values, in this order, are also hashed into the shard's name."""
    return {
        "frame_rate": frame_format.frame_rate,
        "short_side": frame_format.short_side,
        "squash_width": frame_format.squash_width,
    }


def deserialize_frame_format(fields: dict[str, Any]) -> FrameFormat:
    """Inverts `serialize_frame_format`."""
    return FrameFormat(
        frame_rate=fields["frame_rate"], short_side=fields["short_side"], squash_width=fields["squash_width"]
    )


def compute_shard_name(root: Path, paths: Iterable[str], frame_format: FrameFormat) -> str:
    """Returns the directory name for a shard of `paths` under `root`. It changes whenever one of the files does."""
    file_states = [(path, get_file_state(root / path)) for path in paths]
    format_values = list(serialize_frame_format(frame_format).values())
    return compute_fingerprint([FORMAT_VERSION, str(root), format_values, file_states])


def _read_byte_range(path: Path, start: int, end: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(end - start)


def _read_frame_locations(index_path: Path, start_row: int, end_row: int) -> np.ndarray:
    row_bytes = FRAME_INDEX_DTYPE.itemsize
    return np.frombuffer(_read_byte_range(index_path, start_row * row_bytes, end_row * row_bytes), FRAME_INDEX_DTYPE)


def is_shard_intact(shard_directory: Path) -> bool:
    """Returns whether no file of a shard is missing, truncated or zero-filled at its end. It reads only one frame."""
    try:
        manifest = read_json(shard_directory / MANIFEST_FILE_NAME)
        frame_count = sum(row["frames"] for row in manifest["videos"])
        if not frame_count:
            return True
        locations = _read_frame_locations(shard_directory / FRAME_INDEX_FILE_NAME, frame_count - 1, frame_count)
        ((offset, length),) = locations.tolist()
        last_jpeg = _read_byte_range(shard_directory / manifest["records"], offset, offset + length)
        return last_jpeg.endswith(_JPEG_END_MARKER)
    except (FileNotFoundError, ValueError):
        return False


class _VideoLocation(NamedTuple):
    index_path: Path
    records_path: Path
    first_row: int


class FrameCacheReader:
    """Reads frames from shards that `builder.VideoFolder` wrote. It is thread-safe.

    Attributes:
        shard_directories: The shards.
        videos: The manifest rows of all shards, by path.
    """

    def __init__(self, shard_directories: Iterable[Path]) -> None:
        self.shard_directories = list(shard_directories)
        self.videos: dict[str, PreparedVideo] = {}
        self._video_locations: dict[str, _VideoLocation] = {}
        for directory in self.shard_directories:
            manifest = read_json(directory / MANIFEST_FILE_NAME)
            index_path = directory / FRAME_INDEX_FILE_NAME
            records_path = directory / manifest["records"]
            first_row = 0
            for video in map(PreparedVideo.from_manifest, manifest["videos"]):
                self.videos[video.path] = video
                self._video_locations[video.path] = _VideoLocation(index_path, records_path, first_row)
                first_row += video.frame_count

    def read_jpegs(self, path: str, frame_indices: np.ndarray) -> list[bytes]:
        """Reads encoded frames of one video.

        Args:
            path: A key of `videos`.
            frame_indices: Non-decreasing indices `[T]`. They should be close together, because all bytes from the first
                frame to the last are fetched in one read.

        Returns:
            One JPEG per index.
        """
        index_path, records_path, first_row = self._video_locations[path]
        start_row = first_row + int(frame_indices[0])
        end_row = first_row + int(frame_indices[-1]) + 1
        locations = _read_frame_locations(index_path, start_row, end_row)[frame_indices - frame_indices[0]].tolist()
        start, _ = locations[0]
        last_offset, last_length = locations[-1]
        content = _read_byte_range(records_path, start, last_offset + last_length)
        return [content[offset - start : offset - start + length] for offset, length in locations]
