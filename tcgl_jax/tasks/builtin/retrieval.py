"""The `retrieval` task: each test video queries the training videos by its frozen embedding."""

from pathlib import Path
from typing import override

from ml_collections import ConfigDict

from tcgl_jax.config.keys import HOLDOUT_KEYS
from tcgl_jax.config.validation import require_encoder
from tcgl_jax.data_pipelines.datasets.collection import VideoCollection
from tcgl_jax.encoders.base import Encoder
from tcgl_jax.tasks.base import Task
from tcgl_jax.tasks.components.retrieval_scoring import evaluate_retrieval, require_labels
from tcgl_jax.tasks.data_sources import DataSource, select_data_source
from tcgl_jax.tasks.experiment import Experiment, Outcome
from tcgl_jax.tasks.registry import register_task
from tcgl_jax.tasks.splits import SplitPlan, plan_holdout_splits


def run_retrieval(experiment: Experiment) -> Outcome:
    """Evaluates the recall of the experiment's encoder, and of a baseline."""
    require_labels(experiment.config, experiment.dataset.train, experiment.dataset.test)
    return evaluate_retrieval(experiment, experiment.encoder)


class RetrievalTask(Task[DataSource]):
    """Reads prepared frames for a backbone, and cached features for any other encoder. It trains nothing."""

    config_keys = (*HOLDOUT_KEYS, "eval.feature")

    @override
    def validate_config(self, config: ConfigDict, device_count: int) -> None:
        super().validate_config(config, device_count)
        require_encoder(config)

    @override
    def create_data_source(
        self, config: ConfigDict, collection: VideoCollection, encoder: Encoder | None, workdir: Path
    ) -> DataSource:
        return select_data_source(config, collection, encoder, workdir)

    @override
    def plan_splits(self, config: ConfigDict, source: DataSource) -> SplitPlan:
        return plan_holdout_splits(source, run_retrieval, validate_labels=require_labels)


register_task("retrieval", RetrievalTask())
