"""Runs the real pretraining task on videos in memory, interrupts it halfway, resumes it and scores retrieval."""

import contextlib
import dataclasses
import signal
import statistics
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from ml_collections import ConfigDict

from benchmarks.in_memory_dataset import DecodedVideo, InMemoryPipeline, load_dataset
from tcgl_jax.data_pipelines.datasets.catalog import TEST, TRAIN, Catalog, CatalogEntry
from tcgl_jax.data_pipelines.datasets.collection import VideoCollection
from tcgl_jax.data_pipelines.datasets.dataset import Dataset
from tcgl_jax.data_pipelines.sampling.examples import ExampleSource
from tcgl_jax.encoders.spec import EncoderSpec
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.tasks.builtin.pretrain import run_pretraining
from tcgl_jax.tasks.components.retrieval_scoring import require_labels
from tcgl_jax.tasks.experiment import Experiment
from tcgl_jax.tasks.memory_check import fit_to_memory
from tcgl_jax.tasks.registry import get_task, validate_config
from tcgl_jax.tasks.run_directory import open_run_directory
from tcgl_jax.training.metrics import MetricWriter, read_metrics

_MAX_VIDEO_COUNT = 600
_TARGET_VIDEOS_PER_SECOND = 400


@dataclasses.dataclass(frozen=True)
class _InMemoryExperiment(Experiment):
    """An experiment whose batches come from `decoded_videos` instead of the frame cache."""

    decoded_videos: dict[str, DecodedVideo] = dataclasses.field(default_factory=dict)

    def create_loader(self, examples: ExampleSource) -> Any:
        return InMemoryPipeline(self.decoded_videos, examples)


def _interrupt_at_step(interrupt_step: int) -> contextlib.AbstractContextManager[Any]:
    """Returns a patch that raises SIGTERM when the metrics of `interrupt_step` or a later step are written."""
    original_write = MetricWriter.write

    def write_and_interrupt(writer: MetricWriter, step: int, metrics: dict[str, float]) -> None:
        original_write(writer, step, metrics)
        if step >= interrupt_step:
            signal.raise_signal(signal.SIGTERM)

    return mock.patch.object(MetricWriter, "write", write_and_interrupt)


def _sample_entries(collection: VideoCollection) -> list[CatalogEntry]:
    """Returns a fixed random subset of at most `_MAX_VIDEO_COUNT` entries, in their original order."""
    entries = collection.get_split_catalog(1).entries
    indices = np.random.default_rng(0).permutation(len(entries))[:_MAX_VIDEO_COUNT]
    return [entries[index] for index in sorted(indices)]


def _run_task(
    config: ConfigDict, workdir: Path, dataset: Dataset, decoded_videos: dict[str, DecodedVideo]
) -> dict[str, Any]:
    """Starts or resumes pretraining in `workdir`, and returns its results."""
    with open_run_directory(workdir, get_task(config.task).get_stored_config(config)) as run_directory:
        experiment = _InMemoryExperiment(
            config=config,
            workdir=run_directory.path,
            dataset=dataset,
            encoder=None,
            identity=run_directory.start_run(data=dataset.compute_fingerprint()),
            feature_cache=FeatureCache(workdir),
            decoded_videos=decoded_videos,
        )
        return run_pretraining(experiment).results


def check_pretraining(config: ConfigDict) -> dict[str, Any]:
    """Pretrains with one interruption.

    Args:
        config: A pretraining config whose `data.path` has labeled videos.

    Returns:
        The losses, recall, throughput and peak memory. `passed` is true if the run resumed and finished, its loss fell,
        and its recall at 1 exceeds the untrained encoder's. `met` is true if the throughput reached `target`.

    Raises:
        UserError: If the config is invalid, the videos lack labels, or the step does not fit in memory.
    """
    validate_config(config, jax.device_count())
    collection = VideoCollection(config.data)
    entries = _sample_entries(collection)
    train_entries = [entry for entry in entries if entry.split == TRAIN]
    test_entries = [entry for entry in entries if entry.split == TEST]
    require_labels(config, train_entries, test_entries)
    config, _ = fit_to_memory(config, get_task(config.task).lower_step)
    clip_format = EncoderSpec.from_config(config.to_dict()).clip
    dataset, decoded_videos = load_dataset(collection.root, Catalog(entries), clip_format)

    with tempfile.TemporaryDirectory() as directory:
        workdir = Path(directory)
        with contextlib.suppress(KeyboardInterrupt), _interrupt_at_step(config.train.steps // 2):
            _run_task(config, workdir, dataset, decoded_videos)
        interrupted_step = read_metrics(workdir)[-1]["step"]
        results = _run_task(config, workdir, dataset, decoded_videos)
        metrics = read_metrics(workdir)

    first_loss, last_loss = metrics[0]["loss"], metrics[-1]["loss"]
    has_learned = last_loss < first_loss and results["recall_at_1"] > results["baseline_recall_at_1"]
    has_resumed = interrupted_step < metrics[-1]["step"] == config.train.steps
    videos_per_second = statistics.median(row["videos_per_second"] for row in metrics)
    memory_stats = jax.local_devices()[0].memory_stats() or {}
    return {
        "videos": len(entries),
        "resumed_after": interrupted_step,
        "first_and_last_loss": [first_loss, last_loss],
        "recall_at_1": results["recall_at_1"],
        "untrained_recall_at_1": results["baseline_recall_at_1"],
        "videos_per_second": round(videos_per_second, 1),
        "target": _TARGET_VIDEOS_PER_SECOND,
        "met": videos_per_second >= _TARGET_VIDEOS_PER_SECOND,
        "peak_bytes": memory_stats.get("peak_bytes_in_use"),
        "passed": has_learned and has_resumed,
    }
