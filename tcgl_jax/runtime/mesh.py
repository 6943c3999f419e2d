"""Data parallelism: batches are sharded along their first axis, and all other arrays are replicated.

Training uses a global mesh of all devices on all hosts. Inference uses a local mesh, so hosts work independently.
"""

import collections
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from tcgl_jax.runtime.devices import get_devices

_BATCH_AXIS = "batch"


@functools.cache
def _get_global_mesh() -> Mesh:
    # Devices are sorted by host, so that each host holds a contiguous slice of every batch.
    devices = sorted(get_devices(), key=lambda device: (device.process_index, device.id))
    return Mesh(devices, (_BATCH_AXIS,), axis_types=(AxisType.Auto,))


def _create_local_mesh() -> Mesh:
    return Mesh(jax.local_devices(), (_BATCH_AXIS,), axis_types=(AxisType.Auto,))


def get_replicated_sharding() -> NamedSharding:
    """Returns the sharding that replicates an array on all devices of all hosts."""
    return NamedSharding(_get_global_mesh(), PartitionSpec())


def get_batch_sharding() -> NamedSharding:
    """Returns the sharding that splits an array's first axis over all devices of all hosts."""
    return NamedSharding(_get_global_mesh(), PartitionSpec(_BATCH_AXIS))


def replicate(arrays: Any) -> Any:
    """Copies a pytree of host `arrays`, which must be identical on every host, to all devices."""
    return jax.make_array_from_process_local_data(get_replicated_sharding(), arrays)


def prefetch_to_devices(local_batches: Iterable[Any]) -> Iterator[Any]:
    """Transfers batches to the devices one step before they are needed.

    Args:
        local_batches: This host's shard of each batch, as a pytree of NumPy arrays.

    Yields:
        Each global batch, with the sharding of `get_batch_sharding`.
    """
    queue: collections.deque[Any] = collections.deque()
    for local_batch in local_batches:
        queue.append(jax.make_array_from_process_local_data(get_batch_sharding(), local_batch))
        if len(queue) > 1:
            yield queue.popleft()
    yield from queue


def replicate_on_local_devices(arrays: Any) -> Any:
    """Copies a pytree of `arrays` to each device of this host."""
    return jax.device_put(arrays, NamedSharding(_create_local_mesh(), PartitionSpec()))


def shard_on_local_devices(batch: Any) -> Any:
    """Splits the first axis of each array in the pytree `batch` over the devices of this host."""
    return jax.device_put(batch, NamedSharding(_create_local_mesh(), PartitionSpec(_BATCH_AXIS)))
