"""Pinning: the JSON record by which a run or an index refers to exactly the encoder that it was made with.

A record has the key "identity", and one of:

- "members": the records of an ensemble's members.
- "hub": a registered name or a model directory.
- "file": the relative path of an exported copy.
"""

import os
from pathlib import Path
from typing import Any

from tcgl_jax.encoders.base import Encoder
from tcgl_jax.encoders.ensemble import EnsembleEncoder
from tcgl_jax.encoders.registry import load_from_source
from tcgl_jax.encoders.serialization.encoder_state import read_encoder, write_encoder
from tcgl_jax.encoders.serialization.export_format import has_valid_checksum
from tcgl_jax.errors import UserError
from tcgl_jax.utils.paths import parse_local_or_gcs_path


def pin_encoder(encoder: Encoder, output_directory: Path, record_directory: Path) -> dict[str, Any]:
    """Creates a record that loads exactly `encoder`, even if the run that it came from moves or trains further.

    Args:
        encoder: The encoder.
        output_directory: Where to export an encoder that has no `source`. A corrupt export there is replaced.
        record_directory: Where the caller stores the record. Paths in the record are relative to it.

    Returns:
        The record, for `load_pinned_encoder`.
    """
    identity = encoder.identity
    if encoder.members:
        member_records = [pin_encoder(member, output_directory, record_directory) for member in encoder.members]
        return {"identity": identity, "members": member_records}
    if encoder.source:
        return {"identity": identity, "hub": encoder.source}
    path = output_directory / f"encoder-{identity}.safetensors"
    if not has_valid_checksum(path):
        write_encoder(path, encoder)
    return {"identity": identity, "file": os.path.relpath(path, record_directory)}


def load_pinned_encoder(record_directory: Path, record: dict[str, Any], dtype: str = "auto") -> Encoder:
    """Loads the encoder that a record refers to.

    Args:
        record_directory: The directory that the record was stored in.
        record: The result of `pin_encoder`.
        dtype: The precision in which the encoder is to compute.

    Returns:
        The encoder.

    Raises:
        UserError: If the encoder is missing or corrupt, or no longer has the recorded identity.
    """
    if "members" in record:
        members = [load_pinned_encoder(record_directory, member_record, dtype) for member_record in record["members"]]
        return EnsembleEncoder.from_encoders(members, dtype)
    if "hub" in record:
        return load_from_source(record["hub"], dtype, record["identity"])
    path = parse_local_or_gcs_path(record_directory / record["file"])
    if not path.is_file():
        raise UserError(f"{record_directory} was made with the encoder at {path}, which is no longer there.")
    encoder = read_encoder(path, dtype)
    if not encoder.has_identity(record["identity"]):
        raise UserError(f"The encoder {path} has changed since {record_directory} was made with it.")
    return encoder
