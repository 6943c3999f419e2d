"""Checks that an update uses the encoder, segment length and directory with which an index was built."""

import os
from pathlib import Path
from typing import Any

from tcgl_jax.encoders.base import Encoder
from tcgl_jax.errors import UserError
from tcgl_jax.index.recovery import load_or_recover_encoder
from tcgl_jax.index.video_rows import VideoRow


def resolve_index_encoder(
    directory: Path, metadata: dict[str, Any], encoder: Encoder | None, segment_seconds: float | None
) -> Encoder:
    """Returns the encoder with which to update an existing index.

    Args:
        directory: The index directory.
        metadata: The index's metadata.
        encoder: The encoder that the user passed, if any.
        segment_seconds: The segment length that the user passed, if any.

    Returns:
        The index's encoder with the index's dtype, which may differ from this device's default.

    Raises:
        UserError: If `encoder`, its dtype or `segment_seconds` differs from the index's.
    """
    dtype = metadata.get("dtype", encoder.dtype if encoder else "auto")
    conflicts = []
    if encoder and not encoder.has_identity(metadata["encoder"]["identity"]):
        conflicts.append("another encoder")
    if encoder and encoder.dtype not in ("auto", dtype):
        conflicts.append(f"vectors computed in {dtype} (got dtype={encoder.dtype})")
    if segment_seconds not in (None, metadata["segment_seconds"]):
        conflicts.append(f"segments of {metadata['segment_seconds']:g} s (got segment_seconds={segment_seconds})")
    if conflicts:
        raise UserError(f"{directory} was made with {' and '.join(conflicts)}. Use the same, or name a new index.")

    if encoder is None:
        return load_or_recover_encoder(directory, metadata, dtype)
    return encoder if dtype in (encoder.dtype, encoder.compute_dtype.name) else encoder.with_dtype(dtype)


def list_indexed_roots(metadata: dict[str, Any]) -> list[str]:
    """Returns the current path of the indexed directory, followed by the paths that it had before it was moved."""
    return [metadata["root"], *metadata.get("earlier_roots", ())]


def validate_video_root(
    directory: Path, metadata: dict[str, Any], root: Path, rows: list[VideoRow], has_indexed_file: bool
) -> None:
    """Checks that `root` is the indexed directory, either at a path that it has had before or after a move.

    Args:
        directory: The index directory.
        metadata: The index's metadata.
        root: The directory of videos that the user passed.
        rows: The rows of the index.
        has_indexed_file: Whether any file under `root` has the content of one of `rows`.

    Raises:
        UserError: If `root` is a new path, and either the videos are still at the old path or `root` has none of them.
    """
    if not rows or str(root) in list_indexed_roots(metadata):
        return
    message = f"{directory} was made with the directory {metadata['root']}"
    if any(row.path is not None and os.path.exists(Path(metadata["root"], row.path)) for row in rows):
        raise UserError(f"{message}, got {root}. Use the same, or name a new index.")
    if not has_indexed_file:
        raise UserError(f"{message}, and {root} has none of its videos. Name a new index.")
