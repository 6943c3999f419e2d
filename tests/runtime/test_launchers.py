import pytest
from hypothesis import given
from hypothesis import strategies as st

from tcgl_jax.runtime.launchers import get_local_device_ids

FOUR_GPUS = {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}


def make_slurm_environment(tasks_per_node, node_id=0, local_id=0, **other_variables):
    return {
        "SLURM_STEP_TASKS_PER_NODE": tasks_per_node,
        "SLURM_NODEID": str(node_id),
        "SLURM_LOCALID": str(local_id),
        **other_variables,
    }


@pytest.mark.parametrize(
    ("environment", "expected_ids"),
    [
        ({}, []),
        (make_slurm_environment("1(x4)", node_id=3, **FOUR_GPUS), []),
        (make_slurm_environment("1(x4)"), []),
        (make_slurm_environment("4(x2)", node_id=1, local_id=2, **FOUR_GPUS), [2]),
        (make_slurm_environment("4(x2),2", node_id=2, local_id=1, **FOUR_GPUS), [2, 3]),
        (make_slurm_environment("4", local_id=2), None),
        (make_slurm_environment("4", local_id=2, CUDA_VISIBLE_DEVICES="0"), []),
        (make_slurm_environment("2", local_id=1, CUDA_VISIBLE_DEVICES="0,1", SLURM_GPUS_PER_TASK="2"), []),
        (make_slurm_environment("2", local_id=1, SLURM_TRES_BIND="gres/gpu:none", **FOUR_GPUS), [2, 3]),
        ({"SLURM_NTASKS": "8", "SLURM_NNODES": "2", "SLURM_LOCALID": "3", **FOUR_GPUS}, [3]),
        ({"SLURM_NTASKS": "2", "SLURM_NNODES": "2", "SLURM_LOCALID": "0", **FOUR_GPUS}, []),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "1", **FOUR_GPUS}, [2, 3]),
        (make_slurm_environment("1", JAX_LOCAL_DEVICE_IDS="1", **FOUR_GPUS), None),
    ],
)
def test_get_local_device_ids_follows_launcher_environment(environment, expected_ids):
    assert get_local_device_ids(environment) == expected_ids


@given(st.integers(2, 8), st.integers(1, 4))
def test_get_local_device_ids_assigns_each_gpu_once(task_count, gpus_per_task):
    gpu_ids = list(range(task_count * gpus_per_task))
    visible_devices = ",".join(map(str, gpu_ids))
    assigned_ids = []
    for local_id in range(task_count):
        environment = make_slurm_environment(str(task_count), local_id=local_id, CUDA_VISIBLE_DEVICES=visible_devices)
        assigned_ids += get_local_device_ids(environment)
    assert assigned_ids == gpu_ids
