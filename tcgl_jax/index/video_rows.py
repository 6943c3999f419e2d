"""The rows of an index's `videos` table, which map each version of a file to its segments."""

import json
from pathlib import Path
from typing import NamedTuple

from tcgl_jax.data_pipelines.video.decoder_migration import DECODER_VERSION
from tcgl_jax.data_pipelines.video.file_identity import get_file_state
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.utils.files import compute_fingerprint


def read_file_state(path: Path) -> str:
    """Returns `get_file_state(path)` as JSON: a string that changes when the file is modified or touched."""
    return json.dumps(get_file_state(path))


def parse_file_size(state: str) -> int | None:
    """Returns the size in bytes from a result of `read_file_state`, or None for a directory of frames."""
    values = json.loads(state)
    return values[0] if isinstance(values, list) else None


class FileVersion(NamedTuple):
    """Identifies the content that a file had when it was embedded.

    Attributes:
        state: The result of `read_file_state` at that time.
        digest: The SHA-256 of the whole file. It may be empty in an index that was created in format 1.
        decoder_version: The `DECODER_VERSION` that decoded the file.
    """

    state: str
    digest: str
    decoder_version: int = DECODER_VERSION

    def matches(self, path: Path) -> bool:
        """Returns whether the file `path` has this content.

        A file that was only touched or copied still matches. It is hashed once after each such change.
        """
        state = read_file_state(path)
        if state == self.state:
            return True
        if not self.digest or parse_file_size(state) != parse_file_size(self.state):
            return False
        digests = FeatureCache().get_digests(path)
        return digests is not None and digests.full_digest == self.digest


class VideoRow(NamedTuple):
    """An indexed file and its range of segments. Files with the same content can share one range.

    Attributes:
        row_id: SQLite's `rowid`.
        path: The path relative to the indexed directory. It is None once another file has replaced this one, or the
            path has been excluded.
        first_segment: The index of the file's first segment in the record files.
        segment_count: The number of segments.
        version: The content that was embedded.
    """

    row_id: int
    path: str | None
    first_segment: int
    segment_count: int
    version: FileVersion

    @property
    def identity(self) -> str:
        """The content digest, which is the same for copies and after a move, or else a hash of the path."""
        return self.version.digest or compute_fingerprint(self.path)

    @property
    def segment_slice(self) -> slice:
        """The file's segments, as a slice of the record files."""
        return slice(self.first_segment, self.first_segment + self.segment_count)
