"""Renders one pretraining example, after the real input pipeline and the model's preprocessing."""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from tcgl_jax.config.loading import replace_values, to_config
from tcgl_jax.data_pipelines.datasets.collection import VideoCollection
from tcgl_jax.data_pipelines.frame_cache.preparation import resolve_entry
from tcgl_jax.data_pipelines.frame_cache.shards import build_frame_cache
from tcgl_jax.data_pipelines.input_pipeline import InputPipeline
from tcgl_jax.data_pipelines.sampling.clips import CropSampler, split_into_segments
from tcgl_jax.data_pipelines.sampling.examples import create_pretraining_examples
from tcgl_jax.encoders.spec import EncoderSpec
from tcgl_jax.errors import UnreadableVideoError, UserError
from tcgl_jax.models.heads.graphs import GraphAugmentation, build_chain_graph
from tcgl_jax.models.preprocessing.transforms import Preprocessing
from tcgl_jax.reports.preview_figure import GraphViewMasks, draw_preview
from tcgl_jax.tasks.builtin.pretrain import PretrainTask
from tcgl_jax.tasks.networks import build_tcgl
from tcgl_jax.tasks.registry import get_task
from tcgl_jax.tasks.sizing import resolve_network_size

_GENERATED_VIDEO_COUNT = 6
_RNG_KEY_COUNT = 5  # One for the preprocessing, and one for each of two views of two graphs.


def _load_example(config: ConfigDict, preprocessing: Preprocessing) -> tuple[str, np.ndarray, np.ndarray]:
    """Loads the first snippet tuple of the video that `config.seed` selects.

    Returns:
        The video's path, the cropped pixels [snippets, frame-sets, frames, H, W, 3] in [0, 1], and the snippet order
        [snippets].
    """
    collection = VideoCollection(config.data)
    frame_format = EncoderSpec.from_config(config.to_dict()).clip.frame_format
    entries = collection.get_catalog().entries
    entry = entries[np.random.default_rng(config.seed).integers(len(entries))]
    with tempfile.TemporaryDirectory() as cache_directory:
        frames = build_frame_cache(collection.root, [entry.path], frame_format, Path(cache_directory))
        video = resolve_entry(entry, frames.videos[entry.path])
        if isinstance(video, str):
            raise UnreadableVideoError(entry.path, f"{video}. Another --config.seed selects another video.")
        segments = split_into_segments([video], config.data.segment_frames)
        examples = create_pretraining_examples(segments, config.sampling, CropSampler.from_config(config), config.seed)
        (batch,) = InputPipeline(frames, examples).iterate_batches(range(1), batch_size=1)
    grid = batch["grid"][0] if "grid" in batch else None
    pixels = np.asarray(preprocessing.crop(batch["clips"][0], grid))[0]
    rgb_pixels = np.broadcast_to(pixels, (*pixels.shape[:-1], 3))  # A flow input is loaded as grayscale.
    return entry.path, rgb_pixels, batch["order"][0, 0]


def _sample_view_masks(
    augmentation: GraphAugmentation, key: jax.Array, node_count: int, feature_count: int
) -> GraphViewMasks:
    """Applies `augmentation` to a chain graph of ones, and returns the parts that remain."""
    graph = augmentation(key, build_chain_graph(jnp.ones((node_count, feature_count))))
    return GraphViewMasks(
        edges=np.asarray(graph.senders[: node_count - 1] < node_count),  # A removed edge has an out-of-range sender.
        nodes=np.asarray(graph.globals),
        features=np.asarray((graph.nodes != 0).any(0)),
    )


def _to_display_range(inputs: jax.Array) -> np.ndarray:
    """Maps signed `inputs` to [0, 1], with 0 at mid-gray. Non-negative inputs are unchanged."""
    if inputs.min() < 0:
        return np.asarray(0.5 + inputs / (2 * jnp.abs(inputs).max()))
    return np.asarray(inputs)


def preview(config: ConfigDict | str | Path) -> Image.Image:
    """Draws the network input and the graph views of a pretraining config, for one video that its `seed` selects.

    Args:
        config: A config object, the name of a packaged config, or the path of a config file. If `data.path` is
            empty, the video is a generated one.

    Returns:
        An RGB image.

    Raises:
        UserError: If the config is invalid or does not pretrain, or the video cannot be read.
    """
    config = replace_values(to_config(config), {"data.generated_videos": _GENERATED_VIDEO_COUNT})
    task = get_task(config.task)
    if not isinstance(task, PretrainTask):
        raise UserError(f"Only a pretraining config has snippets and graphs to draw, got task={config.task!r}.")
    task.validate_config(config, device_count=1)
    config = resolve_network_size(config, video_count=0)
    model = build_tcgl(config)
    video_path, pixels, order = _load_example(config, model.preprocessing)
    keys = iter(jax.random.split(jax.random.key(config.seed), _RNG_KEY_COUNT))

    snippet_count, frame_set_count = pixels.shape[:2]
    snippets = jnp.asarray(pixels).reshape(1, snippet_count, -1, *pixels.shape[3:])
    inputs = model.preprocessing.compute_channels(snippets, next(keys)).reshape(pixels.shape)
    rows = {"cropped frames": pixels, "snippet input": _to_display_range(inputs)}
    node_counts = {"Snippet graph": snippet_count}
    if frame_set_count > 1:
        node_counts["Frame-set graph"] = frame_set_count
        if not config.loss.intra_reads_map:
            rows["frame-set input"] = _to_display_range(model.preprocessing.to_frame_set_input(inputs))

    feature_count = EncoderSpec.from_config(config.to_dict()).dimensions - config.model.histogram_features
    graphs = {}
    for graph_name, node_count in node_counts.items():
        graphs[graph_name] = [
            _sample_view_masks(augmentation, next(keys), node_count, feature_count)
            for augmentation in model.objective.views
        ]
    title = video_path.encode(errors="replace").decode()  # Matplotlib cannot draw the surrogates of a non-UTF-8 name.
    return draw_preview(title, rows, order, graphs)
