import os
import subprocess
import sys

import pytest

# Prints the preallocation setting at the moment when JAX would initialize its backends, and exits.
PRINT_PREALLOCATION_SCRIPT = """
import os, sys, jax._src.xla_bridge as xla_bridge, tcgl_jax
def print_preallocation_and_exit():
    print(os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"), flush=True)
    os._exit(0)
xla_bridge.backends = print_preallocation_and_exit
"""


@pytest.mark.parametrize(
    ("statement", "user_environment", "expected_preallocation"),
    [
        ("tcgl_jax.embed(sys.argv[1], sys.argv[2])", {}, "false"),
        ("tcgl_jax.preview('quickstart')", {}, "false"),
        ("tcgl_jax.run('pretrain', 'unused')", {}, "true"),
        ("tcgl_jax.run('pretrain', 'unused')", {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, "false"),
    ],
)
def test_memory_preallocation_is_enabled_only_for_training(
    tiny_overrides, pretrained_run, statement, user_environment, expected_preallocation
):
    environment = {name: value for name, value in os.environ.items() if "PREALLOCATE" not in name} | user_environment
    class_directory = tiny_overrides["data.path"] / "bob"
    command = [sys.executable, "-c", PRINT_PREALLOCATION_SCRIPT + statement, class_directory, pretrained_run]
    assert subprocess.check_output(command, env=environment, text=True).strip() == expected_preallocation
