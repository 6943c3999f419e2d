"""Batched inference: batch size selection, and mapping a function over a dataset on one or more hosts."""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from tcgl_jax.runtime import devices, hosts, mesh
from tcgl_jax.utils.progress import create_progress_bar

# Maps (example indices, global batch size, host index, host count) to this host's shard of each batch.
# The last batch is padded to the full size.
PaddedBatchFn = Callable[[range, int, int, int], Iterable[Any]]

_MAX_CONCURRENT_CALLS = 2
# Batch limits per device. A CPU is fastest on batches that fit in its cache: a 16x larger one is over 10% slower.
_CPU_MAX_PIXELS = 1 << 19
_CPU_MAX_CLIPS = 20
_ACCELERATOR_MAX_PIXELS = 1 << 23
_ACCELERATOR_MAX_CLIPS = 512


def get_max_batch_size(pixels_per_clip: int) -> int:
    """Returns the number of clips of `pixels_per_clip` pixels in a batch that saturates all local devices."""
    if devices.get_platform() == "cpu":
        max_pixels, max_clips = _CPU_MAX_PIXELS, _CPU_MAX_CLIPS
    else:
        max_pixels, max_clips = _ACCELERATOR_MAX_PIXELS, _ACCELERATOR_MAX_CLIPS
    clips_per_device = min(max_clips, max(1, max_pixels // pixels_per_clip))
    return clips_per_device * jax.local_device_count()


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


def compute_balanced_batch_size(clip_count: int, pixels_per_clip: int) -> int:
    """Computes the batch size that minimizes the number of batches, and then the padding of the last one.

    Args:
        clip_count: The total number of clips, at least 1.
        pixels_per_clip: Frames x height x width of one clip.

    Returns:
        A multiple of the local device count, at most `get_max_batch_size(pixels_per_clip)`.
    """
    batch_count = math.ceil(clip_count / get_max_batch_size(pixels_per_clip))
    return _round_up(math.ceil(clip_count / batch_count), jax.local_device_count())


def map_concurrently(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Applies `function` to each item, with two calls in flight.

    On a CPU, a single call leaves cores idle between its matrix multiplications, and the second call uses them.

    Args:
        function: A thread-safe function that returns a pytree of arrays.
        items: The inputs. They are consumed lazily, at most three ahead of the results.

    Yields:
        The result for each item, in input order, as a pytree of NumPy arrays.
    """

    def call_and_fetch(item: Any) -> Any:
        return jax.device_get(function(item))

    items = iter(items)
    # The first call runs alone, because it loads the weights and compiles the function.
    yield from map(call_and_fetch, itertools.islice(items, 1))

    pending_results = collections.deque[Future[Any]]()
    with ThreadPoolExecutor(_MAX_CONCURRENT_CALLS) as executor:
        for item in items:
            pending_results.append(executor.submit(call_and_fetch, item))
            if len(pending_results) > _MAX_CONCURRENT_CALLS:
                yield pending_results.popleft().result()
        for future in pending_results:
            yield future.result()


def _concatenate_outputs(batch_outputs: Iterable[Any], row_count: int) -> Any:
    """Concatenates pytrees along the batch axis on the host, and keeps the first `row_count` rows."""
    outputs: list[Any] = []
    for output in batch_outputs:
        # Each output is fetched after the next one is dispatched, which keeps the device busy.
        if outputs:
            outputs[-1] = jax.device_get(outputs[-1])
        outputs.append(output)
    return jax.tree.map(lambda *arrays: np.concatenate(arrays)[:row_count], *jax.device_get(outputs))


def _identity(outputs: Any) -> Any:
    """Returns `outputs`. It is defined at module level so that `jax.jit` reuses its compilations."""
    return outputs


def map_over_examples(
    function: Callable[[Any], Any], make_batches: PaddedBatchFn, example_count: int, batch_size: int
) -> Any:
    """Applies `function` to every example exactly once, in batches that are sharded over all devices of all hosts.

    The last batch is padded so that `function` compiles once, and the outputs for the padding are dropped.
    All hosts must call this function together.

    Args:
        function: Maps a batch to a pytree of arrays [batch_size, ...]. It must process each example independently.
        make_batches: Creates this host's shard of each batch.
        example_count: The number of examples.
        batch_size: The global batch size. It is rounded up to a multiple of the device count.

    Returns:
        A pytree of NumPy arrays [example_count, ...], identical on every host.
    """
    batch_size = _round_up(batch_size, jax.device_count())
    all_gather = jax.jit(_identity, out_shardings=mesh.get_replicated_sharding())
    local_batches = create_progress_bar(
        "Evaluating",
        "batch",
        make_batches(range(example_count), batch_size, *hosts.get_host_index_and_count()),
        total=math.ceil(example_count / batch_size),
        disable=not hosts.is_primary_host(),
    )
    outputs = (all_gather(function(batch)) for batch in mesh.prefetch_to_devices(local_batches))
    return _concatenate_outputs(outputs, example_count)


def map_in_chunks(function: Callable[[np.ndarray], Any], row_count: int, chunk_size: int) -> Any:
    """Applies `function` to the row indices in `range(row_count)`, in equally sized chunks, on this host only.

    Args:
        function: Maps row indices [chunk_size] to a pytree of arrays [chunk_size, ...].
        row_count: The number of rows.
        chunk_size: The maximum number of rows per call. The last chunk is padded by repeating the last index.

    Returns:
        A pytree of NumPy arrays [row_count, ...].
    """
    chunk_size = min(chunk_size, row_count)
    chunks = (np.arange(start, start + chunk_size).clip(0, row_count - 1) for start in range(0, row_count, chunk_size))
    return _concatenate_outputs(map_concurrently(function, chunks), row_count)
