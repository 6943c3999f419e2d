"""Tests for network access with strace, which also sees FFmpeg's and TensorFlow's native code in every subprocess."""

import shutil
import socket
import subprocess
import sys

import pytest

from tests.support import REPOSITORY_ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")]


def trace_network_calls(log, *arguments):
    """Runs Python with `arguments`, and returns its system calls on internet sockets."""
    strace = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o", log]
    subprocess.run(
        [*strace, sys.executable, *map(str, arguments)], cwd=REPOSITORY_ROOT, check=True, capture_output=True
    )
    return [line for line in log.read_text().splitlines() if "AF_INET" in line]


def connect_to_port(path, port, threads):
    """A job for a decoding worker that opens one loopback connection."""
    socket.create_connection(("127.0.0.1", port)).close()
    yield port


def test_trace_detects_connection_from_decoding_worker(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        script = (
            f"from {__name__} import connect_to_port\n"
            "from tcgl_jax.data_pipelines.video.worker_pool import run_in_worker\n"
            f"run_in_worker(connect_to_port, '.', {server.getsockname()[1]})"
        )
        assert len(trace_network_calls(tmp_path / "log", "-c", script)) == 1


def test_local_commands_make_no_network_calls(tiny_overrides, tiny_hub_directory, tmp_path):
    flags = [f"--config.{key}={value}" for key, value in (tiny_overrides | {"data.cache": tmp_path}).items()]
    for command in (
        ["tcgl_jax.main", "--config=pretrain", f"--workdir={tmp_path}/run", *flags],
        [
            "tcgl_jax.cli",
            "index",
            tiny_overrides["data.path"],
            "--encoder",
            tiny_hub_directory / "xclip",
            "--out",
            tmp_path / "index",
        ],
    ):
        assert trace_network_calls(tmp_path / "log", "-m", *command) == []
