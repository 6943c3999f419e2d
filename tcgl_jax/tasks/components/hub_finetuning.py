"""Fine-tunes the last blocks of a hub encoder, starting from its linear probe.

The earlier blocks are frozen, so the tokens that enter the first tuned block are computed once and cached.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tcgl_jax.classification.linear_probe import cross_validate_linear_probe
from tcgl_jax.data_pipelines.datasets.dataset import Video
from tcgl_jax.data_pipelines.sampling.clips import create_example_rng, get_shuffled_index
from tcgl_jax.data_pipelines.sampling.examples import BatchIterator
from tcgl_jax.encoders.fine_tuning import split_tower
from tcgl_jax.features.streaming import encode_in_batches
from tcgl_jax.models.end_to_end import TowerClassifier
from tcgl_jax.tasks.components.recognition import RecognitionSplit, select_fine_tuned_or_probe
from tcgl_jax.tasks.experiment import BatchFn, Experiment, Outcome, get_example_batch
from tcgl_jax.training.loop import TrainingJob, train_and_evaluate
from tcgl_jax.utils.arrays import compute_logits

# In clips. A small batch bounds memory, and changes no result.
_MAX_EVALUATION_BATCH_SIZE = 4


def _load_tokens(experiment: Experiment, video: Video) -> np.ndarray:
    """Returns the cached input of the first tuned block, for each clip of `video`."""
    return np.asarray(experiment.extracted[video].load_outputs()["tokens"])


def _create_batch_fn(split: RecognitionSplit) -> BatchFn:
    """Returns a function that iterates over batches with the tokens of one random clip of each training video."""
    seed = split.experiment.config.seed
    labels = split.get_label_indices(split.train).astype(np.int32)

    def iterate_batches(positions: range, batch_size: int, host_index: int, host_count: int) -> BatchIterator:
        for first_position in positions[::batch_size]:
            batch_positions = np.arange(first_position, first_position + batch_size)
            video_indices = []
            clip_tokens = []
            for position in np.split(batch_positions, host_count)[host_index].tolist():
                video_index = get_shuffled_index(seed, position, len(labels))
                video_tokens = _load_tokens(split.experiment, split.train[video_index])
                clip_index = create_example_rng(seed, position).integers(len(video_tokens))
                video_indices.append(video_index)
                clip_tokens.append(video_tokens[clip_index])
            yield {"tokens": np.stack(clip_tokens), "labels": labels[video_indices]}

    return iterate_batches


def _cross_validate_motion_gain(
    split: RecognitionSplit, train_embeddings: np.ndarray, frozen_dimensions: int, penalty: float
) -> list[float]:
    """Returns, for each training video, the gain (1, 0 or -1) of a probe that also uses the motion features.

    The motion features are the columns after `frozen_dimensions`. A small validation set often misses their gain.
    """
    labels = split.get_label_indices(split.train)
    groups = np.array([video.group for video in split.train])
    with_motion = cross_validate_linear_probe(train_embeddings, labels, groups, penalty)
    without_motion = cross_validate_linear_probe(train_embeddings[:, :frozen_dimensions], labels, groups, penalty)
    return list((with_motion - without_motion).tolist())


def run_hub_finetuning(experiment: Experiment) -> Outcome:
    """Fine-tunes and evaluates a hub encoder, given an experiment with the features of its `feature_encoder`."""
    config = experiment.config
    split = RecognitionSplit(experiment)
    tower = split_tower(experiment.frozen_encoder, config.classifier.blocks)

    def embed_videos(params: Any, videos: Sequence[Video]) -> np.ndarray:
        tail_params = jax.device_put(params["backbone"], jax.local_devices()[0])
        video_outputs = encode_in_batches(
            functools.partial(tower.apply_tail, tail_params),
            ((video, _load_tokens(experiment, video)) for video in videos),
            math.gcd(config.eval.batch_size, _MAX_EVALUATION_BATCH_SIZE),
        )
        embeddings = [outputs["features"].mean((0, 1)) for _, outputs in video_outputs]
        return np.array(embeddings).reshape(-1, tower.feature_encoder.dimensions)

    def evaluate_checkpoint(variables: Any) -> dict[str, float]:
        videos = experiment.subsample_videos(split.validation)
        if not videos:
            return {}
        params = jax.device_get(variables["params"])
        return split.compute_validation_metrics(compute_logits(params["head"], embed_videos(params, videos)), videos)

    embeddings = experiment.stack_embeddings(split.train + split.validation)
    train_embeddings = embeddings[: len(split.train)]
    penalty = split.select_penalty(embeddings)
    initial_params = {
        "backbone": jax.device_get(tower.load_tail_params()),
        "head": split.fit_probe(train_embeddings, penalty),
    }
    dropout = 0.0  # The head starts from a probe that was fitted without dropout, and dropout would degrade it.
    batch_fn = _create_batch_fn(split)
    job = TrainingJob(
        model=TowerClassifier(len(split.classes), dropout, config.classifier.label_smoothing, tower.tail),
        batch_shapes=get_example_batch(batch_fn),
        examples_per_epoch=len(split.train),
        make_batches=batch_fn,
        evaluate=evaluate_checkpoint,
        metadata=split.metadata | {"first_tuned_block": tower.first_tuned_block},
        pretrained_variables={"params": initial_params},
    )
    variables, best_step = train_and_evaluate(job, config, experiment.workdir)

    params = jax.device_get(variables["params"])
    tuned_encoder = dataclasses.replace(
        tower.to_tuned_encoder(params["backbone"]), classes=split.classes, head=params["head"]
    )
    motion_gains = _cross_validate_motion_gain(split, train_embeddings, tower.frozen_encoder.dimensions, penalty)
    return select_fine_tuned_or_probe(
        split, tuned_encoder, functools.partial(embed_videos, params), tower.frozen_encoder, best_step, motion_gains
    )
