"""The base class of encoders whose weights are a model directory in the Hugging Face layout."""

import abc
import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import re
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors as flax_errors
from flax import linen as nn

from tcgl_jax.encoders.base import Encoder
from tcgl_jax.encoders.calibration import SearchProfile
from tcgl_jax.encoders.network import NetworkEncoder, compute_weights_fingerprint
from tcgl_jax.encoders.pretrained.opened_file import OpenedFile
from tcgl_jax.encoders.pretrained.weights_file import WeightsFile
from tcgl_jax.encoders.registry import EncoderCodec, StoredEncoder, load_from_source, register_codec, register_encoder
from tcgl_jax.errors import UserError
from tcgl_jax.features.segment_features import EncoderOutputs
from tcgl_jax.models.pretrained.tower import VisionTower
from tcgl_jax.runtime import mesh
from tcgl_jax.runtime.compilation import get_shared_jit
from tcgl_jax.utils.files import compute_fingerprint

_log = logging.getLogger(__name__)

_WEIGHTS_FILE_NAME = "model.safetensors"


def download_model(repository: str, revision: str, files: tuple[str, ...]) -> Path:
    """Downloads a model into the hub's cache. If its files are already there, the network is not used.

    Args:
        repository: The repository, such as "microsoft/resnet-50".
        revision: The commit hash.
        files: The names of the files to download.

    Returns:
        The model directory.

    Raises:
        UserError: If the download fails.
    """
    import huggingface_hub.constants

    # This is the cache's documented layout. The client's own lookup would first import its HTTP library.
    repository_directory = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    directory = repository_directory / "snapshots" / revision
    if all((directory / name).is_file() for name in files):
        return directory
    _log.info("Downloading %s, once.", repository)
    try:
        return Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=list(files)))
    except Exception as error:  # The hub's client also raises the errors of its HTTP library.
        first_line, _, _ = str(error).partition("\n")
        raise UserError(
            f"Cannot download {repository}: {first_line}\n"
            f"Without a network, put its {', '.join(files)} in a directory and pass that as the encoder."
        ) from error


def _combine_digests(digests: dict[str, str]) -> str:
    return hashlib.sha256("".join(digests.values()).encode()).hexdigest()[:20]


def _apply_at_highest_precision(module: nn.Module, params: Any, *inputs: Any) -> Any:
    # Accelerators would otherwise round float32 operands to 10 bits or fewer.
    with jax.default_matmul_precision("highest"):
        return module.apply({"params": params}, *inputs)


@jax.jit
def _standardize_pixels(clips: jax.Array, mean: jax.Array, std: jax.Array) -> jax.Array:
    return (clips.astype(jnp.float32) / 255 - mean) / std


