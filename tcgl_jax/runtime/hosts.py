"""Multi-host runs: initialization and collective operations on host values.

A host is one JAX process. All hosts must call a collective operation together, or the callers block.
"""

import os

import jax
import numpy as np
from jax.experimental import multihost_utils
from ml_collections import ConfigDict

from tcgl_jax.errors import UserError
from tcgl_jax.runtime.launchers import get_local_device_ids

_MAX_BROADCAST_TEXT_BYTES = 2000


def initialize_distributed(hosts_config: ConfigDict) -> None:
    """Connects this process to the other hosts. Call it before any JAX computation.

    Args:
        hosts_config: The `hosts` section of a config. If its `coordinator` is empty, this function does nothing.
            If it is "auto", JAX detects the cluster.

    Raises:
        UserError: If the connection fails.
    """
    coordinator = hosts_config.coordinator
    if not coordinator or jax.distributed.is_initialized():
        return
    # JAX listens on all network interfaces by default, which a single-machine run does not need.
    bind_address = coordinator if coordinator.startswith(("localhost:", "127.")) else None
    # The preemption service replaces the SIGTERM handler with one that only sets a flag, so the job would not stop.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        local_device_ids = get_local_device_ids(os.environ)
        if coordinator == "auto":
            jax.distributed.initialize(local_device_ids=local_device_ids)
        else:
            jax.distributed.initialize(
                coordinator,
                num_processes=hosts_config.count,
                process_id=hosts_config.index,
                local_device_ids=local_device_ids,
                coordinator_bind_address=bind_address,
            )
    except (ValueError, RuntimeError) as error:
        raise UserError(f"Cannot join the other hosts with hosts.coordinator={coordinator}: {error}") from error


def is_primary_host() -> bool:
    """Returns whether this is host 0, which writes the run's files. Checkpoints are saved by all hosts together."""
    return jax.process_index() == 0


def get_host_index_and_count() -> tuple[int, int]:
    """Returns the index of this host and the total number of hosts."""
    return jax.process_index(), jax.process_count()


def is_true_on_any_host(flag: bool) -> bool:
    """Returns the logical OR of `flag` over all hosts. This is a collective operation."""
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.array(flag)).any())


def is_true_on_all_hosts(flag: bool) -> bool:
    """Returns the logical AND of `flag` over all hosts. This is a collective operation."""
    return not is_true_on_any_host(not flag)


def broadcast_arrays[Arrays](arrays: Arrays) -> Arrays:
    """Returns the primary host's pytree of NumPy `arrays` on every host. All hosts must pass the same shapes."""
    if jax.process_count() == 1:
        return arrays
    return multihost_utils.broadcast_one_to_all(arrays)


def broadcast_text(text: str) -> str:
    """Returns the primary host's `text` on every host. With several hosts it is truncated to 2,000 bytes."""
    if jax.process_count() == 1:
        return text
    padded_text = text.encode(errors="replace")[:_MAX_BROADCAST_TEXT_BYTES].ljust(_MAX_BROADCAST_TEXT_BYTES)
    primary_bytes = broadcast_arrays(np.frombuffer(padded_text, np.uint8))
    return primary_bytes.astype(np.uint8).tobytes().decode(errors="replace").rstrip()
