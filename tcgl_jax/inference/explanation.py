"""Computes class activation maps, which show where and when a video gives evidence for a model's prediction."""

import dataclasses

import numpy as np
from scipy.special import softmax

from tcgl_jax.data_pipelines.sampling.clips import crop_center, get_evenly_spaced_clips
from tcgl_jax.data_pipelines.sampling.direct_loading import read_time_range
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.data_pipelines.video.in_memory import VideoLike, to_video_source
from tcgl_jax.encoders.backbone import BackboneEncoder
from tcgl_jax.encoders.base import DEFAULT_CLIP_COUNT
from tcgl_jax.encoders.loading import EncoderLike, load_encoder
from tcgl_jax.errors import UserError
from tcgl_jax.index.validation import validate_count, validate_time_range
from tcgl_jax.utils.arrays import compute_logits

MAX_SECONDS = 60


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The result of `explain`. `save_explanation` renders it as a video or an image.

    Attributes:
        frames: uint8 RGB `[T, H, W, 3]`, the frames that were explained.
        heat: `[T, H, W]`, the activation map over `frames`, from 0 to 1.
        frame_rate: The frames per second of `frames`.
        label: The class that was explained, or None if the model has no classifier.
        probability: The model's probability for `label`, or None if the model has no classifier.
    """

    frames: np.ndarray
    heat: np.ndarray
    frame_rate: float
    label: str | None
    probability: float | None


def _embed_frames(encoder: BackboneEncoder, frames: np.ndarray) -> np.ndarray:
    """Returns the mean embedding `[D]` of evenly spaced, center-cropped clips of `frames [T, H, W, 3]`."""
    clip_format = encoder.spec.clip
    frame_indices = get_evenly_spaced_clips(
        len(frames), clip_format.frames, DEFAULT_CLIP_COUNT, keep_speed=clip_format.crops_to_motion
    )
    return encoder.embed_clips(crop_center(frames, clip_format.size)[np.array(frame_indices)]).mean(0)


def explain(
    model: EncoderLike,
    video: VideoLike,
    label: str | None = None,
    start: float = 0,
    seconds: float = 10,
    short_side: int = 240,
) -> Explanation:
    """Computes a heat map of where and when a video gives evidence for a class.

    If the model has no classifier, the map shows what contributes most to the video's own embedding.

    Args:
        model: A run or an exported file with a C3D, R3D or R(2+1)D backbone, or such an encoder.
        video: A video file, a directory of frames, or uint8 RGB frames `[T, H, W, 3]`.
        label: The class to explain. The default is the predicted class.
        start: The start of the part of the video to explain, in seconds.
        seconds: The length of that part, at most 60.
        short_side: The length in pixels of the shorter side of the returned frames.

    Returns:
        The frames, the heat map, and the class with its probability.

    Raises:
        UserError: If the model has no such backbone or no class `label`, an argument is out of range, or the video
            cannot be read.

    Example:
        >>> explanation = tcgl_jax.explain("runs/finetuned", "clip.mp4", seconds=3)
        >>> tcgl_jax.save_explanation(explanation, "heat_map.mp4")
    """
    encoder = load_encoder(model)
    if not isinstance(encoder, BackboneEncoder):
        raise UserError("Activation maps need a C3D, R3D or R(2+1)D network from a TCGL run, or one imported as such.")
    if label is not None and label not in encoder.classes:
        raise UserError(f"The model has no class {label!r}. Its classes are: {', '.join(encoder.classes) or 'none'}.")
    validate_time_range(start)
    validate_count("short_side", short_side)
    if not 0 < seconds <= MAX_SECONDS:
        raise UserError(f"seconds must be above 0 and at most {MAX_SECONDS}, got {seconds!r}.")

    source = to_video_source(video)
    clip_format = encoder.spec.clip
    input_frames, frame_rate = read_time_range(source, clip_format.frame_format, start, seconds)
    display_frames, _ = read_time_range(source, FrameFormat(clip_format.frame_rate, short_side), start, seconds)
    embedding = _embed_frames(encoder, input_frames)

    if encoder.classes:
        probabilities = softmax(compute_logits(encoder.head, embedding))
        class_index = int(probabilities.argmax()) if label is None else encoder.classes.index(label)
        label = encoder.classes[class_index]
        probability = float(probabilities[class_index])
        # The mean over classes is subtracted, because it raises every logit equally and so favors no class.
        class_weights = encoder.head["kernel"][:, class_index] - encoder.head["kernel"].mean(1)
    else:
        probability = None
        class_weights = embedding
    _, height, width, _ = display_frames.shape
    heat = encoder.compute_activation_map(input_frames, class_weights, height, width)
    return Explanation(display_frames, heat, frame_rate, label, probability)
