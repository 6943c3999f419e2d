"""Predicts a label for each video, or for each segment of it."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tcgl_jax.classification.few_shot import FewShotMatcher
from tcgl_jax.classification.open_set_calibration import UNKNOWN_CLASS_THRESHOLD
from tcgl_jax.classification.serialization import is_tarn_run, load_matcher
from tcgl_jax.data_pipelines.datasets.class_names import get_class_key
from tcgl_jax.data_pipelines.datasets.exclusion import Patterns
from tcgl_jax.data_pipelines.sampling.direct_loading import check_segment_seconds
from tcgl_jax.data_pipelines.video.in_memory import Videos, to_video_sources
from tcgl_jax.data_pipelines.video.worker_pool import reorder_by_index
from tcgl_jax.encoders.base import Encoder
from tcgl_jax.encoders.loading import EncoderLike, load_encoder
from tcgl_jax.encoders.pinning import load_pinned_encoder
from tcgl_jax.encoders.routing import route_query
from tcgl_jax.errors import UnreadableVideoError, UserError
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.features.extraction import ExtractionRequest
from tcgl_jax.features.segment_features import SegmentFeatures
from tcgl_jax.index.validation import validate_min_score
from tcgl_jax.index.video_index import is_index, open_index
from tcgl_jax.inference import scorers
from tcgl_jax.inference.inputs import list_videos, select_encoder_and_segmentation
from tcgl_jax.inference.scorers import Scorer
from tcgl_jax.utils.paths import parse_local_or_gcs_path, parse_local_path

MAX_LABELS = 10_000
_STATIC_VIDEO_ERROR = "nothing moves, and this encoder reads only motion"


@dataclasses.dataclass(frozen=True)
class Prediction:
    """The result of `classify` for one video or segment.

    Attributes:
        path: The video's path.
        label: The predicted class. It is None if the video belongs to none of the classes, if `score` is below
            `min_score`, or if there is an `error`.
        score: The probability of the most likely class, or None if there is an `error`.
        start: The start of the video or segment in seconds, or None if the video is unreadable.
        end: The end in seconds, or None if the video is unreadable.
        error: Why the video could not be classified, or None.
        runner_up: The most likely class other than `label`. It is None for merged segments.
        runner_up_score: The probability of `runner_up`.

    Example:
        >>> (prediction,) = tcgl_jax.classify("clip.mp4", labels=["archery", "playing guitar"])
        >>> print(prediction.label, prediction.score)
    """

    path: str
    label: str | None = None
    score: float | None = None
    start: float | None = None
    end: float | None = None
    error: str | None = None
    runner_up: str | None = None
    runner_up_score: float | None = None


def _parse_class_names(labels: str | Sequence[str]) -> list[str]:
    """Returns the nonempty names in `labels`. Of several spellings of one class, the first is kept."""
    names = [name.strip() for name in (labels.split(",") if isinstance(labels, str) else labels)]
    names_by_key = {get_class_key(name): name for name in reversed(names) if get_class_key(name)}
    if not 0 < len(names_by_key) <= MAX_LABELS:
        raise UserError(
            f"labels must have from 1 to {MAX_LABELS:,} labels, got {len(names_by_key):,}. "
            'For example: --labels "archery,playing guitar".'
        )
    return list(reversed(names_by_key.values()))


def _load_tarn_scorer(
    run_directory: Path, examples_directory: Path | None, class_names: list[str]
) -> tuple[Encoder, Scorer]:
    matcher, metadata = load_matcher(run_directory)
    if isinstance(matcher, FewShotMatcher):
        if examples_directory is None:
            raise UserError(f"The few_shot run {run_directory} needs --examples.")
        encoder = load_pinned_encoder(run_directory, metadata["encoder"])
        return encoder, scorers.create_few_shot_run_scorer(encoder, matcher, metadata, examples_directory)
    if not class_names:
        raise UserError(f"The zero_shot run {run_directory} needs --labels.")
    encoder = load_pinned_encoder(run_directory, metadata["encoder"])
    return encoder, scorers.create_zero_shot_run_scorer(encoder, matcher, metadata, class_names)


def _load_scorer(model: EncoderLike, examples_directory: Path | None, class_names: list[str]) -> tuple[Encoder, Scorer]:
    """Returns the encoder to run on the videos, and the scorer for its features."""
    if isinstance(model, list) and len(model) == 1:
        (model,) = model
    if isinstance(model, str | Path):
        run_directory = parse_local_or_gcs_path(model)
        if is_tarn_run(run_directory):
            return _load_tarn_scorer(run_directory, examples_directory, class_names)
    encoder = load_encoder(model)
    if examples_directory:
        encoder = route_query(encoder, "video").encoder
        return encoder, scorers.create_example_scorer(encoder, examples_directory)
    if class_names:
        return encoder, scorers.create_text_scorer(encoder, class_names)
    return encoder, scorers.create_head_scorer(encoder)


def _summarize_tiles(scorer: Scorer, segments: list[SegmentFeatures]) -> list[Any]:
    """Returns one summary for each spatial tile, merged over the `segments` that are not static."""
    summaries_by_segment = []
    for segment in segments:
        if segment.features.any():
            summaries_by_segment.append([scorer.summarize_segment(tile) for tile in segment.split_tiles()])
    if len(summaries_by_segment) == 1:
        return summaries_by_segment[0]
    # Segments may have different numbers of tiles, so each contributes its tile at the same relative position.
    tile_count = max(map(len, summaries_by_segment), default=0)
    merged_summaries = []
    for tile_index in range(tile_count):
        summaries = [tiles[tile_index * len(tiles) // tile_count] for tiles in summaries_by_segment]
        merged_summaries.append(scorer.merge_summaries(summaries))
    return merged_summaries


def _assign_label(
    prediction: Prediction, scorer: Scorer, probabilities: np.ndarray, min_score: float | None
) -> Prediction:
    """Returns a prediction with the path and times of `prediction`, and the classes from `probabilities [C]`."""
    top_indices = np.argsort(-probabilities, kind="stable")[:2].tolist()
    score = probabilities[top_indices[0]]
    if min_score is None:
        is_rejected = scorer.is_open_set and 1 - probabilities.sum() > UNKNOWN_CLASS_THRESHOLD
    else:
        is_rejected = score < min_score
    label = None if is_rejected else scorer.classes[top_indices.pop(0)]
    runner_up = runner_up_score = None
    if top_indices:
        runner_up = scorer.classes[top_indices[0]]
        runner_up_score = float(probabilities[top_indices[0]])
    return dataclasses.replace(
        prediction, label=label, score=float(score), error=None, runner_up=runner_up, runner_up_score=runner_up_score
    )


def _predict_labels(
    encoder: Encoder, scorer: Scorer, requests: list[ExtractionRequest], per_segment: bool, min_score: float | None
) -> list[Prediction]:
    """Returns one prediction for each request or, if `per_segment`, for each of its segments."""
    results = reorder_by_index(encoder.extract(requests, scorer.clip_selection, FeatureCache()))
    predictions: list[Prediction] = []
    summaries = []
    prediction_indices = []  # for each of `summaries`
    for result, request in zip(results, requests, strict=True):
        path = str(request.video)
        if isinstance(result, UnreadableVideoError):
            predictions.append(Prediction(path, error=result.reason))
            continue
        segment_groups = [[segment] for segment in result] if per_segment else [result]
        for segments in segment_groups:
            tile_summaries = _summarize_tiles(scorer, segments)
            summaries += tile_summaries
            prediction_indices += [len(predictions)] * len(tile_summaries)
            start = round(segments[0].segment.start, 3)
            end = round(segments[-1].segment.end, 3)
            # The error is cleared below, unless all segments are static and so have no summary.
            predictions.append(Prediction(path, start=start, end=end, error=_STATIC_VIDEO_ERROR))
    if not summaries:
        return predictions

    for index, probabilities in zip(prediction_indices, scorer.compute_probabilities(summaries), strict=True):
        best_score = predictions[index].score
        if best_score is None or probabilities.max() > best_score:  # A wide video takes its most confident tile.
            predictions[index] = _assign_label(predictions[index], scorer, probabilities, min_score)
    return predictions


def _merge_adjacent_predictions(predictions: list[Prediction]) -> list[Prediction]:
    """Merges each run of a video's segments that have the same label. Its score is their duration-weighted mean."""
    merged_predictions = []
    for (path, label, error), group in itertools.groupby(predictions, lambda row: (row.path, row.label, row.error)):
        run = list(group)
        if len(run) == 1 or run[0].end is None:
            merged_predictions += run
            continue
        durations = [(row.end or 0) - (row.start or 0) for row in run]
        score = None if error else float(np.average([row.score or 0 for row in run], weights=durations))
        merged_predictions.append(Prediction(path, label, score, run[0].start, run[-1].end, error))
    return merged_predictions


