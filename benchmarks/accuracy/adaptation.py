"""Compares an encoder before and after `adapt`, on retrieval and 1-shot classification."""

import logging
import tempfile
import time
from pathlib import Path

import numpy as np

import tcgl_jax
from benchmarks.accuracy.ucf101 import get_class_name, get_group_number, get_recording_id
from tcgl_jax.config.keys import DEFAULT_ENCODERS
from tcgl_jax.evaluation.retrieval import compute_cross_group_metrics
from tcgl_jax.utils.arrays import l2_normalize
from tcgl_jax.utils.files import compute_fingerprint

_SEED_COUNT = 3
_ONE_SHOT_EPISODE_COUNT = 200


def _compute_one_shot_accuracy(embeddings: np.ndarray, labels: np.ndarray, recording_ids: np.ndarray) -> float:
    """Returns the nearest-neighbor accuracy with one example of every class, on the other recordings' videos."""
    rng = np.random.default_rng(0)
    is_correct = []
    for _ in range(_ONE_SHOT_EPISODE_COUNT):
        support_indices = np.array([rng.choice(np.flatnonzero(labels == label)) for label in np.unique(labels)])
        is_query = ~np.isin(recording_ids, recording_ids[support_indices])
        similarities = embeddings[is_query] @ embeddings[support_indices].T
        predicted_labels = labels[support_indices][similarities.argmax(1)]
        is_correct.append(predicted_labels == labels[is_query])
    return float(np.concatenate(is_correct).mean())


def _score_encoder(encoder: tcgl_jax.Encoder, paths: list[Path], prefix: str) -> dict[str, float]:
    """Returns scores whose names start with `prefix`. No query is compared with its own recording."""
    embeddings = l2_normalize(encoder.embed_videos(paths))
    labels = [get_class_name(path) for path in paths]
    recording_ids = [get_recording_id(path) for path in paths]
    metrics = compute_cross_group_metrics(embeddings, labels, recording_ids)
    return {
        f"{prefix}, R@1": metrics["recall_at_1"],
        f"{prefix}, mAP": metrics["mean_average_precision"],
        f"{prefix}, 1-shot": _compute_one_shot_accuracy(embeddings, np.array(labels), np.array(recording_ids)),
    }


def _adapt_encoder(paths: list[Path], output_directory: Path, encoder_name: str | None, seed: int) -> tcgl_jax.Encoder:
    """Runs `adapt` on numbered links to `paths`, whose names reveal neither classes nor recordings."""
    video_directory = output_directory / f"videos-{compute_fingerprint([str(path) for path in paths])}"
    if not video_directory.exists():
        video_directory.mkdir(parents=True)
        for index, path in enumerate(paths):
            (video_directory / f"{index}{path.suffix}").symlink_to(path.resolve())
    overrides: dict[str, object] = {"seed": seed, "data.path": video_directory}
    if encoder_name:
        overrides["encoder"] = encoder_name
    workdir = tempfile.mkdtemp(prefix="adapted-", dir=output_directory)
    tcgl_jax.run(tcgl_jax.load_config("adapt", overrides), workdir)
    return tcgl_jax.load_encoder(workdir)


def score_adaptation(paths: list[Path], output_directory: Path, encoder_name: str | None) -> dict[str, float]:
    """Scores the frozen encoder, and the adapted one as a mean over three seeds.

    Args:
        paths: Videos with UCF101's file names.
        output_directory: Where to write the runs.
        encoder_name: The base encoder, or None for the default.

    Returns:
        Scores on all videos after adapting to all of them; `unseen` scores on the odd-numbered groups after adapting to
        the even-numbered ones; and the longest run's duration in `seconds`.
    """
    logging.disable(logging.WARNING)
    seen_paths = [path for path in paths if get_group_number(path) % 2 == 0]
    unseen_paths = [path for path in paths if get_group_number(path) % 2 == 1]
    frozen_encoder = tcgl_jax.load_encoder(encoder_name or DEFAULT_ENCODERS["search"])
    results = _score_encoder(frozen_encoder, paths, "frozen")
    results |= _score_encoder(frozen_encoder, unseen_paths, "unseen, frozen")

    scores_by_seed = []
    durations = []
    for seed in range(_SEED_COUNT):
        start = time.perf_counter()
        encoder = _adapt_encoder(paths, output_directory, encoder_name, seed)
        durations.append(time.perf_counter() - start)
        scores = _score_encoder(encoder, paths, "adapted")
        encoder = _adapt_encoder(seen_paths, output_directory, encoder_name, seed)
        scores_by_seed.append(scores | _score_encoder(encoder, unseen_paths, "unseen, adapted"))
    for name in scores_by_seed[0]:
        results[name] = float(np.mean([scores[name] for scores in scores_by_seed]))
    return results | {"seconds": round(max(durations))}
