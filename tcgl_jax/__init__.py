"""Self-supervised video representations (TCGL), retrieval and few-shot recognition (TARN), on JAX and Flax.

```python
import tcgl_jax

tcgl_jax.build_index("my_videos", "my_index")
hits = tcgl_jax.open_index("my_index").search(text="someone riding a bike")

config = tcgl_jax.load_config("pretrain", {"data.path": "my_videos"})
results = tcgl_jax.run(config, "runs/pretrained")
embeddings = tcgl_jax.load_encoder("runs/pretrained").embed_videos(["a.mp4", "b.mov"])
```

Invalid input raises `UserError`, whose message names the parameter and its value.
"""

import gc
import importlib
from typing import TYPE_CHECKING, Any

from tcgl_jax.errors import UserError

if TYPE_CHECKING:
    from tcgl_jax.config.loading import load_config
    from tcgl_jax.data_pipelines.video.in_memory import Frames
    from tcgl_jax.data_pipelines.video.synthetic import generate_videos
    from tcgl_jax.data_pipelines.video.validation import Checked
    from tcgl_jax.data_pipelines.video.writing import write_video
    from tcgl_jax.encoders.base import Encoder
    from tcgl_jax.encoders.loading import export_encoder, load_encoder
    from tcgl_jax.encoders.registry import register_encoder
    from tcgl_jax.encoders.serialization.torch_import import import_encoder
    from tcgl_jax.features.cache_management import Cached, cache
    from tcgl_jax.index.building import IndexUpdate, build_index, encode_for_index
    from tcgl_jax.index.search import Hit
    from tcgl_jax.index.video_index import Index, open_index
    from tcgl_jax.inference.classification import Prediction, classify
    from tcgl_jax.inference.embedding import Embeddings, embed
    from tcgl_jax.inference.explanation import Explanation, explain
    from tcgl_jax.inference.video_check import check
    from tcgl_jax.models.backbones.registry import register_backbone
    from tcgl_jax.reports.images import frame_strip, save_explanation
    from tcgl_jax.reports.search_page import save_search_page
    from tcgl_jax.server.app import serve
    from tcgl_jax.tasks.base import Task
    from tcgl_jax.tasks.builtin.adapt import adapt
    from tcgl_jax.tasks.preview import preview
    from tcgl_jax.tasks.registry import register_task
    from tcgl_jax.tasks.runner import prepare, run

__version__ = "0.3.0"
__all__ = [
    "Cached",
    "Checked",
    "Embeddings",
    "Encoder",
    "Explanation",
    "Frames",
    "Hit",
    "Index",
    "IndexUpdate",
    "Prediction",
    "Task",
    "UserError",
    "adapt",
    "build_index",
    "cache",
    "check",
    "classify",
    "embed",
    "encode_for_index",
    "explain",
    "export_encoder",
    "frame_strip",
    "generate_videos",
    "import_encoder",
    "load_config",
    "load_encoder",
    "open_index",
    "prepare",
    "preview",
    "register_backbone",
    "register_encoder",
    "register_task",
    "run",
    "save_explanation",
    "save_search_page",
    "serve",
    "write_video",
]

# Public names are imported on first access, so that `--help` imports no JAX and inference imports no TensorFlow.
_MODULE_BY_NAME = {
    "Cached": "features.cache_management",
    "Checked": "data_pipelines.video.validation",
    "Embeddings": "inference.embedding",
    "Encoder": "encoders.base",
    "Explanation": "inference.explanation",
    "Frames": "data_pipelines.video.in_memory",
    "Hit": "index.search",
    "Index": "index.video_index",
    "IndexUpdate": "index.building",
    "Prediction": "inference.classification",
    "Task": "tasks.base",
    "adapt": "tasks.builtin.adapt",
    "build_index": "index.building",
    "cache": "features.cache_management",
    "check": "inference.video_check",
    "classify": "inference.classification",
    "embed": "inference.embedding",
    "encode_for_index": "index.building",
    "explain": "inference.explanation",
    "export_encoder": "encoders.loading",
    "frame_strip": "reports.images",
    "generate_videos": "data_pipelines.video.synthetic",
    "import_encoder": "encoders.serialization.torch_import",
    "load_config": "config.loading",
    "load_encoder": "encoders.loading",
    "open_index": "index.video_index",
    "prepare": "tasks.runner",
    "preview": "tasks.preview",
    "register_backbone": "models.backbones.registry",
    "register_encoder": "encoders.registry",
    "register_task": "tasks.registry",
    "run": "tasks.runner",
    "save_explanation": "reports.images",
    "save_search_page": "reports.search_page",
    "serve": "server.app",
    "write_video": "data_pipelines.video.writing",
}


def __getattr__(name: str) -> Any:
    """Imports and returns the public object `name`."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    was_gc_enabled = gc.isenabled()
    gc.disable()  # Garbage collection takes a fifth of the time to import JAX, and frees nothing.
    try:
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
    finally:
        if was_gc_enabled:
            gc.enable()
