"""The base class of hub models with a vision transformer and a text transformer, such as X-CLIP and SigLIP."""

import abc
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from tcgl_jax.data_pipelines.sampling.specs import ClipSamplingSpec
from tcgl_jax.encoders.base import DEFAULT_CLIP_COUNT
from tcgl_jax.encoders.pretrained.hub import HubEncoder
from tcgl_jax.encoders.text import LabelScorer
from tcgl_jax.errors import UserError
from tcgl_jax.models.pretrained.text_tower import TextTower
from tcgl_jax.models.pretrained.transformer import TransformerConfig
from tcgl_jax.runtime import devices

_TEXT_BATCH_SIZE = 32
_TOKEN_EMBEDDINGS = "text_model.embeddings.token_embedding.weight"
_POSITION_EMBEDDINGS = "text_model.embeddings.position_embedding.weight"
# Regular expressions that convert a PyTorch tensor name to a Flax parameter path. They apply in order.
_NAME_SUBSTITUTIONS = (
    (r"^(vision_model|text_model|prompts_generator)\.|embeddings\.|encoder\.", ""),
    (r"position_embedding\.weight", "position_embedding"),
    (r"^mit\.", "mit_"),
    (r"^text_projection", "head"),
    (r"mlp\.0", "mlp.fc1"),
    (r"mlp\.3", "mlp.fc2"),
    (r"\.proj\.", ".out_proj."),
    (r"\.(\d+)", r"_\1"),
)


def parse_transformer_config(tower_config: dict[str, Any], dtype: np.dtype, prefix: str = "") -> TransformerConfig:
    """Reads a transformer's hyperparameters.

    Args:
        tower_config: A tower's section of `config.json`.
        dtype: The compute dtype.
        prefix: The prefix of the size keys, if the section describes several transformers.

    Returns:
        The hyperparameters.
    """
    return TransformerConfig(
        width=tower_config[f"{prefix}hidden_size"],
        num_layers=tower_config[f"{prefix}num_hidden_layers"],
        num_heads=tower_config[f"{prefix}num_attention_heads"],
        mlp_width=tower_config[f"{prefix}intermediate_size"],
        dtype=dtype,
        activation=tower_config["hidden_act"],
        epsilon=tower_config.get("layer_norm_eps", 1e-5),
    )