def classify(
    paths: Videos,
    model: EncoderLike | None = None,
    examples: str | Path | None = None,
    labels: str | Sequence[str] | None = None,
    segment_seconds: float | None = None,
    min_score: float | None = None,
    merge: bool = False,
    exclude: Patterns = (),
) -> list[Prediction]:
    """Classifies videos from a few examples, from class names, or with a trained model.

    Pass `examples` or `labels`, or else a `model` that has its own classes.

    Args:
        paths: One or more video files, directories of videos, indexes or arrays of frames.
        model: Anything that `load_encoder` accepts, including a `finetune` or `linear` run, or else a `few_shot` or
            `zero_shot` run. The default is the encoder of an index that `paths` or `examples` names, or else the best
            pretrained encoder for `examples` or `labels`.
        examples: A directory with one subdirectory of videos for each class, or an index that was labeled in
            `tcgl serve`. A video that resembles none of the classes may get no label.
        labels: Class names, as a sequence or one comma-separated string. The encoder must support text.
        segment_seconds: If set, videos are cut into segments of this length, from 0.5 to 60, and each segment gets
            its own prediction.
        min_score: If set, a prediction gets no label if and only if its score is below this.
        merge: Whether to merge adjacent segments that have the same label. It requires `segment_seconds`.
        exclude: Glob patterns of paths to skip within directories and indexes.

    Returns:
        The predictions, in order of video and time. An unreadable video gets one with an `error`.

    Raises:
        UserError: If the arguments are invalid or do not suit the model, or a class has no usable example.

    Example:
        >>> predictions = tcgl_jax.classify("videos", examples="labeled_videos")
        >>> predictions = tcgl_jax.classify("match.mp4", labels="serve,rally", segment_seconds=4, merge=True)
        >>> predictions = tcgl_jax.classify("videos", model="runs/finetuned")
    """
    examples_directory = None if examples is None else parse_local_path(examples)
    has_conflicting_classes = examples is not None and labels is not None
    has_no_classes = model is None and not examples and labels is None
    if has_conflicting_classes or has_no_classes:
        raise UserError(
            "Pass either --examples DIRECTORY or --labels NAMES, or the --model of a finetune or linear run."
        )
    validate_min_score(min_score)
    if merge and segment_seconds is None:
        raise UserError("merge=True requires segment_seconds, got None.")
    if segment_seconds is not None:
        check_segment_seconds(segment_seconds)

    sources = to_video_sources(paths)
    videos = list_videos(sources, exclude)
    class_names = [] if labels is None else _parse_class_names(labels)
    model_source, segmentation = select_encoder_and_segmentation(sources, model, "names" if class_names else "examples")
    is_default_model = model is None and isinstance(model_source, str)
    if is_default_model and examples_directory and is_index(examples_directory):
        model_source = open_index(examples_directory).encoder
    encoder, scorer = _load_scorer(model_source, examples_directory if examples else None, class_names)

    requests = [ExtractionRequest(video, segment_seconds or segmentation) for video in videos]
    predictions = _predict_labels(encoder, scorer, requests, segment_seconds is not None, min_score)
    return _merge_adjacent_predictions(predictions) if merge else predictions
