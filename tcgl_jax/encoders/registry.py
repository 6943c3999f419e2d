"""The encoder registry: how an encoder is loaded by name, from a model directory, and from its stored form.

Every module of `encoders` and `encoders.pretrained` is imported at the first lookup, and registers its own entries.
Stored files contain only keys of these tables, so loading one never imports or runs code that it names.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tcgl_jax.encoders.base import Encoder
from tcgl_jax.errors import UserError
from tcgl_jax.utils.files import read_json
from tcgl_jax.utils.paths import parse_local_path
from tcgl_jax.utils.registry import Registry


class StoredEncoder(NamedTuple):
    """The input from which a codec restores an encoder.

    Attributes:
        variables: The encoder's own variable collections, as `EncoderCodec.serialize` returned them.
        metadata: Its JSON metadata.
        children: The encoders that it is built on, already restored.
        dtype: The precision in which it is to compute.
    """

    variables: dict[str, Any]
    metadata: dict[str, Any]
    children: list[Encoder]
    dtype: str


@dataclasses.dataclass(frozen=True)
class EncoderCodec:
    """How one kind of encoder is stored in checkpoints and exports.

    A codec handles only the encoder's own state. `serialization.encoder_state` handles `children` and the fields of
    the base class.

    Attributes:
        kind: The value of "kind" in the stored metadata.
        encoder_class: The class that it stores. It also stores subclasses that have no codec of their own.
        serialize: Maps an encoder to its variable collections, which include "params", and its JSON metadata.
        deserialize: The inverse of `serialize`.
        get_shapes: Maps metadata to the expected shapes of the variables and the embedding's length, for validation.
        marker_key: For a kind whose metadata has no "kind", the key whose presence identifies it.
    """

    kind: str
    encoder_class: type
    serialize: Callable[[Any], tuple[dict[str, Any], dict[str, Any]]]
    deserialize: Callable[[StoredEncoder], Encoder]
    get_shapes: Callable[[dict[str, Any]], tuple[Any, int]] | None = None
    marker_key: str = ""


class _NamedEncoder(NamedTuple):
    factory: Callable[..., Encoder]
    aliases: tuple[str, ...]


_NAMED_ENCODERS = Registry[_NamedEncoder]("encoder", "tcgl_jax.encoders.pretrained")
_MODEL_TYPES = Registry[Callable[[Path, str], Encoder]]("model_type", "tcgl_jax.encoders.pretrained")
_CODECS = Registry[EncoderCodec]("kind", "tcgl_jax.encoders")


def _get_entries[T](registry: Registry[T]) -> dict[str, T]:
    """Returns the entries of `registry`, after importing both packages, since either may add to any registry."""
    _NAMED_ENCODERS.get_entries()
    _CODECS.get_entries()
    return registry.get_entries()


def register_encoder(name: str, factory: Callable[..., Encoder], aliases: Sequence[str] = ()) -> None:
    """Makes an encoder available as `load_encoder(name)` and `--encoder NAME`.

    Indexes, runs and exports store its name and its identity, so the process that opens them must register it too.

    Args:
        name: The name. It cannot contain "+", which joins an ensemble. Registering it again replaces the entry.
        factory: Called as `factory(dtype=dtype)` to create the encoder. An `Encoder` subclass without required fields
            is such a factory.
        aliases: Other names that `load_encoder` accepts. It matches names and aliases in any letter case.

    Raises:
        UserError: If `name` is invalid, or is that of a built-in encoder.
    """
    if not name or "+" in name:
        raise UserError(f"name must be non-empty and must not contain '+', got {name!r}.")
    _NAMED_ENCODERS.register(name, _NamedEncoder(factory, tuple(aliases)))


def register_model_type(model_type: str, factory: Callable[[Path, str], Encoder]) -> None:
    """Registers `factory(directory, dtype)` for model directories whose `config.json` has this `model_type`."""
    _MODEL_TYPES.register(model_type, factory)


def register_codec(codec: EncoderCodec) -> None:
    """Registers how an encoder class is stored by value. An encoder without a codec is stored by name."""
    _CODECS.register(codec.kind, codec)


def get_registered_encoder_names() -> list[str]:
    """Returns the names of all registered encoders, in alphabetical order."""
    return list(_get_entries(_NAMED_ENCODERS))


def resolve_encoder_name(name_or_alias: str) -> str | None:
    """Returns the registered name that `name_or_alias` matches in any letter case, or None."""
    for name, entry in _get_entries(_NAMED_ENCODERS).items():
        if any(name_or_alias.casefold() == candidate.casefold() for candidate in (name, *entry.aliases)):
            return name
    return None


def read_model_type(directory: Path) -> str | None:
    """Returns `model_type` from the `config.json` in `directory`, or None if it is not a model directory."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return str(read_json(directory / "config.json")["model_type"])
    return None


