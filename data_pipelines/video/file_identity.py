"""File states and content digests, which detect modified and copied videos."""

import contextlib
import hashlib
from pathlib import Path

from tcgl_jax.data_pipelines.video.frame_directories import list_frame_files
from tcgl_jax.utils.files import compute_fingerprint

_DIGEST_BLOCK_BYTES = 1 << 16


def get_file_state(path: Path) -> tuple[int, int, int] | str | None:
    """Returns a value that changes whenever a video does, without reading its content.

    Args:
        path: A file or a directory of frames.

    Returns:
        `(size, mtime_ns, ctime_ns)` for a file, a fingerprint of the frames' states for a directory, or None if `path`
        is inaccessible. The ctime detects a permission change, and a replacement with the same size and mtime.
    """
    try:
        if path.is_dir():
            return compute_fingerprint([(file.name, get_file_state(file)) for file in list_frame_files(path)])
        stat = path.stat()
    except (OSError, ValueError):
        return None
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def compute_partial_digest(path: Path) -> str:
    """Computes a fast digest that identifies a video after it is copied or renamed.

    Args:
        path: A file or a directory of frames.

    Returns:
        A hex digest of a file's size, first block and middle block, or of a directory's frame count, first frame and
        middle frame.

    Raises:
        OSError: If `path` cannot be read.
    """
    if path.is_dir():
        frame_files = list_frame_files(path)
        first_digest = compute_partial_digest(frame_files[0])
        middle_digest = compute_partial_digest(frame_files[len(frame_files) // 2])
        return compute_fingerprint([len(frame_files), first_digest, middle_digest])
    size = path.stat().st_size
    with path.open("rb") as file:
        first_block = file.read(_DIGEST_BLOCK_BYTES)
        file.seek(size // 2)
        middle_block = file.read(_DIGEST_BLOCK_BYTES)
    return hashlib.blake2b(b"%d" % size + first_block + middle_block, digest_size=8).hexdigest()


def compute_full_digest(path: Path) -> str:
    """Returns a hex digest of every byte of a file or a directory of frames, or "" if it cannot be read."""
    with contextlib.suppress(OSError):
        if path.is_dir():
            digests = [compute_full_digest(frame_file) for frame_file in list_frame_files(path)]
            return compute_fingerprint(digests) if digests and all(digests) else ""
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return ""
