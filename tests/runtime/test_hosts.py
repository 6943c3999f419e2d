import os
import socket
import subprocess
import sys

import pytest

PRINT_VISIBLE_DEVICES_SCRIPT = """
import jax, tcgl_jax
from tcgl_jax.runtime import hosts
hosts.initialize_distributed(tcgl_jax.load_config("pretrain", {"hosts.coordinator": "auto"}).hosts)
print(jax.config.values["jax_cuda_visible_devices"])
"""


@pytest.mark.parametrize(("tasks_per_node", "expected_devices"), [("1", "all"), ("2", "0,1")])
def test_initialize_distributed_assigns_all_task_gpus_under_slurm(tasks_per_node, expected_devices):
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        _, free_port = probe_socket.getsockname()
    environment = os.environ | {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_NTASKS": "1",
        "SLURM_PROCID": "0",
        "SLURM_LOCALID": "0",
        "SLURM_NODEID": "0",
        "SLURM_STEP_TASKS_PER_NODE": tasks_per_node,
        "CUDA_VISIBLE_DEVICES": "0,1,2,3",
        "JAX_COORDINATOR_PORT": str(free_port),
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{free_port}",
    }
    output = subprocess.check_output([sys.executable, "-c", PRINT_VISIBLE_DEVICES_SCRIPT], env=environment, text=True)
    assert output.strip() == expected_devices
