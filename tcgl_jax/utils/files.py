"""Atomic creation of files and directories, and validation of output paths."""

import contextlib
import glob
import hashlib
import json
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import platformdirs

from tcgl_jax.errors import UserError
from tcgl_jax.utils.locking import advisory_lock, create_owner_id, is_owner_dead
from tcgl_jax.utils.paths import is_gcs_path, parse_local_or_gcs_path, parse_local_path, upload_file

# Written to the metadata of every output image and video, so that a user's own files are never overwritten.
CREATOR_TAG = "Made by tcgl_jax"
# The start of the header of an exported model, which serves the same purpose.
_SAFETENSORS_TAG = '{"__metadata__":{"tcgl_jax"'
_PROTECTED_SUFFIXES = (".mp4", ".png", ".jpg", ".safetensors")
_METADATA_BYTES = 1 << 16
_MAX_PARTIAL_NAME_LENGTH = 50
_PARTIAL_DIRECTORY_TIMEOUT_SECONDS = 24 * 3600
_FINGERPRINT_LENGTH = 20


def contains_tag(path: Path, tag: str) -> bool:
    """Returns whether `tag` is near the start or the end of the file `path`, where formats store their metadata."""
    with path.open("rb") as file:
        head = file.read(_METADATA_BYTES)
        file.seek(max(0, path.stat().st_size - _METADATA_BYTES))
        return tag.encode() in head + file.read()


def is_replaceable(path: Path) -> bool:
    """Returns whether the file `path` is empty, or is an image, video or model that tcgl_jax created."""
    return not path.stat().st_size or contains_tag(path, CREATOR_TAG) or contains_tag(path, _SAFETENSORS_TAG)


def create_overwrite_error(path: Path) -> UserError:
    """Returns the error to raise if the output `path` is an existing file that tcgl_jax did not create."""
    return UserError(f"{path} exists and was not created by tcgl_jax. Choose another output path, or delete that file.")


def require_writable_file(path: Path) -> None:
    """Raises `UserError` unless a file can be created at the local `path`."""
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not directory.is_dir() or not os.access(directory, os.W_OK):
        raise UserError(f"Cannot write a file at {path}.")


def validate_output_path(path: str | Path, *suffixes: str, allow_remote: bool = False) -> Path:
    """Validates the path of an output file, so that a command fails before its work instead of after it.

    Args:
        path: The path that the user gave.
        *suffixes: The allowed extensions, in lowercase. They prevent a mistyped command from overwriting a video.
        allow_remote: Whether to accept a `gs://` URL.

    Returns:
        The parsed path.

    Raises:
        UserError: If the extension is not allowed, if the path is not writable, or if it is an image, video or model
            that tcgl_jax did not create.
    """
    path = parse_local_or_gcs_path(path) if allow_remote else parse_local_path(path)
    if path.suffix.lower() not in suffixes:
        raise UserError(f"The output path must end in {' or '.join(suffixes)}, got {path}.")
    if is_gcs_path(path):
        return path
    require_writable_file(path)
    if path.suffix.lower() in _PROTECTED_SUFFIXES and path.is_file() and not is_replaceable(path):
        raise create_overwrite_error(path)
    return path


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Replaces the file `path` atomically. If the block raises an exception, `path` is left unchanged.

    Args:
        path: The local or `gs://` destination. Missing parent directories are created.

    Yields:
        The temporary local path to write to. It has the same suffix as `path`, since a suffix may select a format.
    """
    if is_gcs_path(path):
        with tempfile.TemporaryDirectory() as temporary_directory:
            partial_path = Path(temporary_directory, path.name)
            yield partial_path
            upload_file(partial_path, path)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is truncated to stay within the file system's length limit.
    partial_path = path.with_name(f".partial-{secrets.token_hex(4)}-{path.name[-_MAX_PARTIAL_NAME_LENGTH:]}")
    try:
        yield partial_path
        with partial_path.open("ab") as file:
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def _is_abandoned(partial_directory: Path) -> bool:
    """Returns whether the process that created `partial_directory` has exited, or has timed out without a write."""
    try:
        modified_time = max(path.lstat().st_mtime for path in (partial_directory, *partial_directory.rglob("*")))
    except FileNotFoundError:  # Its owner is renaming or removing files.
        return False
    return is_owner_dead(partial_directory) or time.time() - modified_time > _PARTIAL_DIRECTORY_TIMEOUT_SECONDS


def _list_partial_directories(directory: Path) -> list[Path]:
    return list(directory.parent.glob(f".{glob.escape(directory.name)}.partial-*"))


def is_being_created(directory: Path) -> bool:
    """Returns whether some process appears to be running `create_directory_atomically` for `directory`."""
    return not all(map(_is_abandoned, _list_partial_directories(directory)))


def create_directory_atomically(directory: Path, populate: Callable[[Path], None]) -> None:
    """Builds a directory at a temporary path, and then renames it.

    No lock is needed. If several processes run concurrently, the first to finish wins and the others discard their
    work.

    Args:
        directory: The final path.
        populate: A function that creates and fills a directory at the path that it receives.
    """
    for abandoned_directory in filter(_is_abandoned, _list_partial_directories(directory)):
        shutil.rmtree(abandoned_directory, ignore_errors=True)
    partial_directory = directory.with_name(f".{directory.name}.partial-{create_owner_id()}")
    partial_directory.mkdir(parents=True)
    try:
        staging_directory = partial_directory / directory.name
        populate(staging_directory)
        try:
            staging_directory.rename(directory)
        except OSError:
            if not directory.is_dir():
                raise
    finally:
        shutil.rmtree(partial_directory, ignore_errors=True)


def get_or_create_directory(directory: Path, populate: Callable[[Path], None]) -> Path:
    """Creates a directory atomically unless it exists. Concurrent callers wait for the first one.

    Args:
        directory: The final path.
        populate: A function that creates and fills a directory at the path that it receives.

    Returns:
        `directory`.
    """
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with advisory_lock(Path(f"{directory}.lock")):
            if not directory.exists():
                create_directory_atomically(directory, populate)
    return directory


def get_cache_directory(override: str | Path = "") -> Path:
    """Returns `override` as a local path or, if it is empty, tcgl_jax's directory in the user's cache."""
    return parse_local_path(override) if override else platformdirs.user_cache_path("tcgl_jax")


def write_text(path: Path, text: str) -> None:
    """Writes `text` to `path` atomically, as UTF-8. Characters that cannot be encoded become `?`."""
    with write_atomically(path) as partial_path:
        partial_path.write_text(text, encoding="utf-8", errors="replace")


def write_json(path: Path, value: Any) -> None:
    """Writes `value` to `path` atomically, as indented JSON."""
    write_text(path, json.dumps(value, indent=1) + "\n")


def read_json(path: Path) -> Any:
    """Returns the parsed content of the JSON file `path`."""
    return json.loads(path.read_bytes())


def compute_fingerprint(value: Any) -> str:
    """Returns a short hexadecimal hash of a JSON-serializable `value`. Stored cache keys depend on this function."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:_FINGERPRINT_LENGTH]