@dataclasses.dataclass(frozen=True, eq=False)
class HubEncoder(NetworkEncoder, abc.ABC):
    """A pretrained vision tower. Its files are opened at once, and its weights are loaded on first use.

    A subclass sets the class constants, implements the abstract members, and calls `register_hub_encoder`.
    `resnet50.py` is a short example.

    Attributes:
        directory: The model directory.
        pretrained_source: The registered name or directory of the pretrained weights. Fine-tuning clears only `source`.
        capture_block: The index of a block whose input is also output, as "tokens". See `fine_tuning.TowerSplit`.
        tuned_params: Fine-tuned parameters that replace the pretrained ones, by top-level module name.
        files: The open `FILES`, by name. Copies made by `dataclasses.replace` share them.
        weights: The reader of the weights file among them.
        REPOSITORY: The hub repository.
        REVISION: The commit to download.
        WEIGHTS_DIGEST: The SHA-256 of the weights at `REVISION`, so that they need not be hashed.
        TRAINING_DATA: A phrase that names the pretraining data.
        FILES: The names of the required files. Their order is hashed into the identity.
        SEARCH_PROFILE: The profile of the pretrained weights.
    """

    directory: Path
    pretrained_source: str
    capture_block: int | None = None
    tuned_params: Any = dataclasses.field(default=None, repr=False)
    files: dict[str, OpenedFile] = dataclasses.field(default_factory=dict, repr=False)
    weights: WeightsFile = dataclasses.field(default=cast(WeightsFile, None), repr=False)

    REPOSITORY: ClassVar[str]
    REVISION: ClassVar[str]
    WEIGHTS_DIGEST: ClassVar[str]
    TRAINING_DATA: ClassVar[str]
    FILES: ClassVar[tuple[str, ...]] = ("config.json", "preprocessor_config.json", _WEIGHTS_FILE_NAME)
    SEARCH_PROFILE: ClassVar[SearchProfile] = SearchProfile()

    @classmethod
    def from_hub(cls, name: str, dtype: str) -> Self:
        """Returns the encoder at `REVISION`, which is registered as `name`. It is downloaded if necessary."""
        return cls(download_model(cls.REPOSITORY, cls.REVISION, cls.FILES), name, source=name, dtype=dtype)

    @classmethod
    def from_directory(cls, directory: Path, dtype: str) -> Self:
        """Returns the encoder in the model directory at the absolute path `directory`."""
        return cls(directory, str(directory), source=str(directory), dtype=dtype)

    def __post_init__(self) -> None:
        if not self.files:
            self._open_files()
        try:
            _ = self._pixel_statistics, self.tower  # Parsing both configs now reports an invalid one at load time.
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"The config in {self.directory} is not that of {self.REPOSITORY}: {error!r}") from error

    def _open_files(self) -> None:
        if missing_names := [name for name in self.FILES if not (self.directory / name).is_file()]:
            raise UserError(f"{self.directory} lacks {' and '.join(missing_names)}.")
        known_digest = self.WEIGHTS_DIGEST if self.is_pinned_revision else ""
        weights = WeightsFile(self.directory / _WEIGHTS_FILE_NAME, known_digest)
        files = {
            name: weights.file if name == _WEIGHTS_FILE_NAME else OpenedFile(self.directory / name)
            for name in self.FILES
        }
        object.__setattr__(self, "files", files)
        object.__setattr__(self, "weights", weights)

    @property
    @abc.abstractmethod
    def tower(self) -> VisionTower:
        """The vision tower that `model_config` describes."""

    @property
    @abc.abstractmethod
    def pretrained_dimensions(self) -> int:
        """The length of an embedding before any fine-tuning."""

    @abc.abstractmethod
    def load_pretrained_params(self, dtype: np.dtype) -> Any:
        """Returns the tower's parameters. Those that it would cast to the compute dtype `dtype` may be cast already."""

    @functools.cached_property
    def model_config(self) -> dict[str, Any]:
        """The content of `config.json`."""
        return dict(json.loads(self.files["config.json"].read_bytes()))

    @functools.cached_property
    def _pixel_statistics(self) -> np.ndarray:
        config = json.loads(self.files["preprocessor_config.json"].read_bytes())
        return np.array([config["image_mean"], config["image_std"]], np.float32)

    @property
    def is_pinned_revision(self) -> bool:
        """Whether `directory` is the hub cache's snapshot of `REVISION`, whose files never change."""
        return self.directory.name == self.REVISION

    @property
    def _is_unmodified(self) -> bool:
        return self.capture_block is None and not self.tuned_params

    @property
    def _network(self) -> VisionTower:
        return self.tower.clone(capture_block=self.capture_block, append_motion_features=not self._is_unmodified)

    @functools.cached_property
    def _device_params(self) -> Any:
        params = self.load_pretrained_params(self.compute_dtype) | (self.tuned_params or {})
        return mesh.replicate_on_local_devices(params)

    @functools.cached_property
    def output_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes of `encode`'s outputs for a batch of one clip."""
        spec = self.get_video_sampling_spec()
        frame_count = (self.frame_slice.stop or spec.sampler.frame_count) - (self.frame_slice.start or 0)
        pixels = jax.ShapeDtypeStruct((1, frame_count, spec.crop_size, spec.crop_size, 3), np.float32)
        output_shapes, _ = jax.eval_shape(self._network.init_with_output, jax.random.key(0), pixels)
        return output_shapes

    @property
    def dimensions(self) -> int:
        """The length of an embedding. Fine-tuning appends motion features."""
        return self.pretrained_dimensions if self._is_unmodified else int(self.output_shapes["features"].shape[-1])

    @property
    def training_data_description(self) -> str:
        """A phrase that names the training data. That of a user's model directory is unknown."""
        description = self.TRAINING_DATA
        if self.pretrained_source == str(self.directory):
            description = f"whatever {self.directory.name} was trained on"
        return f"{description}; then its run's videos, with labels" if self.tuned_params else description

    @property
    def search_profile(self) -> SearchProfile:
        """`SEARCH_PROFILE`, without its calibrations after fine-tuning."""
        return dataclasses.replace(self.SEARCH_PROFILE, calibrations={}) if self.tuned_params else self.SEARCH_PROFILE

    @functools.cached_property
    def _file_digests(self) -> dict[str, str]:
        return {name: self.files[name].get_digest() for name in self.FILES}

    @functools.cached_property
    def _tuned_params_fingerprint(self) -> str:
        return compute_weights_fingerprint(self.tuned_params)

    @property
    def identity(self) -> str:
        """A hash of the model's files, `capture_block` and `tuned_params`."""
        files_digest = _combine_digests(self._file_digests)
        if self._is_unmodified:
            return files_digest
        return compute_fingerprint([files_digest, self.capture_block, self._tuned_params_fingerprint])

    @functools.cached_property
    def _blob_name_identities(self) -> list[str]:
        blob_names = {name: (self.directory / name).resolve().name for name in self.FILES}
        digest_overrides = [{name: blob for name, blob in blob_names.items() if re.fullmatch("[0-9a-f]{64}", blob)}]
        with contextlib.suppress(ImportError):  # The hub's client installs it only on common CPU architectures.
            import hf_xet

            (xet_file,) = hf_xet.hash_files([str(self.directory / _WEIGHTS_FILE_NAME)])
            digest_overrides.append({_WEIGHTS_FILE_NAME: xet_file.hash})
        return [_combine_digests(self._file_digests | overrides) for overrides in digest_overrides]

    @property
    def legacy_identities(self) -> list[str]:
        """The identities that used a large file's blob name in the hub's cache as its digest.

        After a download through Xet, that name is a Xet hash rather than a SHA-256.
        """
        return self._blob_name_identities if self._is_unmodified else []

    def encode(self, clips: np.ndarray) -> EncoderOutputs:
        """Maps uint8 `clips` [B, T, H, W, 3] to "features" [B, T, D] and the tower's other outputs."""
        pixels = _standardize_pixels(clips, *self._pixel_statistics)
        return dict(self.apply_module(self._network, self._device_params, pixels))

    def apply_module(self, module: nn.Module, params: Any, *inputs: Any) -> Any:
        """Returns the output of `module` with `params` on `inputs`, jitted and at the highest matmul precision.

        Raises:
            UserError: If `params` do not fit `module`.
        """
        try:
            return get_shared_jit(_apply_at_highest_precision, static_arg_count=1)(module, params, *inputs)
        except flax_errors.FlaxError as error:
            reason, _, _ = str(error).partition(" (http")  # Flax appends a link to its documentation.
            raise UserError(f"The weights in {self.directory} do not fit the network: {reason}") from error

    def with_tuned_params(self, params: Any) -> Self:
        """Returns a copy in which `params` replace the top-level modules of the same names."""
        return dataclasses.replace(self, tuned_params=(self.tuned_params or {}) | params, source="")


