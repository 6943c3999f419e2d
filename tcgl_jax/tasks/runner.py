"""The entry points that run a config, or fill its caches ahead of the run."""

from pathlib import Path

import jax
from ml_collections import ConfigDict

from tcgl_jax.config.loading import to_config
from tcgl_jax.config.validation import validate_job_index
from tcgl_jax.data_pipelines.datasets.collection import VideoCollection
from tcgl_jax.data_pipelines.frame_cache.reader import PreparedVideo
from tcgl_jax.reports.scores import Results
from tcgl_jax.runtime import devices, hosts
from tcgl_jax.tasks.registry import get_task
from tcgl_jax.utils.paths import parse_local_or_gcs_path


def run(config: ConfigDict | str | Path, workdir: str | Path) -> Results:
    """Runs the task that a config names, or resumes it if `workdir` already has checkpoints.

    Args:
        config: A config object, which is not modified, the name of a packaged config, or the path of a config file.
        workdir: The directory for checkpoints, metrics and results. It can be a `gs://` path.

    Returns:
        The contents of `results.json`.

    Raises:
        UserError: If the config or the data is invalid, or `workdir` holds a different run.
    """
    config = to_config(config)
    workdir = parse_local_or_gcs_path(workdir)
    task = get_task(config.task)
    if task.trains_backbone:
        devices.enable_memory_preallocation()
    hosts.initialize_distributed(config.hosts)
    task.validate_config(config, jax.device_count())
    return task.run(config, workdir)


def prepare(config: ConfigDict | str | Path, job: int = 0, jobs: int = 1) -> dict[str, PreparedVideo]:
    """Fills the cache with the frames or features that a config's task reads.

    Args:
        config: A config object, the name of a packaged config, or the path of a config file.
        job: The index of this job, which selects the videos that it prepares.
        jobs: The number of parallel jobs that divide the videos among themselves.

    Returns:
        The frame count or the error of each video of this job, by path.

    Raises:
        UserError: If the config is invalid, or `job` is out of range.
    """
    validate_job_index(job, jobs)
    config = to_config(config)
    task = get_task(config.task)
    task.validate_config(config, device_count=1)
    collection = VideoCollection(config.data)
    config, encoder = task.adopt_encoder(config)
    source = task.create_data_source(config, collection, encoder, workdir=Path())
    return dict(source.fill_cache(config, job, jobs))
