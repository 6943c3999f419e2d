"""Recovers an index whose database or encoder copy is corrupt. Labels are in a separate file, which is not touched."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from tcgl_jax.encoders.base import Encoder
from tcgl_jax.encoders.loading import EncoderLike, get_encoder_names, load_encoder
from tcgl_jax.encoders.pinning import load_pinned_encoder
from tcgl_jax.errors import UserError
from tcgl_jax.index.database import DATABASE_FILE_NAME, open_database
from tcgl_jax.index.segment_files import CorruptIndexError
from tcgl_jax.utils.files import read_json, write_json
from tcgl_jax.utils.paths import parse_local_or_gcs_path, resolve_path

_log = logging.getLogger(__name__)

_BACKUP_FILE_NAME = "index-settings.json"
# These keys describe the record files, which are useless without the database, so they are not backed up.
_RECORD_LAYOUT_KEYS = ("dimensions", "edition", "parts")


def _list_record_files(directory: Path) -> list[Path]:
    return [*directory.glob("segments-[0-9]*.bin"), *directory.glob("parts-[0-9]*.bin")]


def has_index_files(directory: Path) -> bool:
    """Returns whether `directory` is an index, even one that has lost its database."""
    if (directory / DATABASE_FILE_NAME).is_file() or (directory / _BACKUP_FILE_NAME).is_file():
        return True
    return any(directory.glob("segments-[0-9]*.bin"))


def write_metadata_backup(directory: Path, metadata: dict[str, Any]) -> None:
    """Writes the part of `metadata` that is needed to rebuild the index in `directory` to a JSON file."""
    backup = {key: value for key, value in metadata.items() if key not in _RECORD_LAYOUT_KEYS}
    write_json(directory / _BACKUP_FILE_NAME, backup)


def read_metadata_backup(directory: Path) -> dict[str, Any]:
    """Returns the metadata with which to rebuild the index in `directory`, or `{}` if it has no readable backup."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return dict(read_json(directory / _BACKUP_FILE_NAME))
    return {}


def remove_corrupt_database(directory: Path) -> None:
    """Deletes the database of the index in `directory` if it is corrupt, so that the index is rebuilt."""
    try:
        with open_database(directory) as database:
            database.verify_tables()
    except CorruptIndexError:
        _log.warning("%s is corrupt, so the index is rebuilt. Its labels are kept.", directory / DATABASE_FILE_NAME)
        (directory / DATABASE_FILE_NAME).unlink()


def prepare_rebuild(directory: Path, has_encoder: bool) -> dict[str, Any]:
    """Deletes the record files that remain in an index whose database is empty.

    Args:
        directory: The directory of a new index, or of one that has lost its database.
        has_encoder: Whether the user has named an encoder.

    Returns:
        The metadata from the backup, or `{}` if there is none.

    Raises:
        UserError: If the index had vectors, and neither a backup nor the user names their encoder.
    """
    metadata = read_metadata_backup(directory)
    record_files = _list_record_files(directory)
    if not metadata and not has_encoder and any(path.stat().st_size for path in record_files):
        raise UserError(
            f"{directory} has lost {DATABASE_FILE_NAME}, which named its encoder. To rebuild it, pass --encoder, "
            "and --segment-seconds unless that was 10. Its labels are kept."
        )
    for path in record_files:
        path.unlink()
    return metadata


def resolve_encoder_sources(encoder: EncoderLike) -> list[str]:
    """Returns the names and absolute paths that load `encoder` from any working directory."""
    sources = []
    for name in get_encoder_names(encoder):
        path = parse_local_or_gcs_path(name)
        sources.append(str(resolve_path(path)) if path.exists() else name)
    return sources


def load_or_recover_encoder(directory: Path, metadata: dict[str, Any], dtype: str) -> Encoder:
    """Loads an index's encoder from its copy, or else from the run or file that was copied, if that is unchanged.

    Args:
        directory: The index directory.
        metadata: The index's metadata.
        dtype: The compute dtype.

    Returns:
        The encoder that built the index.

    Raises:
        UserError: If neither the copy nor its source holds that encoder.
    """
    try:
        return load_pinned_encoder(directory, metadata["encoder"], dtype)
    except UserError as error:
        if sources := metadata.get("encoder_sources"):
            with contextlib.suppress(UserError):
                encoder = load_encoder(sources, dtype)
                if encoder.has_identity(metadata["encoder"]["identity"]):
                    return encoder
        raise UserError(f"{error}\nTo repair {directory}, pass the encoder that built it as --encoder.") from error
