"""The interface that every task implements, and the steps that all tasks share."""

import abc
import logging
from pathlib import Path
from typing import Any, ClassVar

import jax
from ml_collections import ConfigDict

from tcgl_jax.config.keys import COMMON_KEYS
from tcgl_jax.config.loading import flatten_config, replace_values
from tcgl_jax.config.migration import to_stored_config
from tcgl_jax.config.validation import validate_common_keys
from tcgl_jax.data_pipelines.datasets.collection import VideoCollection
from tcgl_jax.encoders.backbone import BackboneEncoder
from tcgl_jax.encoders.base import Encoder
from tcgl_jax.encoders.loading import load_encoder
from tcgl_jax.errors import UserError
from tcgl_jax.models.backbones.registry import validate_backbone
from tcgl_jax.reports.scores import Results
from tcgl_jax.tasks.data_sources import DataSource, FrameSource
from tcgl_jax.tasks.memory_check import fit_to_memory
from tcgl_jax.tasks.sizing import resolve_learning_rate, resolve_network_size
from tcgl_jax.tasks.splits import SplitPlan, run_splits

_log = logging.getLogger(__name__)


class Task[SourceT: DataSource](abc.ABC):
    """One kind of experiment. `builtin/retrieval.py` is a short example.

    A subclass sets `config_keys`, and implements `create_data_source` and `plan_splits`. `run` calls them, and
    provides the run directory, the checks on resuming, `results.json` and `report.html`. An experiment that trains
    with `training.loop.train_and_evaluate` also gets checkpoints and data parallelism. No method modifies its config.

    Attributes:
        config_keys: The dotted keys and whole sections that the task reads, in addition to `COMMON_KEYS`. A run
            stores only these, and only these must match when it resumes.
        trains_backbone: Whether the task can train a backbone on prepared frames. If so, accelerator memory is
            preallocated, and the task must implement `lower_step`.
    """

    config_keys: ClassVar[tuple[str, ...]] = ()
    trains_backbone: ClassVar[bool] = False

    @abc.abstractmethod
    def create_data_source(
        self, config: ConfigDict, collection: VideoCollection, encoder: Encoder | None, workdir: Path
    ) -> SourceT:
        """Returns what the task reads: prepared frames or cached features. It must not read any video yet.

        Args:
            config: The config.
            collection: The videos that `config.data` describes.
            encoder: The encoder that `config.encoder` names, or None if the run starts from random weights.
            workdir: The run directory.
        """

    @abc.abstractmethod
    def plan_splits(self, config: ConfigDict, source: SourceT) -> SplitPlan:
        """Returns the task's splits, and the functions that open and run the experiment on each.

        Args:
            config: The resolved config.
            source: The result of `create_data_source`.
        """

    def validate_config(self, config: ConfigDict, device_count: int) -> None:
        """Checks that `config` can run on `device_count` devices. An override must call this base method first.

        Raises:
            UserError: For the first invalid key.
        """
        validate_common_keys(config)
        validate_backbone(config.model.backbone, config.model.depth)

    def validate_non_backbone_encoder(self, config: ConfigDict, encoder: Encoder) -> None:
        """Checks that the task can use an `encoder` that is not a TCGL backbone, such as a hub model.

        Raises:
            UserError: If it cannot.
        """
        if config.from_scratch or config.eval.feature == "map":
            raise UserError(
                f"encoder={config.encoder} is not a TCGL backbone, which from_scratch and eval.feature=map require."
            )

    def resolve_config(self, config: ConfigDict, encoder: Encoder | None) -> ConfigDict:
        """Returns a copy of `config` with its automatic values filled in. The network size is already resolved."""
        return resolve_learning_rate(config)

    def prepare_encoder(self, config: ConfigDict, encoder: Encoder, workdir: Path) -> Encoder:
        """Returns the encoder for the data source. An override can train a part of it in a subdirectory first."""
        return encoder

    def lower_step(self, config: ConfigDict) -> jax.stages.Lowered:
        """Returns the lowered training step of a task that has `trains_backbone`, without reading any data."""
        raise NotImplementedError(f"{type(self).__name__} does not implement lower_step.")

    def get_stored_config(self, config: ConfigDict) -> dict[str, Any]:
        """Returns the keys of `config` that this task reads, as `config.json` stores them."""
        return to_stored_config(config, (*COMMON_KEYS, *self.config_keys))

    def adopt_encoder(self, config: ConfigDict) -> tuple[ConfigDict, Encoder | None]:
        """Loads `config.encoder`. A TCGL backbone also determines the `model` and `clip` sections.

        Returns:
            The config to use with the encoder, and the encoder. The encoder is None if `config.encoder` is empty or
            `config.from_scratch` is set.

        Raises:
            UserError: If the encoder cannot be loaded, or the task cannot use it.
        """
        if not config.encoder:
            return config, None
        encoder = load_encoder(config.encoder, config.dtype)
        if isinstance(encoder, BackboneEncoder):
            config = replace_values(config, flatten_config(encoder.spec.to_config()))
            _log.info("Using the model and clip config of %s.", config.encoder)
        else:
            self.validate_non_backbone_encoder(config, encoder)
        return config, None if config.from_scratch else encoder

    def run(self, config: ConfigDict, workdir: Path) -> Results:
        """Runs or resumes the task on every split that a validated `config` selects.

        Args:
            config: The config.
            workdir: The run directory.

        Returns:
            The contents of `results.json`.
        """
        config, encoder = self.adopt_encoder(config)
        self.validate_config(config, jax.device_count())  # The encoder may have changed `model` and `clip`.
        collection = VideoCollection(config.data)
        if not config.model.width:
            config = resolve_network_size(config, len(collection.get_catalog().entries), workdir)
        config = self.resolve_config(config, encoder)
        if encoder:
            encoder = self.prepare_encoder(config, encoder, workdir)
        source = self.create_data_source(config, collection, encoder, workdir)
        plan = self.plan_splits(config, source)
        if self.trains_backbone and isinstance(source, FrameSource):
            config = fit_to_memory(config, self.lower_step).config
        return run_splits(config, workdir, plan, self.get_stored_config)
