"""Assigns a node's GPUs to the processes that Slurm or Open MPI launches on it."""

import re
from collections.abc import Mapping

# If any of these is set to a value other than "none", Slurm exposes to each task only the GPUs bound to it.
_SLURM_GPU_BINDING_ENV_VARS = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND")


def _parse_tasks_per_node(run_length_encoding: str) -> list[int]:
    """Expands Slurm's run-length encoding of task counts, for example "2(x3),1" to [2, 2, 2, 1]."""
    task_counts = []
    for task_count, node_count in re.findall(r"(\d+)(?:\(x(\d+)\))?", run_length_encoding):
        task_counts += [int(task_count)] * int(node_count or 1)
    return task_counts


def _get_local_rank_and_size(environment: Mapping[str, str]) -> tuple[int, int]:
    """Returns this process's rank among the processes on its node, and the number of those processes."""
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:
        return int(environment["OMPI_COMM_WORLD_LOCAL_RANK"]), int(environment["OMPI_COMM_WORLD_LOCAL_SIZE"])
    if "SLURM_STEP_TASKS_PER_NODE" in environment:
        task_counts = _parse_tasks_per_node(environment["SLURM_STEP_TASKS_PER_NODE"])
        return int(environment["SLURM_LOCALID"]), task_counts[int(environment["SLURM_NODEID"])]
    local_rank = int(environment.get("SLURM_LOCALID", 0))
    tasks_per_node = int(environment.get("SLURM_NTASKS", 1)) // int(environment.get("SLURM_NNODES", 1))
    return local_rank, max(local_rank + 1, tasks_per_node)


def _has_slurm_gpu_binding(environment: Mapping[str, str]) -> bool:
    return any(environment.get(name, "none").split(":")[-1] != "none" for name in _SLURM_GPU_BINDING_ENV_VARS)


def get_local_device_ids(environment: Mapping[str, str]) -> list[int] | None:
    """Divides the node's visible GPUs evenly among its processes.

    Args:
        environment: This process's environment variables.

    Returns:
        The `local_device_ids` argument for `jax.distributed.initialize`. An empty list selects all visible GPUs.
        None leaves the choice to JAX, which follows `JAX_LOCAL_DEVICE_IDS` or assigns one GPU per process.
    """
    if "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    local_rank, local_size = _get_local_rank_and_size(environment)
    if local_size == 1 or _has_slurm_gpu_binding(environment):
        return []
    visible_devices = environment.get("CUDA_VISIBLE_DEVICES")
    if not visible_devices:
        return None
    # This is 0 if a wrapper script has already restricted each process to its own GPU.
    gpus_per_process = len(visible_devices.split(",")) // local_size
    return list(range(local_rank * gpus_per_process, (local_rank + 1) * gpus_per_process))
