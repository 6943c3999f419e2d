"""Loading an encoder from a name, a model directory, an exported file or a run, and exporting it."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from tcgl_jax.config.keys import DTYPES
from tcgl_jax.encoders.base import Encoder
from tcgl_jax.encoders.ensemble import EnsembleEncoder
from tcgl_jax.encoders.pinning import pin_encoder
from tcgl_jax.encoders.registry import load_from_source, load_model_directory, read_model_type, resolve_encoder_name
from tcgl_jax.encoders.run_loading import load_run_encoder
from tcgl_jax.encoders.serialization.encoder_state import read_encoder, write_encoder
from tcgl_jax.errors import UserError
from tcgl_jax.utils.files import validate_output_path
from tcgl_jax.utils.paths import parse_local_or_gcs_path

EncoderLike = str | Path | Encoder | Sequence[str | Path | Encoder]


def load_encoder(source: EncoderLike, dtype: str = "auto") -> Encoder:
    """Loads an encoder.

    Args:
        source: A registered name such as "siglip2", a directory with a model in the Hugging Face layout, an exported
            file, or a run directory, which gives its best checkpoint. A list of these, or a string that joins them
            with "+", gives their ensemble. An `Encoder` is returned unchanged.
        dtype: "float32", "bfloat16", "float16", or "auto" for the device's fastest.

    Returns:
        The encoder.

    Raises:
        UserError: If `dtype` is invalid, or `source` is missing or corrupt.
    """
    if isinstance(source, Encoder):
        return source
    if dtype not in DTYPES:
        raise UserError(f"dtype must be one of {', '.join(DTYPES)}, got {dtype!r}.")
    if isinstance(source, list | tuple) and source:
        encoders = [load_encoder(member, dtype) for member in source]
        return EnsembleEncoder.from_encoders(encoders, dtype) if len(encoders) > 1 else encoders[0]

    path = parse_local_or_gcs_path(cast(str, source))
    if "+" in str(source) and not path.exists():
        return load_encoder(str(source).split("+"), dtype)
    if path.is_file():
        return read_encoder(path, dtype)
    if read_model_type(path):
        return load_model_directory(str(path), dtype)
    name = resolve_encoder_name(str(source))
    if name and not (path / "config.json").exists():  # A run directory takes precedence over a name.
        return load_from_source(name, dtype)
    return load_run_encoder(path, dtype)


def get_encoder_names(source: EncoderLike, export_directory: Path | None = None) -> list[str]:
    """Returns the name or path of each member of `source`, from which `load_encoder` loads it again.

    Args:
        source: Anything that `load_encoder` accepts.
        export_directory: Where to export an `Encoder` that has no name. If it is None, such an encoder is omitted.
    """
    if isinstance(source, list | tuple):
        return [name for member in source for name in get_encoder_names(member, export_directory)]
    if not isinstance(source, Encoder):
        return [str(source)] if parse_local_or_gcs_path(cast(str, source)).exists() else str(source).split("+")
    if source.members:
        return get_encoder_names(source.members, export_directory)
    if source.source:
        return [source.source]
    if export_directory is None:
        return []
    record = pin_encoder(source, export_directory, export_directory)
    return [str(export_directory / record["file"])]


def export_encoder(encoder: Encoder | str | Path, out: str | Path) -> None:
    """Writes an encoder as one file that `load_encoder` opens. Pretrained weights are stored by name, not copied.

    Args:
        encoder: An encoder, or a source for `load_encoder`, such as a run directory.
        out: The output path, local or gs://. It must end in ".safetensors".

    Raises:
        UserError: If `encoder` cannot be loaded, or `out` cannot be written.
    """
    output_path = validate_output_path(out, ".safetensors", allow_remote=True)
    write_encoder(output_path, load_encoder(encoder))
