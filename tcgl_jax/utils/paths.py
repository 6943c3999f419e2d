"""Parsing of user-supplied paths. Only runs and exported encoders may be in Google Cloud Storage (GCS)."""

import contextlib
import os
import posixpath
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from tcgl_jax.errors import UserError

NOT_LOCAL_REASON = "it is a URL, and must be a local path. Copy it to a local disk, or mount it as a directory"

# A single slash also matches, because `pathlib` collapses `gs://` to `gs:/`.
_URL_PATTERN = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]+):(?P<slashes>/+)(?P<location>.*)", re.DOTALL)
_MAX_ERROR_LENGTH = 300


def _to_string(path: object) -> str:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise UserError(f"Expected a path (str or os.PathLike), got a value of type {type(path).__name__}.")
    return text


def _match_url(path: str | Path) -> re.Match[str] | None:
    """Matches `path` as a URL, unless it has a single slash after the scheme and exists locally."""
    url = _URL_PATTERN.fullmatch(_to_string(path))
    if url and url["slashes"] == "/" and os.path.lexists(path):
        return None
    return url


def expand_user_path(path: str | Path) -> Path:
    """Expands a leading `~` in `path` to the home directory, which a shell does not do in `--out=~/x`."""
    return Path(os.path.expanduser(_to_string(path)))


def parse_local_path(path: str | Path) -> Path:
    """Returns `path` as a local `Path`, with `~` expanded.

    Raises:
        UserError: If `path` is not a path, or is a URL, which would otherwise create a directory named after its
            scheme.
    """
    if url := _match_url(path):
        raise UserError(
            f"Cannot use {url['scheme']}://{url['location']}: {NOT_LOCAL_REASON}. "
            "Only runs and exported encoders can be at gs://."
        )
    return expand_user_path(path)


def parse_local_or_gcs_path(path: str | Path) -> Path:
    """Parses a path that may be a `gs://` URL.

    Args:
        path: A local path or a `gs://` URL.

    Returns:
        A local `Path` or, for a `gs://` URL, an `etils.epath.Path`, which has the same methods.

    Raises:
        UserError: If `path` is a URL with another scheme, or if its bucket cannot be read.
    """
    url = _match_url(path)
    if not url or url["scheme"] != "gs":
        return parse_local_path(path)
    if not url["location"]:
        raise UserError(f"Expected a bucket name after gs://, got {str(path)!r}.")
    import fsspec.config
    from etils import epath

    os.environ.setdefault("EPATH_USE_TF", "false")  # Otherwise etils imports TensorFlow for file access.
    # Cached directory listings would hide files that other hosts write.
    fsspec.config.conf.setdefault("gs", {}).setdefault("use_listings_cache", False)
    gcs_path = cast(Path, epath.Path(f"gs://{posixpath.normpath(url['location'])}"))
    with translate_gcs_errors("read", gcs_path):
        gcs_path.is_dir()
    return gcs_path


def is_gcs_path(path: Path) -> bool:
    """Returns whether `path` is in Google Cloud Storage."""
    return str(path).startswith("gs://")


def resolve_path(path: Path) -> Path:
    """Makes a local `path` absolute and resolves its symlinks. Returns a `gs://` path unchanged."""
    return path if is_gcs_path(path) else path.resolve()


@contextlib.contextmanager
def translate_gcs_errors(action: str, gcs_path: Path) -> Iterator[None]:
    """Converts any exception in the block to a `UserError` that suggests a remedy.

    Args:
        action: The operation to name in the message, such as "read" or "write".
        gcs_path: The path that the block accesses.
    """
    try:
        yield
    except Exception as error:  # The client also raises the exceptions of its HTTP and authentication libraries.
        first_line = str(error).partition("\n")[0]
        raise UserError(
            f"Cannot {action} {gcs_path}: {first_line[:_MAX_ERROR_LENGTH] or type(error).__name__}\n"
            "Check that the bucket exists, and that this machine's Google Cloud credentials can access it."
        ) from error


@contextlib.contextmanager
def as_local_file(path: Path) -> Iterator[Path]:
    """Yields `path` if it is local, and otherwise a temporary copy, for libraries that open only local files."""
    if not is_gcs_path(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        with translate_gcs_errors("read", path):
            content = path.read_bytes()
        local_path = Path(temporary_directory, path.name)
        local_path.write_bytes(content)
        yield local_path


def upload_file(local_path: Path, gcs_path: Path) -> None:
    """Copies the file `local_path` to `gcs_path` atomically. Raises `UserError` if the upload fails."""
    with translate_gcs_errors("write", gcs_path):
        gcs_path.write_bytes(local_path.read_bytes())
