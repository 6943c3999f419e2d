"""A model file that is read lazily, but always with the content that it had when it was opened."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from tcgl_jax.errors import UserError


class OpenedFile:
    """Keeps `path` open, so that deleting it, or renaming another file to it, has no effect.

    Overwriting it in place raises `UserError` at the next read, unless `create_snapshot` was called before.

    Args:
        path: The file.
        digest: Its SHA-256, if that is known.
    """

    def __init__(self, path: Path, digest: str = "") -> None:
        self.path = path
        self._digest = digest
        self._lock = threading.Lock()
        self._set_file(path.open("rb"))

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenedFile, (self.path,)

    def _set_file(self, file: IO[bytes]) -> None:
        self._file = file
        self._size_and_mtime = self._get_size_and_mtime()
        self._close_file = weakref.finalize(self, file.close)

    def _get_size_and_mtime(self) -> tuple[int, int]:
        stat = os.fstat(self._file.fileno())
        return stat.st_size, stat.st_mtime_ns

    def _compute_digest(self) -> str:
        self._file.seek(0)
        return hashlib.file_digest(self._file, "sha256").hexdigest()  # type: ignore[call-overload]

    def _require_unchanged(self) -> None:
        size_and_mtime = self._get_size_and_mtime()
        if size_and_mtime == self._size_and_mtime:
            return
        if not self._digest or self._compute_digest() != self._digest:  # `touch` changes only the mtime.
            raise UserError(f"{self.path} was overwritten or truncated while it was in use. Load the encoder again.")
        self._size_and_mtime = size_and_mtime

    @contextlib.contextmanager
    def open_reader(self) -> Iterator[Any]:
        """Locks the file for this thread. What is read is valid only once the block has exited without an error.

        Yields:
            The binary file, at offset 0.

        Raises:
            UserError: If the file has been modified since it was opened.
        """
        with self._lock:
            self._require_unchanged()
            self._file.seek(0)
            yield self._file
            self._require_unchanged()

    def read_bytes(self) -> bytes:
        """Returns the whole content."""
        with self.open_reader() as file:
            return bytes(file.read())

    def get_digest(self) -> str:
        """Returns the content's SHA-256, which is computed once."""
        if not self._digest:
            with self.open_reader():
                digest = self._compute_digest()
            self._digest = digest
        return self._digest

    def create_snapshot(self) -> None:
        """Copies the content to an anonymous temporary file, which serves all later reads."""
        with contextlib.ExitStack() as stack:
            snapshot = stack.enter_context(tempfile.TemporaryFile())
            with self.open_reader() as file:
                shutil.copyfileobj(file, snapshot)
            snapshot.flush()
            stack.pop_all()
        with self._lock:
            self._close_file()
            self._set_file(snapshot)
