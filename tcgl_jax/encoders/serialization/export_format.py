"""The export format: a safetensors file whose header holds JSON metadata with a format version and a checksum."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from tcgl_jax.errors import UserError
from tcgl_jax.utils.arrays import compute_checksum
from tcgl_jax.utils.files import write_atomically
from tcgl_jax.utils.paths import as_local_file

FORMAT_VERSION = 1
_HEADER_KEY = "tcgl_jax"
# A key of the metadata. The earliest files of format 1 do not have it.
_CHECKSUM_KEY = "crc32"
_MAX_REPORTED_MISMATCHES = 5


def require_matching_shapes(source: Path, actual: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """Verifies that two flat dicts of arrays have the same names, each with the same shape.

    Args:
        source: The file that `actual` came from, for the error message.
        actual: The arrays in that file.
        expected: The arrays or `jax.ShapeDtypeStruct`s that the network requires.

    Raises:
        UserError: If they differ. The message lists the first mismatches.
    """
    mismatches = [f"{name} is missing" for name in expected if name not in actual]
    mismatches += [f"{name} is unexpected" for name in actual if name not in expected]
    mismatches += [
        f"{name} is {list(actual[name].shape)}, not {list(array.shape)}"
        for name, array in expected.items()
        if name in actual and tuple(actual[name].shape) != array.shape
    ]
    if len(mismatches) > _MAX_REPORTED_MISMATCHES:
        mismatches[_MAX_REPORTED_MISMATCHES:] = [f"and {len(mismatches) - _MAX_REPORTED_MISMATCHES} more"]
    if mismatches:
        raise UserError(f"The weights in {source} do not fit the network: {'; '.join(mismatches)}.")


def write_export(path: Path, arrays: dict[str, Any], metadata: dict[str, Any]) -> None:
    """Writes a nested dict of `arrays` and the JSON object `metadata` to `path`, atomically."""
    tensors = {name: np.asarray(array, order="C") for name, array in flatten_dict(arrays, sep="/").items()}
    metadata = {"format_version": FORMAT_VERSION, **metadata, _CHECKSUM_KEY: compute_checksum(tensors)}
    header = {_HEADER_KEY: json.dumps(metadata)}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.numpy.save(tensors, header))


def read_export(
    path: Path, get_expected_shapes: Callable[[dict[str, Any]], Any] | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Reads and verifies a file that `write_export` wrote.

    Args:
        path: The file, local or gs://.
        get_expected_shapes: Maps an encoder's metadata to the shapes of its arrays, or to None if they are unknown.

    Returns:
        The nested dict of arrays, and the metadata.

    Raises:
        UserError: If the file is corrupt, has a newer format, or does not have the expected shapes.
    """
    try:
        with as_local_file(path) as local_path, safetensors.safe_open(local_path, "numpy") as file:
            metadata = json.loads((file.metadata() or {})[_HEADER_KEY])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, KeyError, ValueError):
        raise UserError(
            f"{path} is corrupt or was not exported by tcgl_jax. For a PyTorch file, use `tcgl import`."
        ) from None
    if metadata.get("format_version") != FORMAT_VERSION:
        raise UserError(f"{path} was written in a newer format. Upgrade tcgl_jax to open it.")
    if get_expected_shapes:
        try:
            expected_shapes = get_expected_shapes(metadata)
        except (KeyError, TypeError, ValueError):
            raise UserError(
                f"{path} does not hold an encoder. If it is part of a run, pass the run's directory."
            ) from None
        if expected_shapes:
            require_matching_shapes(path, tensors, flatten_dict(expected_shapes, sep="/"))
    if _CHECKSUM_KEY in metadata and metadata[_CHECKSUM_KEY] != compute_checksum(tensors):
        raise UserError(f"{path} is corrupt: its arrays do not match their checksum.")
    return unflatten_dict(tensors, sep="/"), metadata


def has_valid_checksum(path: Path) -> bool:
    """Returns whether `path` exists, has a checksum, and matches it."""
    try:
        if not path.exists():
            return False
        _, metadata = read_export(path)
    except UserError:
        return False
    return _CHECKSUM_KEY in metadata