def register_hub_encoder(name: str, encoder_class: type[HubEncoder], is_repository_default: bool = True) -> None:
    """Registers a hub encoder.

    Args:
        name: The name for `load_encoder` and `--encoder`.
        encoder_class: The class, which defines the repository and its revision.
        is_repository_default: Whether the repository's name is an alias of `name`.
    """
    aliases = [encoder_class.REPOSITORY] if is_repository_default else []
    register_encoder(name, functools.partial(encoder_class.from_hub, name), aliases)


def snapshot_local_models(encoder: Encoder) -> None:
    """Makes `encoder` independent of later writes to the local model directories that it is built on."""
    for child in encoder.children:
        snapshot_local_models(child)
    if isinstance(encoder, HubEncoder) and not encoder.is_pinned_revision:
        for file in encoder.files.values():
            try:
                file.create_snapshot()
            except OSError as error:
                _log.warning("Cannot copy %s to a temporary file (%s). Do not overwrite it.", file.path, error.strerror)


def _serialize_hub_encoder(encoder: HubEncoder) -> tuple[dict[str, Any], dict[str, Any]]:
    """Stores only the fine-tuned parameters, and a reference to the pretrained weights."""
    pretrained_identity = dataclasses.replace(encoder, capture_block=None, tuned_params=None).identity
    return {"params": encoder.tuned_params or {}}, {"hub": encoder.pretrained_source, "identity": pretrained_identity}


def _deserialize_hub_encoder(stored: StoredEncoder) -> Encoder:
    encoder = load_from_source(stored.metadata["hub"], stored.dtype, stored.metadata["identity"])
    tuned_params = stored.variables.get("params")
    return cast(HubEncoder, encoder).with_tuned_params(tuned_params) if tuned_params else encoder


register_codec(EncoderCodec("hub", HubEncoder, _serialize_hub_encoder, _deserialize_hub_encoder))
