"""SigLIP 2, which embeds single frames, and texts in many languages."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tcgl_jax.data_pipelines.sampling.specs import TiledSamplingSpec, UniformSampler
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.encoders.base import DEFAULT_CLIP_COUNT
from tcgl_jax.encoders.calibration import Calibration, SearchProfile
from tcgl_jax.encoders.network import require_clip_shape
from tcgl_jax.encoders.pretrained.hub import HubEncoder, register_hub_encoder
from tcgl_jax.encoders.pretrained.vision_language import VisionLanguageEncoder, parse_transformer_config
from tcgl_jax.encoders.registry import register_model_type
from tcgl_jax.encoders.text import LabelScorer
from tcgl_jax.errors import UserError
from tcgl_jax.features.segment_features import EncoderOutputs
from tcgl_jax.models.pretrained.siglip import SigLIPImageTower
from tcgl_jax.models.pretrained.text_tower import TextTower
from tcgl_jax.utils.arrays import l2_normalize

# The frames per clip are X-CLIP's, so that an ensemble of the two decodes once. SigLIP uses every second frame.
_DECODED_FRAME_COUNT = 8
# `config.json` omits every key that has its default value in `transformers`.
_DEFAULT_TOWER_CONFIG = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
    "image_size": 224,
    "patch_size": 16,
    "max_position_embeddings": 64,
}
# The model was trained on image captions, so a label is also embedded as a person's action.
_LABEL_PREFIXES = ("", "a person ")


class _Architecture(NamedTuple):
    image_tower: SigLIPImageTower
    text_tower: TextTower
    image_size: int


@dataclasses.dataclass(frozen=True, eq=False)
class SigLipEncoder(VisionLanguageEncoder):
    """A clip is 4 uncropped frames from a window of about 10 seconds. Each frame is embedded independently."""

    REPOSITORY = "google/siglip2-base-patch16-224"
    REVISION = "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2"
    WEIGHTS_DIGEST = "612923381c76ec5a9bed335d1c48827e3f2e506ac31b044b63b2031fadee6a0b"
    TRAINING_DATA = "WebLI's captioned pictures"
    FILES = (*HubEncoder.FILES, "tokenizer.model")
    SEARCH_PROFILE = SearchProfile(
        calibrations={
            "text": Calibration(0.09, 0.012),
            "video": Calibration(0.82, 0.025),
            "example": Calibration(0.82, 0.035),
            "image": Calibration(0.81, 0.025),
        },
        preferred_queries=("text", "image"),
        adapter_weight=0.35,
    )

    @functools.cached_property
    def _architecture(self) -> _Architecture:
        vision_config = _DEFAULT_TOWER_CONFIG | self.model_config["vision_config"]
        text_config = _DEFAULT_TOWER_CONFIG | self.model_config["text_config"]
        image_tower = SigLIPImageTower(
            parse_transformer_config(vision_config, self.compute_dtype), vision_config["patch_size"]
        )
        text_tower = TextTower(
            parse_transformer_config(text_config, self.text_dtype),
            max_length=text_config["max_position_embeddings"],
            features=vision_config["hidden_size"],
            causal=False,
        )
        return _Architecture(image_tower, text_tower, vision_config["image_size"])

    @property
    def tower(self) -> SigLIPImageTower:
        """The image tower."""
        return self._architecture.image_tower

    @property
    def text_tower(self) -> TextTower:
        """The text tower."""
        return self._architecture.text_tower

    @property
    def frame_slice(self) -> slice:
        """The frames of a sampled clip that show the whole tile."""
        return self.get_video_sampling_spec().full_view_slice

    def load_pretrained_params(self, dtype: np.dtype) -> Any:
        """Returns the image tower's parameters, with the transformer's kernels in `dtype`."""
        return self.load_params("vision_model.", dtype=dtype)

    def get_video_sampling_spec(self, max_clips: int = DEFAULT_CLIP_COUNT) -> TiledSamplingSpec:
        """Returns the spec of uniformly spaced frames from each window of about 10 seconds."""
        size = self._architecture.image_size
        return TiledSamplingSpec(FrameFormat(short_side=size), size, UniformSampler(_DECODED_FRAME_COUNT, max_clips))

    def encode(self, clips: np.ndarray) -> EncoderOutputs:
        """Maps uint8 `clips` [B, T, 224, 224, 3], for any T, to "features" [B, T, D]."""
        require_clip_shape(clips, "SigLIP 2", clips.shape[1], self._architecture.image_size)
        return super().encode(clips)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        import sentencepiece  # Its vocabulary file is an eighth of the size of `tokenizer.json`.

        try:
            return sentencepiece.SentencePieceProcessor(model_proto=self.files["tokenizer.model"].read_bytes())
        except RuntimeError as error:
            raise UserError(f"{self.directory / 'tokenizer.model'} is corrupt: {error}") from error

    def tokenize(self, text: str) -> list[int]:
        """Returns the token IDs of `text` in lower case, which the model was trained on, followed by EOS."""
        normalized_text = " ".join(text.lower().split())
        return list(self._tokenizer.encode(normalized_text, add_eos=True))

    def create_label_scorer(self, labels: Sequence[str]) -> LabelScorer:
        """Returns a zero-shot classifier that compares a segment's mean embedding with each label's mean prompt."""
        prompt_embeddings = [
            l2_normalize(self.embed_texts([prefix + label for label in labels])) for prefix in _LABEL_PREFIXES
        ]
        class_weights = self.load_logit_scale() * l2_normalize(np.sum(prompt_embeddings, 0))
        return lambda outputs: class_weights @ l2_normalize(outputs["features"].mean((0, 1)))


register_hub_encoder("siglip2", SigLipEncoder)
register_model_type("siglip", SigLipEncoder.from_directory)
