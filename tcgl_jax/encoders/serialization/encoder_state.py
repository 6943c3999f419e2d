"""Converting an encoder to and from a pytree of arrays and JSON metadata, which checkpoints and exports share.

The arrays have the layout of a task's model: `COLLECTION/backbone/...` for the encoder's own variables, `params/head`
for its classifier, and `inner/INDEX/...` for its children. Each kind's own state is handled by its `EncoderCodec`.
"""

import dataclasses
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np

from tcgl_jax.encoders.backbone import BackboneEncoder
from tcgl_jax.encoders.base import Encoder
from tcgl_jax.encoders.registry import StoredEncoder, get_codec_for_encoder, get_codec_for_metadata
from tcgl_jax.encoders.serialization.export_format import read_export, write_export

_CHILDREN_KEY = "inner"


def _nest_variables(variables: dict[str, Any]) -> dict[str, Any]:
    return {collection: {"backbone": tree} for collection, tree in variables.items()}


def serialize_encoder(encoder: Encoder) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the arrays and the JSON metadata of `encoder` and, recursively, of its children.

    Raises:
        UserError: If an encoder has neither a codec nor a registered name.
    """
    codec = get_codec_for_encoder(encoder)
    variables, metadata = codec.serialize(encoder)
    arrays = _nest_variables(variables)
    if not codec.marker_key:
        metadata = {"kind": codec.kind} | metadata
    for child_index, child in enumerate(encoder.children):
        child_arrays, child_metadata = serialize_encoder(child)
        arrays.setdefault(_CHILDREN_KEY, {})[str(child_index)] = child_arrays
        metadata.setdefault(_CHILDREN_KEY, []).append(child_metadata)
    if encoder.head:
        arrays["params"]["head"] = encoder.head
    video_ids = None if encoder.training_video_ids is None else sorted(encoder.training_video_ids)
    return arrays, metadata | {"seen_videos": video_ids, "classes": list(encoder.classes)}


def restore_common_fields(arrays: dict[str, Any], metadata: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Returns the stored fields of the `Encoder` base class, and `dtype`, as keyword arguments."""
    video_ids = metadata["seen_videos"]
    return {
        "dtype": dtype,
        "training_video_ids": None if video_ids is None else frozenset(video_ids),
        "classes": tuple(metadata["classes"]),
        "head": jax.device_get(arrays.get("params", {}).get("head", {})),
    }


def deserialize_encoder(arrays: dict[str, Any], metadata: dict[str, Any], dtype: str) -> Encoder:
    """Inverts `serialize_encoder`.

    Args:
        arrays: The stored arrays. Others, such as the heads of a pretraining model, are ignored.
        metadata: The stored metadata.
        dtype: The precision in which the encoder is to compute.

    Returns:
        The encoder, with its arrays in host memory.
    """
    children = []
    for child_index, child_metadata in enumerate(metadata.get(_CHILDREN_KEY, ())):
        child_arrays = arrays.get(_CHILDREN_KEY, {}).get(str(child_index), {})  # An export omits empty subtrees.
        children.append(deserialize_encoder(child_arrays, child_metadata, dtype))
    variables = {collection: tree["backbone"] for collection, tree in arrays.items() if "backbone" in tree}
    stored = StoredEncoder(jax.device_get(variables), metadata, children, dtype)
    encoder = get_codec_for_metadata(metadata).deserialize(stored)
    return dataclasses.replace(encoder, **restore_common_fields(arrays, metadata, dtype))


def deserialize_backbone(arrays: dict[str, Any], metadata: dict[str, Any], dtype: str) -> BackboneEncoder:
    """Returns the encoder in the variables and checkpoint metadata of a task that trains a backbone."""
    return cast(BackboneEncoder, deserialize_encoder(arrays, metadata, dtype))


def get_head_shapes(feature_count: int, class_count: int) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the shapes of a linear classifier's "kernel" and "bias"."""
    return {
        "kernel": jax.ShapeDtypeStruct((feature_count, class_count), np.float32),
        "bias": jax.ShapeDtypeStruct((class_count,), np.float32),
    }


def get_expected_shapes(metadata: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the shapes of the arrays that `metadata` describes, or None if its codec does not declare them."""
    codec = get_codec_for_metadata(metadata)
    if not codec.get_shapes:
        return None
    variable_shapes, dimensions = codec.get_shapes(metadata)
    shapes = _nest_variables(variable_shapes)
    if metadata["classes"]:
        shapes["params"]["head"] = get_head_shapes(dimensions, len(metadata["classes"]))
    return shapes


def write_encoder(path: Path, encoder: Encoder) -> None:
    """Exports `encoder` to the file `path`, atomically."""
    write_export(path, *serialize_encoder(encoder))


def read_encoder(path: Path, dtype: str) -> Encoder:
    """Loads the encoder in the exported file `path`, to compute in `dtype`.

    Raises:
        UserError: If the file is corrupt, or holds something other than an encoder.
    """
    arrays, metadata = read_export(path, get_expected_shapes)
    return deserialize_encoder(arrays, metadata, dtype)
