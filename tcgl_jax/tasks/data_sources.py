"""The two inputs that a task can read: prepared frames for a backbone, or a frozen encoder's cached features."""

import abc
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from tcgl_jax.data_pipelines.datasets.catalog import EMPTY_TIME_RANGE_REASON, WHOLE_FILE, Catalog, CatalogEntry
from tcgl_jax.data_pipelines.datasets.collection import VideoCollection
from tcgl_jax.data_pipelines.datasets.dataset import Video, build_dataset, get_video_identifiers
from tcgl_jax.data_pipelines.frame_cache.reader import PreparedVideo
from tcgl_jax.encoders.backbone import BackboneEncoder
from tcgl_jax.encoders.base import ClipSelection, Encoder
from tcgl_jax.encoders.pinning import pin_encoder
from tcgl_jax.encoders.spec import EncoderSpec
from tcgl_jax.errors import UnreadableVideoError
from tcgl_jax.features.cache import FEATURES_DIRECTORY_NAME, FeatureCache
from tcgl_jax.features.extraction import ExtractionRequest
from tcgl_jax.features.segment_features import SegmentFeatures
from tcgl_jax.runtime import hosts
from tcgl_jax.tasks.experiment import Experiment
from tcgl_jax.tasks.run_directory import RunDirectory
from tcgl_jax.utils.files import compute_fingerprint
from tcgl_jax.utils.locking import advisory_lock


class DataSource(abc.ABC):
    """Reads the videos of a collection in the form that a task needs.

    Args:
        collection: The videos and their splits.
    """

    def __init__(self, collection: VideoCollection) -> None:
        self.collection = collection

    @abc.abstractmethod
    def open_experiment(self, config: ConfigDict, run_directory: RunDirectory, catalog: Catalog) -> Experiment:
        """Reads the videos of one split, and starts or resumes the run on them.

        Args:
            config: The config of the split.
            run_directory: The run directory of the split.
            catalog: The videos, each assigned to train, validation or test.

        Raises:
            UserError: If the run in `run_directory` started with other videos or another encoder.
        """

    @abc.abstractmethod
    def fill_cache(self, config: ConfigDict, job_index: int, job_count: int) -> dict[str, PreparedVideo]:
        """Caches the videos of one of `job_count` parallel jobs, and returns their frame counts or errors by path."""


class FrameSource(DataSource):
    """Reads prepared frames from the frame cache. Its methods import TensorFlow, so they do so lazily.

    Args:
        collection: The videos and their splits.
        backbone: The encoder that the run starts from, or None for random weights.
    """

    def __init__(self, collection: VideoCollection, backbone: BackboneEncoder | None) -> None:
        super().__init__(collection)
        self._backbone = backbone

    def open_experiment(self, config: ConfigDict, run_directory: RunDirectory, catalog: Catalog) -> Experiment:
        """Prepares any missing frames of `catalog`, and returns an experiment that has `frames`."""
        from tcgl_jax.data_pipelines.frame_cache.preparation import load_prepared_dataset

        frame_format = EncoderSpec.from_config(config.to_dict()).clip.frame_format
        dataset, frames = load_prepared_dataset(
            self.collection, catalog, frame_format, run_directory.read_unreadable_videos()
        )
        identity = run_directory.start_run(
            data=dataset.compute_fingerprint(), encoder=self._backbone.weights_fingerprint if self._backbone else None
        )
        feature_cache = FeatureCache(self.collection.cache_directory)
        return Experiment(config, run_directory.path, dataset, self._backbone, identity, feature_cache, frames)

    def fill_cache(self, config: ConfigDict, job_index: int, job_count: int) -> dict[str, PreparedVideo]:
        """Prepares the frames of one job's videos."""
        from tcgl_jax.data_pipelines.frame_cache.preparation import prepare_job_shards

        frame_format = EncoderSpec.from_config(config.to_dict()).clip.frame_format
        return prepare_job_shards(self.collection, frame_format, job_index, job_count)


class _VideoFeatures(NamedTuple):
    """The features of one catalog entry, and the short digest of its file."""

    features: SegmentFeatures
    short_digest: str


