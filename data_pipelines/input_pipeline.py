"""The tf.data input pipeline. It reads and decodes only the frames that each example samples."""

import dataclasses
import math
from collections.abc import Callable

import loky
import numpy as np

from tcgl_jax.data_pipelines.cpu_tensorflow import tf
from tcgl_jax.data_pipelines.frame_cache.reader import FrameCacheReader
from tcgl_jax.data_pipelines.sampling import decoded_frame_cache
from tcgl_jax.data_pipelines.sampling.examples import BatchIterator, ExampleSource

_PREFETCH_BATCH_COUNT = 2

# Maps an example's position to its pixels, followed by its extras.
_LoadFn = Callable[[tf.Tensor], list[tf.Tensor]]


@dataclasses.dataclass(frozen=True)
class InputPipeline:
    """Loads batches of examples from the frame cache.

    For training, a collection that fits in memory is decoded only once, by `DecodedFrameCache`.

    Attributes:
        reader: The prepared frames.
        example_source: The frames and crops of each example.
    """

    reader: FrameCacheReader
    example_source: ExampleSource

    def _read_encoded_example(self, position: np.ndarray) -> list[np.ndarray]:
        """Returns JPEGs `[clips, T]`, crop windows `[clips, 4]` and the extras."""
        videos, clips, extras = self.example_source.get_example(int(position))
        jpegs = [
            self.reader.read_jpegs(video.path, video.first_frame + clip.frame_indices)
            for video, clip in zip(videos, clips, strict=True)
        ]
        windows = [(crop.top, crop.left, crop.height, crop.width) for _, crop in clips]
        return [np.array(jpegs, object), np.array(windows, np.int32), *extras.values()]

    def _decode_clip(self, jpegs: tf.Tensor, window: tf.Tensor) -> list[tf.Tensor]:
        """Returns blocks that concatenate to `[T * H, W, C]`. The caller concatenates once, since each time copies."""
        canvas_height, canvas_width, channel_count = self.example_source.canvas_shape
        dct_method = "INTEGER_ACCURATE" if self.example_source.exact_decoding else ""
        frames = [
            tf.io.decode_and_crop_jpeg(jpeg, window, channel_count, dct_method=dct_method) for jpeg in tf.unstack(jpegs)
        ]
        if self.example_source.crops_fill_canvas:
            return frames
        # Pads with `tf.concat`, which copies contiguous blocks, whereas `tf.pad` copies one element at a time.
        crop_height, crop_width = window[2], window[3]
        bottom_padding = tf.zeros((canvas_height - crop_height, crop_width, channel_count), tf.uint8)
        right_padding = tf.zeros((len(frames) * canvas_height, canvas_width - crop_width, channel_count), tf.uint8)
        stacked_frames = tf.concat([block for frame in frames for block in (frame, bottom_padding)], 0)
        return [tf.concat([stacked_frames, right_padding], 1)]

    def _create_jpeg_load_fn(self, extra_dtypes: list[tf.DType]) -> _LoadFn:
        """Returns a function that decodes an example's JPEGs on every call."""
        clip_count = len(self.example_source.get_example(0).clips)
        frames_per_clip = math.prod(self.example_source.leading_shape) // clip_count
        output_dtypes = [tf.string, tf.int32, *extra_dtypes]
        decode_clip = tf.function(self._decode_clip, autograph=False)  # Traced once for all clips.

        def load_example(position: tf.Tensor) -> list[tf.Tensor]:
            jpegs, windows, *extras = tf.numpy_function(
                self._read_encoded_example, [position], output_dtypes, stateful=False
            )
            jpegs = tf.ensure_shape(jpegs, (clip_count, frames_per_clip))
            windows = tf.ensure_shape(windows, (clip_count, 4))
            blocks = []
            for clip_jpegs, window in zip(tf.unstack(jpegs), tf.unstack(windows), strict=True):
                blocks += decode_clip(clip_jpegs, window)
            return [tf.concat(blocks, 0), *extras]

        return load_example

    def _create_cached_load_fn(self, extra_dtypes: list[tf.DType]) -> _LoadFn:
        """Returns a function that crops an example from decoded frames in memory."""
        canvas_shape = self.example_source.canvas_shape
        cache = decoded_frame_cache.DecodedFrameCache(self.reader, channel_count=canvas_shape[-1])

        def read_example(position: np.ndarray) -> list[np.ndarray]:
            videos, clips, extras = self.example_source.get_example(int(position))
            pixels = np.zeros((len(clips), len(clips[0].frame_indices), *canvas_shape), np.uint8)
            for canvas, video, clip in zip(pixels, videos, clips, strict=True):
                canvas[:, : clip.crop.height, : clip.crop.width] = cache.read_clip(video.path, video.first_frame, clip)
            return [pixels, *extras.values()]

        return lambda position: tf.numpy_function(read_example, [position], [tf.uint8, *extra_dtypes], stateful=False)

    def iterate_batches(
        self, positions: range, batch_size: int, host_index: int = 0, host_count: int = 1
    ) -> BatchIterator:
        """Loads this host's slice of each global batch. The result is independent of the number of threads.

        Args:
            positions: The consecutive example positions to load. The last batch is padded with the last example.
            batch_size: The global batch size, which must be a multiple of `host_count`.
            host_index: This host, from 0 to `host_count - 1`.
            host_count: The number of hosts.

        Yields:
            uint8 "clips" `[batch_size // host_count, *leading_shape, *canvas_shape]`, and the batched extras.
        """
        source = self.example_source
        host_batch_size = batch_size // host_count
        extra_dtypes = {name: tf.as_dtype(value.dtype) for name, value in source.get_example(0).extras.items()}
        if not source.exact_decoding and decoded_frame_cache.fits_in_memory(self.reader, source.canvas_shape[-1]):
            load_example = self._create_cached_load_fn(list(extra_dtypes.values()))
        else:
            load_example = self._create_jpeg_load_fn(list(extra_dtypes.values()))

        def load_row(row_index: tf.Tensor) -> dict[str, tf.Tensor]:
            batch_index, index_in_batch = row_index // host_batch_size, row_index % host_batch_size
            position = positions.start + batch_index * batch_size + host_index * host_batch_size + index_in_batch
            pixels, *extras = load_example(tf.minimum(position, positions[-1]))
            clips = tf.reshape(pixels, (*source.leading_shape, *source.canvas_shape))
            return {"clips": clips, **dict(zip(extra_dtypes, extras, strict=True))}

        options = tf.data.Options()
        # Examples are already loaded in parallel, so threads within an op would only add synchronization.
        options.threading.max_intra_op_parallelism = 1
        # The autotuner's thread can be asleep when the data ends, which delays shutdown by up to a minute.
        options.autotune.enabled = False
        batch_count = math.ceil(len(positions) / batch_size)
        dataset = tf.data.Dataset.range(batch_count * host_batch_size)
        dataset = dataset.map(
            tf.autograph.experimental.do_not_convert(load_row),
            num_parallel_calls=2 * loky.cpu_count(),
            deterministic=True,
        )
        dataset = dataset.batch(host_batch_size).prefetch(_PREFETCH_BATCH_COUNT).with_options(options)
        yield from dataset.as_numpy_iterator()
