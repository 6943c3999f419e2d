"""Scores the default pretraining recipe on any labeled collection.

A collection is a directory with `list.csv` (path, label, group) or UCF101-style `splits/`. Its videos are in `videos/`
or beside the list. Pretraining uses no labels. If the collection has a test split, that split is excluded from
pretraining and provides the queries. Otherwise, pretraining uses all videos, and each one queries the other groups.
"""

import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tcgl_jax
from tcgl_jax.data_pipelines.datasets.catalog import TEST
from tcgl_jax.data_pipelines.datasets.collection import VideoCollection
from tcgl_jax.encoders.backbone import BackboneEncoder
from tcgl_jax.errors import UserError
from tcgl_jax.evaluation.retrieval import compute_cross_group_metrics
from tcgl_jax.utils.files import read_json

_OPPOSITE_CLASSES = {"left": "right", "right": "left", "up": "down", "down": "up"}  # in a direction set


@dataclasses.dataclass(frozen=True)
class CollectionBenchmark:
    """A labeled collection, and how to pretrain on it.

    Attributes:
        directory: The collection's directory.
        output_directory: Where the runs are written. Runs that are already there are resumed or reused.
        seeds: The seeds with which to pretrain.
        overrides: Config overrides for pretraining.
    """

    directory: Path
    output_directory: Path
    seeds: tuple[int, ...]
    overrides: dict[str, str]

    def get_data_overrides(self) -> dict[str, Any]:
        """Returns `data.path` and `data.splits` for the collection.

        Raises:
            UserError: If the directory has no annotations.
        """
        video_directory = self.directory / "videos"
        if not video_directory.is_dir():
            video_directory = self.directory
        for name in ("list.csv", "splits"):
            if (self.directory / name).exists():
                return {"data.path": video_directory, "data.splits": self.directory / name}
        raise UserError(f"{self.directory} has neither list.csv nor splits/.")

    def open_collection(self) -> VideoCollection:
        """Returns the collection's videos and annotations."""
        return VideoCollection(tcgl_jax.load_config("pretrain", self.get_data_overrides()).data)

    def run_pretraining(self, seed: int) -> Path:
        """Pretrains with `seed`, unless that run has already finished, and returns the run's directory."""
        overrides = self.get_data_overrides() | {"data.test_fraction": 0, "seed": seed} | self.overrides
        workdir = self.output_directory / f"{self.directory.name}-pretrain-{seed}"
        if not (workdir / "results.json").exists():
            tcgl_jax.run(tcgl_jax.load_config("pretrain", overrides), workdir)
        return workdir


def score_pretraining(benchmark: CollectionBenchmark) -> Iterator[tuple[str, Any]]:
    """Scores retrieval with each seed's encoder, with its network and histogram view alone, and without training.

    Args:
        benchmark: The collection and seeds.

    Yields:
        The name and value of each result.

    Raises:
        UserError: If the collection's annotations have time ranges.
    """
    collection = benchmark.open_collection()
    entries = [entry for entry in collection.get_catalog().entries if entry.label]
    if any(entry.time_range for entry in entries):
        raise UserError(f"The list in {benchmark.directory} has start or end times. This benchmark takes whole files.")
    paths = [collection.root / entry.path for entry in entries]
    labels = [entry.label for entry in entries]
    groups = [entry.group for entry in entries]
    is_test = np.array([entry.split == TEST for entry in entries])
    is_query = is_test if is_test.any() else None

    def score_embeddings(embeddings: np.ndarray) -> str:
        metrics = compute_cross_group_metrics(embeddings, labels, groups, is_query)
        return f"R@1 {metrics['recall_at_1']:.1%}, mAP {metrics['mean_average_precision']:.1%}"

    for seed in benchmark.seeds:
        start = time.perf_counter()
        encoder = tcgl_jax.load_encoder(benchmark.run_pretraining(seed))
        assert isinstance(encoder, BackboneEncoder)
        yield f"seed {seed}, seconds", round(time.perf_counter() - start)
        embeddings = encoder.embed_videos(paths)
        yield f"seed {seed}", score_embeddings(embeddings)
        if histogram_size := encoder.spec.histogram_features:
            yield f"seed {seed}, network only", score_embeddings(embeddings[:, :-histogram_size])
            yield f"seed {seed}, histogram view only", score_embeddings(embeddings[:, -histogram_size:])
    untrained_encoder = BackboneEncoder.from_seed(encoder.spec, benchmark.seeds[0])
    yield "untrained", score_embeddings(untrained_encoder.embed_videos(paths))


def score_recognition(benchmark: CollectionBenchmark) -> Iterator[tuple[str, Any]]:
    """Scores a linear probe and fine-tuning from each seed's pretrained encoder.

    Args:
        benchmark: The collection and seeds.

    Yields:
        The name and value of each top-1 accuracy and, on a direction set, of the rate of opposite-class errors.
    """
    for seed in benchmark.seeds:
        pretraining_workdir = benchmark.run_pretraining(seed)
        overrides = benchmark.get_data_overrides()
        overrides |= {"encoder": pretraining_workdir, "seed": seed, "classifier.falls_back": False}
        for task in ("linear", "finetune"):
            workdir = pretraining_workdir.with_name(f"{pretraining_workdir.name}-{task}")
            results = tcgl_jax.run(tcgl_jax.load_config(task, overrides), workdir)
            yield f"seed {seed}, {task}", results["top1"]
            confusion = read_json(workdir / "classes.json")["confusion"]
            if confusion.keys() == _OPPOSITE_CLASSES.keys():
                error_count = sum(confusion[label].get(opposite, 0) for label, opposite in _OPPOSITE_CLASSES.items())
                yield f"seed {seed}, {task}, opposite-class errors", error_count / results["videos_evaluated"]
