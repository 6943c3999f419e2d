"""A whole `pretrain_cpu` run in PyTorch, from video files to recall at 1, which it prints.

    python -m benchmarks.peers.pretraining_run MODE [--bfloat16] --config.data.path=DIRECTORY [--config.KEY=VALUE ...]

It samples the same clips as tcgl_jax, from the first 250 frames of each video, which it holds in memory. It has no
checkpoints, histogram view, validation, baseline or report.
"""

import argparse
from collections.abc import Sequence

import numpy as np
import torch
from ml_collections import ConfigDict

from benchmarks.in_memory_dataset import DecodedVideo, InMemoryPipeline, load_dataset
from benchmarks.peer_options import PeerOptions
from benchmarks.peers.optimizers import make_optimizer_step
from benchmarks.peers.region_flow import crop_to_motion, make_evaluation_grid
from benchmarks.peers.tcgl import TCGL
from benchmarks.peers.transforms import to_grayscale
from tcgl_jax.config.loading import load_config, parse_overrides
from tcgl_jax.data_pipelines.datasets.collection import VideoCollection
from tcgl_jax.data_pipelines.datasets.dataset import Video
from tcgl_jax.data_pipelines.sampling.clips import CropSampler, split_into_segments
from tcgl_jax.data_pipelines.sampling.examples import create_evaluation_examples, create_pretraining_examples
from tcgl_jax.data_pipelines.video.formats import ClipFormat
from tcgl_jax.evaluation.retrieval import compute_cross_group_metrics
from tcgl_jax.tasks.sizing import resolve_step_count


def _train_model(
    config: ConfigDict, options: PeerOptions, videos: Sequence[Video], decoded_videos: dict[str, DecodedVideo]
) -> TCGL:
    segments = split_into_segments(videos, config.data.segment_frames)
    step_count = resolve_step_count(config, len(segments)).train.steps
    batch_size = config.train.batch_size
    examples = create_pretraining_examples(segments, config.sampling, CropSampler.from_config(config), config.seed)
    pipeline = InMemoryPipeline(decoded_videos, examples)

    torch.manual_seed(config.seed)
    model = TCGL(config, options)
    apply_gradients = make_optimizer_step(model, config.optimizer, fused=False, step_count=step_count)
    compute_loss = torch.compile(model, dynamic=False) if options.mode == "compiled" else model
    for batch in pipeline.iterate_batches(range(step_count * batch_size), batch_size):
        model.zero_grad()
        inputs = [torch.from_numpy(batch[name]) for name in ("clips", "order", "grid")]
        compute_loss(*inputs).backward()
        apply_gradients()
    return model


@torch.no_grad()
def _embed_videos(
    model: TCGL, config: ConfigDict, videos: Sequence[Video], decoded_videos: dict[str, DecodedVideo]
) -> np.ndarray:
    """Returns embeddings [videos, D], each the mean over `config.eval.clips` clips."""
    model.eval()
    examples = create_evaluation_examples(videos, ClipFormat(**config.clip), config.eval.clips)
    pipeline = InMemoryPipeline(decoded_videos, examples)
    grid = make_evaluation_grid(config.model.region_size)
    embeddings = []
    for batch in pipeline.iterate_batches(range(len(videos)), config.eval.batch_size):
        gray = to_grayscale(torch.from_numpy(batch["clips"]).flatten(0, 1) / 255)[..., None]
        clip_embeddings, _ = model.encode_clips(crop_to_motion(gray, grid))
        embeddings.append(clip_embeddings.unflatten(0, (-1, config.eval.clips)).mean(1))
    return torch.cat(embeddings)[: len(videos)].numpy()


def train_and_evaluate(config: ConfigDict, options: PeerOptions) -> dict[str, float]:
    """Pretrains on the training split, and scores retrieval with the test videos as queries.

    Args:
        config: `pretrain_cpu`, with `data.path` set.
        options: How to run the network.

    Returns:
        `recall_at_1` and `mean_average_precision`.
    """
    collection = VideoCollection(config.data)
    dataset, decoded_videos = load_dataset(collection.root, collection.get_split_catalog(1), ClipFormat(**config.clip))
    model = _train_model(config, options, dataset.train, decoded_videos)

    videos = dataset.test + dataset.train + dataset.validation
    embeddings = _embed_videos(model, config, videos, decoded_videos)
    labels = [video.label for video in videos]
    is_query = np.arange(len(videos)) < len(dataset.test)
    return compute_cross_group_metrics(embeddings, labels, groups=range(len(videos)), is_query=is_query)


def main() -> None:
    """Parses the command line, and prints the trained model's recall at 1."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=("channels-last", "contiguous", "compiled"))
    parser.add_argument("--bfloat16", action="store_true")
    args, override_flags = parser.parse_known_args()
    config = load_config("pretrain_cpu", parse_overrides(override_flags))
    print(train_and_evaluate(config, PeerOptions(args.mode, args.bfloat16))["recall_at_1"])


if __name__ == "__main__":
    main()
