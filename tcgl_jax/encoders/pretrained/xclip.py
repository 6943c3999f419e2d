"""X-CLIP, which embeds videos, and texts in English."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from tcgl_jax.data_pipelines.sampling.specs import ClipSamplingSpec, TiledSamplingSpec, UniformSampler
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
from tcgl_jax.models.pretrained.text_tower import TextTower
from tcgl_jax.models.pretrained.transformer import TransformerConfig
from tcgl_jax.models.pretrained.xclip import PromptGenerator, XCLIPVideoTower
from tcgl_jax.utils.arrays import l2_normalize
from tcgl_jax.utils.files import compute_fingerprint

_VIDEO_CALIBRATION = Calibration(0.55, 0.055)


class _Architecture(NamedTuple):
    video_tower: XCLIPVideoTower
    text_tower: TextTower
    prompt_generator: PromptGenerator
    frame_count: int
    image_size: int


@dataclasses.dataclass(frozen=True, eq=False)
class XClipEncoder(VisionLanguageEncoder):
    """A clip is the center crops of 8 frames from a window of about 10 seconds."""

    REPOSITORY = "microsoft/xclip-base-patch32"
    REVISION = "a2e27a78a2b5d802e894b8a1ef14f3a8ce490963"
    WEIGHTS_DIGEST = "abf286e8cdd0612761c3e42d3a55eca998382dfa67a04a0f3fdcdfa4f150cdbb"
    TRAINING_DATA = "CLIP's captioned pictures, then Kinetics-400 with its labels"
    FILES = (*HubEncoder.FILES, "tokenizer.json")
    SEARCH_PROFILE = SearchProfile({"example": _VIDEO_CALIBRATION}, adapter_weight=1.0, has_reliable_neighbors=True)
    _SAMPLING_SPEC_CLASS: ClassVar[type[ClipSamplingSpec]] = ClipSamplingSpec

    @functools.cached_property
    def _architecture(self) -> _Architecture:
        config = self.model_config
        vision_config = config["vision_config"]
        text_config = config["text_config"]
        embedding_size = config["projection_dim"]
        video_tower = XCLIPVideoTower(
            frame_config=parse_transformer_config(vision_config, self.compute_dtype),
            integration_config=parse_transformer_config(vision_config, self.compute_dtype, prefix="mit_"),
            patch_size=vision_config["patch_size"],
        )
        text_tower = TextTower(
            parse_transformer_config(text_config, self.text_dtype),
            max_length=text_config["max_position_embeddings"],
            features=embedding_size,
            causal=True,
        )
        prompt_config = TransformerConfig(
            width=embedding_size,
            num_layers=config["prompt_layers"],
            num_heads=config["prompt_num_attention_heads"],
            mlp_width=4 * embedding_size,
            dtype=self.text_dtype,
            activation=config["prompt_hidden_act"],
        )
        return _Architecture(
            video_tower,
            text_tower,
            PromptGenerator(prompt_config),
            frame_count=vision_config["num_frames"],
            image_size=vision_config["image_size"],
        )

    @property
    def tower(self) -> XCLIPVideoTower:
        """The video tower."""
        return self._architecture.video_tower

    @property
    def text_tower(self) -> TextTower:
        """The text tower."""
        return self._architecture.text_tower

    @property
    def frame_slice(self) -> slice:
        """The frames of a sampled clip that are center crops."""
        return slice(0, self._architecture.frame_count)

    def load_pretrained_params(self, dtype: np.dtype) -> Any:
        """Returns the video tower's parameters, with the transformers' kernels in `dtype`."""
        return self.load_params("vision_model.", "visual_projection", "mit.", "prompts_visual", dtype=dtype)

    def get_video_sampling_spec(self, max_clips: int = DEFAULT_CLIP_COUNT) -> ClipSamplingSpec:
        """Returns the spec of uniformly spaced frames from each window of about 10 seconds."""
        size = self._architecture.image_size
        sampler = UniformSampler(self._architecture.frame_count, max_clips)
        return self._SAMPLING_SPEC_CLASS(FrameFormat(short_side=size), size, sampler)

    def encode(self, clips: np.ndarray) -> EncoderOutputs:
        """Maps uint8 `clips` [B, 8, 224, 224, 3] to "features" [B, 8, D], and "context" for the prompt generator."""
        require_clip_shape(clips, "X-CLIP", self._architecture.frame_count, self._architecture.image_size)
        return super().encode(clips)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        import tokenizers

        try:
            tokenizer: Any = tokenizers.Tokenizer.from_str(self.files["tokenizer.json"].read_bytes().decode())
        except Exception as error:  # The library raises plain `Exception`s.
            raise UserError(f"{self.directory / 'tokenizer.json'} is corrupt: {error}") from error
        # Colab and `transformers` pin version 0.23, which has no `compile` step.
        return tokenizer if tokenizers.__version__.startswith("0.") else tokenizer.compile()

    def tokenize(self, text: str) -> list[int]:
        """Returns the token IDs of `text`, between the start and end tokens."""
        return list(self._tokenizer.encode(text).ids)

    def create_label_scorer(self, labels: Sequence[str]) -> LabelScorer:
        """Returns a zero-shot classifier that averages logits over clips, with labels conditioned on each clip."""
        label_embeddings = jax.device_put(self.embed_texts(labels))
        prompt_params = self.load_params("prompts_generator.")
        prompt_generator = self._architecture.prompt_generator
        logit_scale = self.load_logit_scale()

        def compute_logits(outputs: EncoderOutputs) -> np.ndarray:
            prompts_by_clip = [
                self.apply_module(prompt_generator, prompt_params, label_embeddings, context.astype(np.float32))
                for context in outputs["context"]
            ]
            clip_embeddings = l2_normalize(outputs["features"].mean(1))
            summed_cosines = np.einsum("cld,cd->l", l2_normalize(np.stack(prompts_by_clip)), clip_embeddings)
            return logit_scale * summed_cosines / len(clip_embeddings)

        return compute_logits


class FullFrameXClipEncoder(XClipEncoder):
    """The same weights, applied after black bars are removed, and in tiles if the frame is wide or tall."""

    SEARCH_PROFILE = dataclasses.replace(
        XClipEncoder.SEARCH_PROFILE,
        calibrations={"video": _VIDEO_CALIBRATION, "example": _VIDEO_CALIBRATION, "image": Calibration(0.53, 0.055)},
        preferred_queries=("video",),
    )
    _SAMPLING_SPEC_CLASS = TiledSamplingSpec

    @property
    def identity(self) -> str:
        """A hash that differs from `XClipEncoder`'s, because the preprocessing does."""
        return compute_fingerprint([super().identity, "whole"])

    @property
    def legacy_identities(self) -> list[str]:
        """None, since this encoder has always had its current identity."""
        return []


register_hub_encoder("xclip", XClipEncoder)
register_hub_encoder("xclip_whole", FullFrameXClipEncoder, is_repository_default=False)
register_model_type("xclip", XClipEncoder.from_directory)