def _convert_tensor(name: str, tensor: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the dotted path and the value of each Flax parameter in one PyTorch tensor."""
    if "in_proj_" in name:  # `torch.nn.MultiheadAttention` concatenates the query, key and value projections.
        for projection, weights in zip("qkv", np.split(tensor, 3), strict=True):
            yield from _convert_tensor(name.replace("in_proj_", f"{projection}_proj."), weights)
        return
    for pattern, replacement in _NAME_SUBSTITUTIONS:
        name = re.sub(pattern, replacement, name)
    if not name.endswith("weight"):
        yield name, tensor
    elif tensor.ndim == 1:
        yield name.removesuffix("weight") + "scale", tensor
    else:
        yield name.removesuffix("weight") + "kernel", tensor.reshape(len(tensor), -1)


@dataclasses.dataclass(frozen=True, eq=False)
class VisionLanguageEncoder(HubEncoder, abc.ABC):
    """A two-tower model, which implements `text.TextEncoder`.

    Each tower's weights are loaded on its first use. Of the token embeddings, only the required rows are ever read.
    """

    @property
    @abc.abstractmethod
    def text_tower(self) -> TextTower:
        """The text tower that `model_config` describes."""

    @abc.abstractmethod
    def tokenize(self, text: str) -> list[int]:
        """Returns the token IDs of `text`, including special tokens, without padding."""

    @abc.abstractmethod
    def create_label_scorer(self, labels: Sequence[str]) -> LabelScorer:
        """Returns a zero-shot classifier over `labels`."""

    @property
    def supports_text(self) -> bool:
        """False after fine-tuning, because video and text embeddings are then no longer aligned."""
        return not self.tuned_params

    @property
    def text_dtype(self) -> np.dtype:
        """The text tower's compute dtype. On a CPU, casting its weights would take longer than running it."""
        return np.dtype("float32") if devices.get_platform() == "cpu" else self.compute_dtype

    @property
    def pretrained_dimensions(self) -> int:
        """The size of the joint embedding space."""
        return self.text_tower.features

    def get_segment_sampling_spec(self, max_segments: int) -> ClipSamplingSpec:
        """Returns the video spec, with more clips than the default if `max_segments` frames require them."""
        frames_per_clip = self.frame_slice.stop - self.frame_slice.start
        return self.get_video_sampling_spec(max(DEFAULT_CLIP_COUNT, max_segments // frames_per_clip))

    def to_segment_features(self, features: np.ndarray, max_segments: int) -> np.ndarray:
        """Converts `features` [clips, frames, D] to [segments, 1, D]. Each is a frame, or a mean of adjacent frames."""
        frame_features = features.reshape(-1, features.shape[-1])
        segments = np.array_split(frame_features, min(max_segments, len(frame_features)))
        return np.stack([segment.mean(0, keepdims=True) for segment in segments])

    def load_params(self, *prefixes: str, dtype: np.dtype | None = None) -> Any:
        """Loads some of the weights onto the default device.

        Args:
            *prefixes: The prefixes of the PyTorch names of the tensors to load.
            dtype: If given, the dtype to cast the kernels of transformer layers to. Everything else is float32.

        Returns:
            A Flax parameter tree.
        """
        names = [name for name in self.weights.tensor_names if name.startswith(prefixes) and "position_ids" not in name]
        params = {}
        for name, tensor in self.weights.read_tensors(names):
            for path, value in _convert_tensor(name, tensor):
                should_cast = dtype is not None and path.endswith("kernel") and "layers_" in path
                params[path] = jax.device_put(value.astype(dtype, copy=False) if should_cast else value)
        return unflatten_dict(params, ".")

    def load_logit_scale(self) -> float:
        """Returns the learned factor from a cosine similarity to a logit."""
        return np.exp(self.load_params("logit_scale")["logit_scale"].item())

    @functools.cached_property
    def _text_params_cache(self) -> dict[tuple[str, ...], Any]:
        """Parameters by their prefixes. The value is None for those that have been used only once."""
        return {}

    def _get_text_params(self, *prefixes: str) -> Any:
        """Caches parameters from their second use. For one query, allocating the whole tower would double the time."""
        params = self._text_params_cache.get(prefixes) or self.load_params(*prefixes)
        self._text_params_cache[prefixes] = params if prefixes in self._text_params_cache else None
        return params

    def _encode_tokens(self, token_ids: Sequence[list[int]]) -> Any:
        """Returns embeddings [texts, D]. It applies one layer at a time, so that only one is traced and compiled."""
        tower = self.text_tower
        padded_length, readout_indices = tower.get_padded_layout([len(ids) for ids in token_ids])
        padded_ids = [ids + [0] * (padded_length - len(ids)) for ids in token_ids]
        unique_ids, inverse_indices = np.unique(padded_ids, return_inverse=True)
        token_embeddings = self.weights.read_rows(_TOKEN_EMBEDDINGS, unique_ids.tolist())[inverse_indices]
        x = token_embeddings + self.weights.read_rows(_POSITION_EMBEDDINGS, range(padded_length))
        for layer_index in range(tower.config.num_layers):
            params = self._get_text_params(f"text_model.encoder.layers.{layer_index}.")
            x = self.apply_module(tower.layer, params.get(f"layers_{layer_index}", {}), x)
        params = self._get_text_params("text_model.final", "text_model.head", "text_projection")
        return self.apply_module(tower.head, params, x, np.array(readout_indices))

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Embeds texts in the space of the video embeddings.

        Args:
            texts: One or more texts, each of at most about 50 words.

        Returns:
            An array [len(texts), D], not normalized.

        Raises:
            UserError: If `texts` is a single string or is empty, or a text is blank or too long.
        """
        if isinstance(texts, str) or not texts or not all(text.strip() for text in texts):
            raise UserError(f"texts must be a list of one or more texts, none of them empty, got {texts!r:.200}.")
        # The round trip replaces lone surrogates, which the tokenizers reject.
        token_ids = [self.tokenize(text.encode(errors="replace").decode()) for text in texts]
        token_count = max(len(ids) for ids in token_ids)
        if token_count > self.text_tower.max_length:
            special_token_count = len(self.tokenize(""))
            raise UserError(
                f"A text may have at most {self.text_tower.max_length - special_token_count} tokens (about 50 words), "
                f"got {token_count - special_token_count}."
            )
        batches = itertools.batched(token_ids, _TEXT_BATCH_SIZE)  # noqa: B911
        return np.concatenate([self._encode_tokens(batch) for batch in batches])