class FeatureSource(DataSource):
    """Reads a frozen encoder's features through the feature cache. All the splits share them in memory.

    Args:
        collection: The videos and their splits.
        encoder: The encoder that computes the features.
        clip_selection: Which clips of each video to encode.
        workdir: The top-level run directory, which holds one copy of the encoder for all the splits.
        pinned_encoder: The encoder to record as the base of the run's model, if that is not `encoder`.
    """

    def __init__(
        self,
        collection: VideoCollection,
        encoder: Encoder,
        clip_selection: ClipSelection,
        workdir: Path,
        pinned_encoder: Encoder | None = None,
    ) -> None:
        super().__init__(collection)
        self.encoder = encoder
        self._clip_selection = clip_selection
        self._workdir = workdir
        self._pinned_encoder = pinned_encoder or encoder
        self._results: dict[ExtractionRequest, _VideoFeatures | str] = {}

    def _list_entries(self) -> list[CatalogEntry]:
        """Returns every entry that any split can contain."""
        catalogs = [self.collection.get_catalog(number) for number in self.collection.get_split_numbers()]
        return [entry for catalog in catalogs for entry in catalog.entries]

    def _create_request(self, entry: CatalogEntry) -> ExtractionRequest:
        """Returns the request that encodes `entry` as a single segment."""
        return ExtractionRequest(self.collection.root / entry.path, entry.time_range or WHOLE_FILE)

    def _reduce_segments(
        self, request: ExtractionRequest, segments: list[SegmentFeatures], full_digest: str
    ) -> SegmentFeatures:
        """Returns the features to keep in memory for a video, given all its `segments`."""
        return segments[0]

    def _extract_features(self, entries: Sequence[CatalogEntry]) -> dict[CatalogEntry, _VideoFeatures | str]:
        """Returns the features of each entry, or the reason why it has none."""
        feature_cache = FeatureCache(self.collection.cache_directory)
        requests = [request for request in map(self._create_request, entries) if request not in self._results]
        for request_index, result in self.encoder.extract(requests, self._clip_selection, feature_cache):
            request = requests[request_index]
            if isinstance(result, UnreadableVideoError):
                self._results[request] = result.reason
            elif not result:
                self._results[request] = EMPTY_TIME_RANGE_REASON
            elif digests := feature_cache.get_digests(Path(str(request.video))):
                features = self._reduce_segments(request, result, digests.full_digest)
                self._results[request] = _VideoFeatures(features, digests.short_digest)
            else:
                self._results[request] = "it cannot be read any more"
        return {entry: self._results[self._create_request(entry)] for entry in entries}

    def _extract_on_all_hosts(self, entries: Sequence[CatalogEntry]) -> None:
        """Encodes this host's shard of `entries`, then waits for each other shard and reads it from the cache."""
        host_index, host_count = hosts.get_host_index_and_count()
        lock_directory = self.collection.cache_directory / FEATURES_DIRECTORY_NAME
        lock_directory.mkdir(parents=True, exist_ok=True)
        for offset in range(host_count):
            shard = _select_shard(entries, (host_index + offset) % host_count, host_count)
            shard_name = compute_fingerprint([entry.path for entry in shard])
            with advisory_lock(lock_directory / f"{shard_name}.lock"):
                self._extract_features(shard)

    def _create_video(self, entry: CatalogEntry, result: _VideoFeatures) -> Video:
        segment = result.features.segment
        frame_rate = segment.frame_count / (segment.end - segment.start)
        return Video(
            path=entry.path,
            first_frame=round(segment.start * frame_rate),
            frame_count=segment.frame_count,
            height=self.encoder.frame_size,
            width=self.encoder.frame_size,
            label=entry.label,
            identifiers=get_video_identifiers(result.short_digest, entry),
            frame_rate=frame_rate,
            group=entry.group,
        )

    def open_experiment(
        self, config: ConfigDict, run_directory: RunDirectory, catalog: Catalog, **fingerprints: str
    ) -> Experiment:
        """Extracts any missing features of `catalog`, and returns an experiment that has `extracted` features.

        `fingerprints` identify any further inputs that must not change when the run resumes.
        """
        _, host_count = hosts.get_host_index_and_count()
        if host_count > 1:
            self._extract_on_all_hosts(catalog.entries)
        results = self._extract_features(catalog.entries)
        features_by_video: dict[Video, SegmentFeatures] = {}

        def read_video(entry: CatalogEntry) -> Video | str:
            result = results[entry]
            if isinstance(result, str):
                return result
            video = self._create_video(entry, result)
            features_by_video[video] = result.features
            return video

        dataset = build_dataset(self.collection.root, catalog, read_video, run_directory.read_unreadable_videos())
        identity = run_directory.start_run(
            data=dataset.compute_fingerprint(),
            encoder=run_directory.get_encoder_identity("encoder", self.encoder),
            **fingerprints,
        )
        identity["encoder"] = pin_encoder(self._pinned_encoder, self._workdir, run_directory.path)
        identity["features"] = self.encoder.dimensions
        feature_cache = FeatureCache(self.collection.cache_directory)
        return Experiment(
            config, run_directory.path, dataset, self.encoder, identity, feature_cache, extracted=features_by_video
        )

    def fill_cache(self, config: ConfigDict, job_index: int, job_count: int) -> dict[str, PreparedVideo]:
        """Extracts the features of one job's videos."""
        entries = _select_shard(self._list_entries(), job_index, job_count)
        videos = {}
        for entry, result in self._extract_features(entries).items():
            if isinstance(result, str):
                videos[entry.path] = PreparedVideo(entry.path, error=result)
            else:
                videos[entry.path] = PreparedVideo(entry.path, result.features.segment.frame_count)
        return videos


def _select_shard(entries: Sequence[CatalogEntry], shard_index: int, shard_count: int) -> list[CatalogEntry]:
    """Returns one shard of `entries`. All the time ranges of a file are in the same shard."""
    all_paths = sorted({entry.path for entry in entries})
    shard_paths = set(all_paths[shard_index::shard_count])
    return [entry for entry in entries if entry.path in shard_paths]


def select_data_source(
    config: ConfigDict, collection: VideoCollection, encoder: Encoder | None, workdir: Path
) -> DataSource:
    """Returns prepared frames for a TCGL backbone or no encoder, and cached features for any other encoder.

    The arguments are those of `Task.create_data_source`. The features cover `eval.clips` clips of each video.
    """
    if encoder is None or isinstance(encoder, BackboneEncoder):
        return FrameSource(collection, encoder)
    return FeatureSource(collection, encoder, ClipSelection(max_clips=config.eval.clips), workdir)
