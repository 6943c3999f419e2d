"""The ways to score a video against classes: by a trained head, by examples or by class names, with or without TARN."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from tcgl_jax.classification.few_shot import FewShotMatcher
from tcgl_jax.classification.serialization import compute_tarn_input
from tcgl_jax.classification.transductive import SEGMENT_COUNT, TransductiveClassifier
from tcgl_jax.classification.zero_shot import ZeroShotMatcher, load_class_embeddings, load_text_encoder
from tcgl_jax.data_pipelines.datasets.class_names import class_name_to_text
from tcgl_jax.encoders.base import ClipSelection, Encoder
from tcgl_jax.encoders.routing import get_calibration
from tcgl_jax.encoders.text import require_text_encoder
from tcgl_jax.errors import UserError
from tcgl_jax.features.segment_features import SegmentFeatures
from tcgl_jax.inference.support_set import load_support_set
from tcgl_jax.utils.arrays import compute_logits, resample_rows

# This text competes with the user's class names, so that a video of none of the classes gets a low score for each.
_BACKGROUND_TEXT = "a video"


class Scorer(NamedTuple):
    """A method of classification, in stages.

    Each segment is reduced to a small summary as soon as it is encoded, and all summaries are scored together at the
    end. The type of a summary is up to the scorer.

    Attributes:
        classes: The C class names.
        clip_selection: The clips to encode from each segment.
        summarize_segment: Returns the summary of one segment.
        compute_probabilities: Maps N summaries to probabilities `[N, C]`.
        merge_summaries: Merges the summaries of consecutive segments into one.
        is_open_set: Whether a row of probabilities may sum to less than 1, and the remainder is the probability of an
            unknown class.
    """

    classes: Sequence[str]
    clip_selection: ClipSelection
    summarize_segment: Callable[[SegmentFeatures], Any]
    compute_probabilities: Callable[[list[Any]], np.ndarray]
    merge_summaries: Callable[[list[Any]], Any] = functools.partial(np.mean, axis=0)
    is_open_set: bool = False


def create_head_scorer(encoder: Encoder) -> Scorer:
    """Returns a scorer that applies the classifier head of `encoder`. Raises `UserError` if it has none."""
    if not encoder.classes:
        raise UserError(
            "The model has no classifier. "
            "Pass --examples DIRECTORY or --labels NAMES, or the --model of a finetune or linear run."
        )

    def compute_probabilities(embeddings: list[np.ndarray]) -> np.ndarray:
        return np.asarray(softmax(compute_logits(encoder.head, np.stack(embeddings)), -1))

    return Scorer(encoder.classes, ClipSelection(), lambda segment: segment.embedding, compute_probabilities)


def create_example_scorer(encoder: Encoder, examples_directory: Path) -> Scorer:
    """Creates an open-set scorer that compares videos with labeled examples, without training.

    It is transductive: the similarities among the unlabeled videos also affect their scores.

    Args:
        encoder: The encoder.
        examples_directory: A directory with one subdirectory for each class, or an index with confirmed labels.

    Returns:
        A scorer whose summaries are timelines `[SEGMENT_COUNT, D]`.

    Raises:
        UserError: If a class has no usable example.
    """
    support_set = load_support_set(examples_directory, encoder, ClipSelection())
    support_count = len(support_set.labels)
    calibration = get_calibration(encoder, "example")

    def get_timeline(segment: SegmentFeatures) -> np.ndarray:
        return segment.get_timeline(SEGMENT_COUNT)

    def compute_probabilities(query_timelines: list[np.ndarray]) -> np.ndarray:
        timelines = np.stack([*map(get_timeline, support_set.features), *query_timelines])
        embeddings = encoder.normalize_embeddings(timelines.mean(1))
        classifier = TransductiveClassifier.from_embeddings(embeddings, calibration)
        return classifier.predict_probabilities(np.arange(support_count), support_set.labels, timelines)[support_count:]

    def merge_timelines(timelines: list[np.ndarray]) -> np.ndarray:
        return resample_rows(np.concatenate(timelines), SEGMENT_COUNT)

    return Scorer(
        support_set.classes, ClipSelection(), get_timeline, compute_probabilities, merge_timelines, is_open_set=True
    )


def create_text_scorer(encoder: Encoder, class_names: Sequence[str]) -> Scorer:
    """Creates a zero-shot scorer that compares videos with the text of the class names.

    Args:
        encoder: An encoder that supports text.
        class_names: The C class names.

    Returns:
        A scorer whose summaries are logits `[C + 1]`. The last is for a generic background text.

    Raises:
        UserError: If `encoder` does not support text.
    """
    if not encoder.supports_text:
        raise UserError(
            "Class names need the siglip2 or xclip encoder, or the --model of a zero_shot run. Or pass --examples."
        )
    texts = [*map(class_name_to_text, class_names), _BACKGROUND_TEXT]
    score_texts = require_text_encoder(encoder).create_label_scorer(texts)

    def compute_text_logits(segment: SegmentFeatures) -> np.ndarray:
        return score_texts(segment.load_outputs())

    def compute_probabilities(logits: list[np.ndarray]) -> np.ndarray:
        return np.asarray(softmax(np.stack(logits), -1)[:, :-1])

    return Scorer(class_names, ClipSelection(), compute_text_logits, compute_probabilities)


def create_few_shot_run_scorer(
    encoder: Encoder, matcher: FewShotMatcher, metadata: dict[str, Any], examples_directory: Path
) -> Scorer:
    """Creates a scorer that compares videos with labeled examples, using the TARN model of a `few_shot` run.

    Args:
        encoder: The run's encoder.
        matcher: The run's model.
        metadata: The metadata that is stored with `matcher`.
        examples_directory: A directory with one subdirectory for each class, or an index with confirmed labels.

    Returns:
        A scorer whose summaries are TARN inputs.

    Raises:
        UserError: If a class has no usable example.
    """
    max_segments = metadata["max_segments"]

    def to_tarn_input(segment: SegmentFeatures) -> np.ndarray:
        return compute_tarn_input(encoder, segment, matcher.architecture, max_segments)

    clip_selection = ClipSelection(max_segments=max_segments)
    support_set = load_support_set(examples_directory, encoder, clip_selection)
    support_inputs = list(map(to_tarn_input, support_set.features))

    def compute_probabilities(query_inputs: list[np.ndarray]) -> np.ndarray:
        return np.asarray(softmax(matcher.compute_class_logits(query_inputs, support_inputs, support_set.labels), -1))

    return Scorer(support_set.classes, clip_selection, to_tarn_input, compute_probabilities)


def create_zero_shot_run_scorer(
    encoder: Encoder, matcher: ZeroShotMatcher, metadata: dict[str, Any], class_names: Sequence[str]
) -> Scorer:
    """Creates a scorer that compares videos with class embeddings, using the TARN model of a `zero_shot` run.

    Args:
        encoder: The run's encoder.
        matcher: The run's model.
        metadata: The metadata that is stored with `matcher`.
        class_names: The class names.

    Returns:
        A scorer whose summaries are pairs of a TARN input and, if the model corrects them, the encoder's text logits.

    Raises:
        UserError: If the run's source of class embeddings has changed, or lacks one of the classes.
    """
    source = metadata["vector_source"]
    embedding_size = metadata["vector_length"]
    max_segments = metadata["max_segments"]
    class_embeddings = load_class_embeddings(source, load_text_encoder(source, encoder), class_names, embedding_size)
    if class_embeddings.shape[1] != embedding_size:
        raise UserError(
            f"{source} has class embeddings of size {class_embeddings.shape[1]}, but this run needs {embedding_size}."
        )
    uses_text_logits = matcher.architecture.corrects and not matcher.ridge
    text_scorer = create_text_scorer(encoder, class_names) if uses_text_logits else None

    def summarize_segment(segment: SegmentFeatures) -> tuple[np.ndarray, np.ndarray | None]:
        tarn_input = compute_tarn_input(encoder, segment, matcher.architecture, max_segments)
        text_logits = text_scorer.summarize_segment(segment)[:-1] if text_scorer else None
        return tarn_input, text_logits

    def compute_probabilities(summaries: list[Any]) -> np.ndarray:
        tarn_inputs, text_logits = zip(*summaries, strict=True)
        stacked_text_logits = np.stack(text_logits) if text_scorer else None
        return np.asarray(softmax(matcher.compute_class_logits(tarn_inputs, class_embeddings, stacked_text_logits), -1))

    return Scorer(class_names, ClipSelection(max_segments=max_segments), summarize_segment, compute_probabilities)
