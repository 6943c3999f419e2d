"""The input (`Experiment`) and the output (`Outcome`) of a task on one split."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from ml_collections import ConfigDict

from tcgl_jax.data_pipelines.datasets.dataset import Dataset, Video
from tcgl_jax.data_pipelines.frame_cache.reader import FrameCacheReader
from tcgl_jax.data_pipelines.sampling.examples import BatchIterator, ExampleSource, create_evaluation_examples
from tcgl_jax.encoders.backbone import BackboneEncoder
from tcgl_jax.encoders.base import Encoder
from tcgl_jax.encoders.serialization.encoder_state import serialize_encoder
from tcgl_jax.encoders.spec import EncoderSpec
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.features.prepared_features import embed_prepared_videos
from tcgl_jax.features.segment_features import SegmentFeatures
from tcgl_jax.reports.scores import Results
from tcgl_jax.runtime.batching import map_over_examples

if TYPE_CHECKING:
    from tcgl_jax.data_pipelines.input_pipeline import InputPipeline

# Maps example positions, the global batch size, the host index and the host count to that host's batches.
BatchFn = Callable[[range, int, int, int], BatchIterator]

_RANDOM_BASELINE_DIMENSIONS = 32


class EmbeddingsWithBaseline(NamedTuple):
    """The embeddings of the same videos from an encoder and from a baseline.

    Attributes:
        encoder: The encoder under evaluation.
        embeddings: Its embeddings, [videos, D].
        baseline_name: The name of the baseline in the results.
        baseline_embeddings: The baseline's embeddings, [videos, baseline D].
    """

    encoder: Encoder
    embeddings: np.ndarray
    baseline_name: str
    baseline_embeddings: np.ndarray


@dataclasses.dataclass(frozen=True)
class Experiment:
    """One config on one split of a dataset. It has either `frames` or `extracted` features.

    Attributes:
        config: The resolved config.
        workdir: The run directory of this split.
        dataset: The readable videos of the split.
        encoder: The encoder that the run starts from, or None for random weights.
        identity: The stored config and the fingerprints of the inputs. Every checkpoint records them, and they
            must match when the run resumes.
        feature_cache: The cache for the embeddings of prepared frames.
        frames: The prepared frames, if the data source is a `FrameSource`.
        extracted: The features of each video, if the data source is a `FeatureSource`.
    """

    config: ConfigDict
    workdir: Path
    dataset: Dataset
    encoder: Encoder | None
    identity: dict[str, Any]
    feature_cache: FeatureCache
    frames: FrameCacheReader = dataclasses.field(default_factory=lambda: FrameCacheReader([]))
    extracted: dict[Video, SegmentFeatures] = dataclasses.field(default_factory=dict)

    @property
    def frozen_encoder(self) -> Encoder:
        """The encoder that computed the `extracted` features."""
        assert self.encoder
        return self.encoder

    @property
    def encoder_spec(self) -> EncoderSpec:
        """The backbone and the clip format that the config describes."""
        return EncoderSpec.from_config(self.config.to_dict())

    def get_pretrained_variables(self) -> dict[str, Any]:
        """Returns the variables of `encoder` without its classifier head, or {} if there is no encoder."""
        if not self.encoder:
            return {}
        variables, _ = serialize_encoder(dataclasses.replace(self.encoder, head={}))
        return variables

    def create_loader(self, examples: ExampleSource) -> "InputPipeline":
        """Returns the input pipeline that loads `examples` from the prepared frames. This imports TensorFlow."""
        from tcgl_jax.data_pipelines.input_pipeline import InputPipeline

        return InputPipeline(self.frames, examples)

    def create_batch_fn(self, examples: ExampleSource) -> BatchFn:
        """Returns a function that iterates over batches of `examples`.

        The loader is created only when that function is called, so TensorFlow's import overlaps with compilation.
        """

        def iterate_batches(positions: range, batch_size: int, host_index: int, host_count: int) -> BatchIterator:
            return self.create_loader(examples).iterate_batches(positions, batch_size, host_index, host_count)

        return iterate_batches

    def create_evaluation_batch_fn(self, videos: Sequence[Video], clip_count: int) -> BatchFn:
        """Returns a function that iterates over batches with `clip_count` evenly spaced clips of each video."""
        return self.create_batch_fn(create_evaluation_examples(videos, self.encoder_spec.clip, clip_count))

    def embed_videos(self, encoder: BackboneEncoder, videos: Sequence[Video], clip_count: int) -> np.ndarray:
        """Embeds prepared videos without the feature cache, for weights that no other run will use.

        Args:
            encoder: The backbone.
            videos: The videos to embed.
            clip_count: The number of clips to average for each video.

        Returns:
            [videos, D].
        """
        embed_fn = encoder.create_sharded_embed_fn("pooled")
        embeddings: np.ndarray = map_over_examples(
            lambda batch: embed_fn(batch["clips"]),
            self.create_evaluation_batch_fn(videos, clip_count),
            len(videos),
            self.config.eval.batch_size,
        )
        return embeddings

    def embed_videos_with_cache(
        self, encoders: Sequence[Encoder], videos: Sequence[Video], feature: str = "pooled"
    ) -> list[np.ndarray]:
        """Embeds `eval.clips` clips of each prepared video, reusing the embeddings in the feature cache.

        Args:
            encoders: The encoders. In an experiment that has `frames`, they are always backbones.
            videos: The videos to embed.
            feature: "pooled" for pooled features, or "map" for flattened feature maps.

        Returns:
            [videos, D] for each encoder.
        """
        clip_count = self.config.eval.clips
        return embed_prepared_videos(
            cast("Sequence[BackboneEncoder]", encoders),
            videos,
            root=self.dataset.root,
            feature_cache=self.feature_cache,
            load_batches=lambda uncached_videos: self.create_evaluation_batch_fn(uncached_videos, clip_count),
            clip_count=clip_count,
            batch_size=self.config.eval.batch_size,
            feature=feature,
        )

    def stack_embeddings(self, videos: Sequence[Video]) -> np.ndarray:
        """Returns the embeddings [videos, D] of `videos` from their `extracted` features."""
        return np.stack([self.extracted[video].embedding for video in videos])

    def embed_with_baseline(
        self, encoder: Encoder | None, videos: Sequence[Video], feature: str = "pooled"
    ) -> EmbeddingsWithBaseline:
        """Embeds videos with an encoder and with a baseline, using the test protocol.

        Args:
            encoder: The encoder to evaluate, or None to evaluate an untrained backbone.
            videos: The videos to embed.
            feature: "pooled" or "map", for a backbone.

        Returns:
            Both embeddings. The baseline is an untrained backbone for prepared frames, and otherwise Gaussian noise.
        """
        if encoder and self.extracted:
            rng = np.random.default_rng(self.config.seed)
            noise = rng.standard_normal((len(videos), _RANDOM_BASELINE_DIMENSIONS), np.float32)
            return EmbeddingsWithBaseline(encoder, self.stack_embeddings(videos), "random features", noise)
        baseline = create_untrained_encoder(self.config)
        embeddings = self.embed_videos_with_cache([encoder, baseline] if encoder else [baseline], videos, feature)
        return EmbeddingsWithBaseline(encoder or baseline, embeddings[0], "untrained", embeddings[-1])

    def create_checkpoint_metadata(self, classes: Sequence[str] = ()) -> dict[str, Any]:
        """Returns the metadata for a checkpoint: `identity`, the model's `classes`, and its training videos.

        The training videos include those of `encoder`, and are None if those are unknown.
        """
        previous_ids = self.encoder.training_video_ids if self.encoder else frozenset()
        video_ids = None
        if previous_ids is not None:
            videos = self.dataset.train + self.dataset.validation
            video_ids = sorted(previous_ids.union(*(video.identifiers for video in videos)))
        return self.identity | {"seen_videos": video_ids, "classes": list(classes)}

    def subsample_videos(self, videos: Sequence[Video]) -> list[Video]:
        """Returns at most `eval.monitor_gallery` of the `videos` in a fixed random order, for validation or reports."""
        indices = np.random.default_rng(0).permutation(len(videos))[: self.config.eval.monitor_gallery]
        return [videos[index] for index in indices]


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The results of a task on one split, and the examples for its report.

    Attributes:
        results: The contents of `results.json`.
        encoder: The encoder that was evaluated.
        queries: The videos that were evaluated.
        gallery: The videos among which the report finds each query's nearest neighbors.
        embeddings: [queries + gallery, D], or None to omit the nearest neighbors and activation maps.
        predictions: The predicted label of each query, or empty to omit the confusion matrix.
        prediction_description: What a prediction is, for the caption of the confusion matrix.
    """

    results: Results
    encoder: Encoder
    queries: Sequence[Video] = ()
    gallery: Sequence[Video] = ()
    embeddings: np.ndarray | None = None
    predictions: Sequence[str] = ()
    prediction_description: str = ""


def get_example_batch(batch_fn: BatchFn) -> dict[str, Any]:
    """Returns a batch with only the first example of `batch_fn`, from which a model can be initialized."""
    return next(batch_fn(range(1), 1, 0, 1))


def create_untrained_encoder(config: ConfigDict) -> BackboneEncoder:
    """Returns the backbone that `config` describes, with random weights from `config.seed`."""
    return BackboneEncoder.from_seed(EncoderSpec.from_config(config.to_dict()), config.seed, config.dtype)


def count_training_overlap(encoder: Encoder, test_videos: Sequence[Video]) -> Results:
    """Returns the number of `test_videos` that `encoder` was trained on as a result, or {} if that is unknown."""
    training_ids = encoder.training_video_ids
    if training_ids is None:
        return {}
    overlap_count = sum(not training_ids.isdisjoint(video.identifiers) for video in test_videos)
    return {"test_videos_seen_in_training": overlap_count}
