"""A substitute for the frame cache and tf.data that decodes videos into memory with OpenCV.

It needs neither TensorFlow nor PyAV, and imports no JAX, so the GPU check and the PyTorch peer can both use it.
"""

import collections
import dataclasses
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from tcgl_jax.data_pipelines.datasets.catalog import Catalog, CatalogEntry
from tcgl_jax.data_pipelines.datasets.dataset import Dataset, Video, build_dataset
from tcgl_jax.data_pipelines.sampling.examples import BatchIterator, ExampleSource
from tcgl_jax.data_pipelines.video.formats import ClipFormat

_MAX_FRAME_COUNT = 250
_DEFAULT_FRAME_RATE = 25
_PREFETCH_BATCH_COUNT = 4

# One video's uint8 frames [T, H, W, C], keyed by C: 1 for grayscale and 3 for RGB.
DecodedVideo = dict[int, np.ndarray]


def _decode_video(path: Path, clip_format: ClipFormat) -> DecodedVideo:
    """Returns the start of a video at the size and frame rate of `clip_format`, or {} if it is unreadable."""
    capture = cv2.VideoCapture(str(path))
    source_frame_rate = capture.get(cv2.CAP_PROP_FPS) or _DEFAULT_FRAME_RATE
    frame_rate_ratio = clip_format.frame_rate / source_frame_rate if clip_format.frame_rate else 1
    frames: list[np.ndarray] = []
    target_frame_count = 0.0
    while len(frames) < _MAX_FRAME_COUNT:
        has_frame, frame = capture.read()
        if not has_frame:
            break
        height, width = (round(side * clip_format.short_side / min(frame.shape[:2])) for side in frame.shape[:2])
        if clip_format.squash_width:
            height, width = clip_format.short_side, clip_format.squash_width
        target_frame_count += frame_rate_ratio
        repeat_count = round(target_frame_count) - len(frames)  # Zero drops the frame.
        frames += [cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA)] * repeat_count
    if not frames:
        return {}
    gray = np.stack([cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY) for frame in frames])
    rgb = np.stack([cv2.cvtColor(frame, cv2.COLOR_BGR2RGB) for frame in frames])
    return {1: gray[..., None], 3: rgb}


def load_dataset(root: Path, catalog: Catalog, clip_format: ClipFormat) -> tuple[Dataset, dict[str, DecodedVideo]]:
    """Decodes the first `_MAX_FRAME_COUNT` frames of each video.

    Args:
        root: The directory to which the catalog's paths are relative.
        catalog: The videos, with their splits assigned.
        clip_format: The frame size and frame rate.

    Returns:
        The dataset, and the frames of each video by its relative path.
    """
    paths = [entry.path for entry in catalog.entries]
    with ThreadPoolExecutor() as executor:
        results = executor.map(lambda path: _decode_video(root / path, clip_format), paths)
        decoded_videos = dict(zip(paths, results, strict=True))

    def describe_video(entry: CatalogEntry) -> Video | str:
        if not decoded_videos[entry.path]:
            return "OpenCV cannot decode it"
        frame_count, height, width, _ = decoded_videos[entry.path][3].shape
        return Video(
            path=entry.path,
            first_frame=0,
            frame_count=frame_count,
            height=height,
            width=width,
            label=entry.label,
            identifiers=(entry.path,),
            frame_rate=clip_format.frame_rate or _DEFAULT_FRAME_RATE,
            group=entry.group,
        )

    return build_dataset(root, catalog, describe_video), decoded_videos


@dataclasses.dataclass(frozen=True)
class InMemoryPipeline:
    """Produces the same batches as `InputPipeline`, on a single host.

    Attributes:
        decoded_videos: The frames from `load_dataset`.
        example_source: The frame indices and crops of each example.
    """

    decoded_videos: dict[str, DecodedVideo]
    example_source: ExampleSource

    def _load_batch(self, positions: Iterable[int]) -> dict[str, np.ndarray]:
        examples = [self.example_source.get_example(position) for position in positions]
        canvas_shape = self.example_source.canvas_shape
        pixels = np.zeros((len(examples), *self.example_source.leading_shape, *canvas_shape), np.uint8)
        for example_pixels, example in zip(pixels, examples, strict=True):
            canvases = example_pixels.reshape(len(example.clips), -1, *canvas_shape)
            for canvas, video, clip in zip(canvases, example.videos, example.clips, strict=True):
                frames = self.decoded_videos[video.path][canvas_shape[-1]]
                top, left, height, width, _ = clip.crop
                frame_indices = video.first_frame + clip.frame_indices
                canvas[:, :height, :width] = frames[frame_indices, top : top + height, left : left + width]
        extras = {name: np.stack([example.extras[name] for example in examples]) for name in examples[0].extras}
        return {"clips": pixels} | extras

    def iterate_batches(
        self, positions: range, batch_size: int, host_index: int = 0, host_count: int = 1
    ) -> BatchIterator:
        """Loads batches in background threads.

        Args:
            positions: The examples to load. The last one is repeated to fill the last batch.
            batch_size: The number of examples in a batch.
            host_index: Unused. `InputPipeline` has it.
            host_count: Unused. `InputPipeline` has it.

        Yields:
            uint8 `clips` and the examples' extra arrays, each with a leading axis of `batch_size`.
        """
        pending_batches = collections.deque[Future[dict[str, np.ndarray]]]()
        with ThreadPoolExecutor(_PREFETCH_BATCH_COUNT) as executor:
            for start in positions[::batch_size]:
                batch_positions = [min(start + offset, positions[-1]) for offset in range(batch_size)]
                pending_batches.append(executor.submit(self._load_batch, batch_positions))
                if len(pending_batches) > _PREFETCH_BATCH_COUNT:
                    yield pending_batches.popleft().result()
            for future in pending_batches:
                yield future.result()