def load_model_directory(source: str, dtype: str) -> Encoder:
    """Loads the model in the local directory `source`, which has the Hugging Face layout.

    Raises:
        UserError: If `source` is not a model directory, or its model type is not registered.
    """
    directory = parse_local_path(source).resolve()
    model_type = read_model_type(directory)
    if not model_type:
        raise UserError(f"This was made with the encoder {source}, which is not registered or is no longer there.")
    factories = _get_entries(_MODEL_TYPES)
    if model_type not in factories:
        raise UserError(f"{source} holds a {model_type} model. model_type must be one of {', '.join(factories)}.")
    return factories[model_type](directory, dtype)


def load_from_source(source: str, dtype: str, expected_identity: str = "") -> Encoder:
    """Loads the encoder that a value of `Encoder.source` refers to.

    Args:
        source: A registered name, or a model directory.
        dtype: The precision in which the encoder is to compute.
        expected_identity: If not empty, the identity that the encoder must have.

    Returns:
        The encoder.

    Raises:
        UserError: If `source` does not exist, or the encoder does not have `expected_identity`.
    """
    if entry := _get_entries(_NAMED_ENCODERS).get(source):
        encoder = entry.factory(dtype=dtype)
        if not encoder.source and get_codec_for_encoder(encoder) is _NAME_CODEC:
            encoder = dataclasses.replace(encoder, source=source)
    else:
        encoder = load_model_directory(source, dtype)
    if expected_identity and not encoder.has_identity(expected_identity):
        raise UserError(f"The encoder {source} has changed since this was made with it.")
    return encoder


def get_codec_for_encoder(encoder: Encoder) -> EncoderCodec:
    """Returns the codec of `encoder`'s class, or of its nearest base class that has one."""
    codecs_by_class = {codec.encoder_class: codec for codec in _get_entries(_CODECS).values()}
    return next(codecs_by_class[cls] for cls in type(encoder).__mro__ if cls in codecs_by_class)


def get_codec_for_metadata(metadata: dict[str, Any]) -> EncoderCodec:
    """Returns the codec that wrote `metadata`.

    Raises:
        UserError: If it names a kind that is not registered.
        ValueError: If it does not describe an encoder.
    """
    codecs = _get_entries(_CODECS)
    if "kind" in metadata:
        return _CODECS.get_entry(metadata["kind"])
    for codec in codecs.values():
        if codec.marker_key and codec.marker_key in metadata:
            return codec
    raise ValueError(f"metadata does not describe an encoder. Its keys are {sorted(metadata)}.")


def _serialize_name(encoder: Encoder) -> tuple[dict[str, Any], dict[str, Any]]:
    if not encoder.source:
        raise UserError(
            f"An encoder of class {type(encoder).__name__} cannot be stored without a name. "
            "Call register_encoder(name, factory), and get the encoder from load_encoder(name)."
        )
    return {"params": {}}, {"name": encoder.source, "identity": encoder.identity}


def _deserialize_name(stored: StoredEncoder) -> Encoder:
    return load_from_source(stored.metadata["name"], stored.dtype, stored.metadata["identity"])


_NAME_CODEC = EncoderCodec("named", Encoder, _serialize_name, _deserialize_name)
register_codec(_NAME_CODEC)
