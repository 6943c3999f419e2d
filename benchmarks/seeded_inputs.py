"""Deterministic batches and weights, so that every implementation starts from the same values."""

from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from tcgl_jax.data_pipelines.sampling.clips import Crop, CropSampler
from tcgl_jax.tasks.networks import get_pretraining_batch_shapes
from tcgl_jax.training.train_step import Batch

_TORCH_NAMES = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
# Flax kernels are [*window, inputs, outputs], and PyTorch's are [outputs, inputs, *window].
_TORCH_AXES_BY_RANK = {5: (4, 3, 0, 1, 2), 2: (1, 0), 1: (0,)}


def make_random_batch(config: ConfigDict) -> Batch:
    """Returns a pretraining batch for `config`, with random pixels and snippet orders and one fixed, flipped crop."""
    rng = np.random.default_rng(0)
    shapes = get_pretraining_batch_shapes(config)
    batch = {
        "clips": rng.integers(0, 256, shapes["clips"].shape, np.uint8),
        "order": rng.random(shapes["order"].shape).argsort().astype(np.int32),
        "sources": np.arange(config.train.batch_size, dtype=np.int32),
    }
    if "grid" in shapes:
        height, width, _ = shapes["clips"].shape[-3:]
        crop_sampler = CropSampler.from_config(config)
        grid = Crop(0, 0, 3 * height // 4, 2 * width // 3, flip=True).compute_grid(crop_sampler.grid_size)
        if crop_sampler.clip_format.crops_to_motion:
            grid /= height  # The positions are fractions of the moving region, not pixels.
        batch["grid"] = np.broadcast_to(grid, shapes["grid"].shape).copy()
    return batch


def make_seeded_variables(variable_shapes: Any) -> Any:
    """Returns random Flax variables that keep activations near unit scale, so that every layer affects the output."""
    rng = np.random.default_rng(0)
    variables = {}
    for path, abstract_array in flatten_dict(variable_shapes).items():
        noise = rng.standard_normal(abstract_array.shape, np.float32)
        if path[-1] == "kernel":
            fan_in = noise.size // noise.shape[-1]
            variables[path] = noise * (2 / fan_in) ** 0.5  # He initialization
        else:
            mean = 1 if path[-1] in ("scale", "var") else 0
            variables[path] = noise / 50 + mean
    return unflatten_dict(variables)


def to_torch_weights(variables: Any) -> dict[str, np.ndarray]:
    """Converts Flax `variables` to the names and layouts of the modules in `benchmarks.peers`."""
    weights = {}
    for (_collection, *module_path, name), array in flatten_dict(variables).items():
        torch_name = ".".join([*module_path, _TORCH_NAMES[name]])
        weights[torch_name] = np.asarray(array).transpose(_TORCH_AXES_BY_RANK[array.ndim])
    return weights
