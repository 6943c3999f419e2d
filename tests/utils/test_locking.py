"""Tests for shared directories on file systems with no locks, or with only node-local locks."""

import contextlib
import errno
import fcntl
import itertools
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from tcgl_jax import UserError, build_index, write_video
from tcgl_jax.cli import console
from tcgl_jax.data_pipelines.frame_cache import shards
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.utils import locking
from tcgl_jax.utils.locking import LockHeldError, exclusive_writer
from tests.support import FIXTURES_DIRECTORY, REPOSITORY_ROOT, make_seeded_clips

EXIT_WHILE_HOLDING_LEASE_SCRIPT = """
import os, pathlib, sys
from tcgl_jax.utils import locking

with locking.exclusive_writer(pathlib.Path(sys.argv[1])):
    os._exit(0)
"""
LOSE_LEASE_SCRIPT = """
import pathlib, sys, time
from tcgl_jax.utils import locking

locking.HEARTBEAT_SECONDS = 0.01
directory = pathlib.Path(sys.argv[1])
with locking.exclusive_writer(directory):
    next(directory.glob(".writer-*")).rename(directory / ".writer-other")
    time.sleep(30)
"""


def run_script(script, directory):
    command = [sys.executable, "-c", script, directory]
    return subprocess.run(command, capture_output=True, text=True, cwd=REPOSITORY_ROOT)


@pytest.mark.usefixtures("unreliable_locks")
def test_exclusive_writer_rejects_second_writer_without_reliable_locks(tmp_path):
    with exclusive_writer(tmp_path), pytest.raises(LockHeldError), exclusive_writer(tmp_path):
        pass
    with exclusive_writer(tmp_path):
        assert len(list(tmp_path.glob(".writer-*"))) == 1
    assert not list(tmp_path.glob(".writer-*"))


@pytest.mark.usefixtures("unreliable_locks")
def test_lease_of_unresponsive_host_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "LEASE_TIMEOUT_SECONDS", 0.1)
    (tmp_path / ".lock").write_text("1\nanother-host\n")  # A stale lock file, as the filelock package writes it.
    lease = tmp_path / ".writer-00000000-1-0"
    lease.touch()
    with exclusive_writer(tmp_path):
        assert not lease.exists()


def test_lease_of_exited_process_is_removed_without_waiting(tmp_path, monkeypatch):
    run_script(EXIT_WHILE_HOLDING_LEASE_SCRIPT, tmp_path).check_returncode()
    (lease,) = tmp_path.glob(".writer-*")
    monkeypatch.setattr(locking.time, "sleep", mock.Mock(side_effect=AssertionError))
    with exclusive_writer(tmp_path):
        assert not lease.exists()


def test_writer_exits_after_losing_lease(tmp_path):
    process = run_script(LOSE_LEASE_SCRIPT, tmp_path)
    assert process.returncode == 1
    assert "took over" in process.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("unreliable_locks")
def test_two_hosts_build_same_shard_without_reliable_locks(tmp_path, monkeypatch):
    """The second host runs from start to finish while the first is in the middle of the shard."""
    write_video(tmp_path / "videos/a.mp4", make_seeded_clips((5, 16, 16, 3)), 25)
    readers = []
    update_counter = itertools.count()

    def run_host():
        readers.append(shards.build_frame_cache(tmp_path / "videos", ["a.mp4"], FrameFormat(), tmp_path / "cache"))

    def run_second_host_on_first_update(*_):
        if next(update_counter) == 0:
            run_host()

    progress_bar = mock.Mock(update=run_second_host_on_first_update)
    monkeypatch.setattr(shards, "create_progress_bar", lambda *_, **__: contextlib.nullcontext(progress_bar))
    run_host()
    assert [len(reader.read_jpegs("a.mp4", np.arange(5))) for reader in readers] == [5, 5]
    assert not list((tmp_path / "cache").rglob("*.partial-*"))


@pytest.mark.parametrize("error_code", [errno.ENOSYS, errno.ENOLCK])
def test_build_index_rejects_file_system_without_record_locks(tmp_path, monkeypatch, error_code):
    for name in ("flock", "lockf"):
        monkeypatch.setattr(fcntl, name, mock.Mock(side_effect=OSError(error_code, "No locks")))
    fixture_directory = FIXTURES_DIRECTORY / "format_1"
    with pytest.raises(UserError, match="has no locks"):
        build_index(fixture_directory / "videos", tmp_path / "index", fixture_directory / "export.safetensors")


@pytest.mark.parametrize("lock_error", [None, OSError(errno.ENOSYS, "No locks")])
def test_compilation_cache_limit_is_set_only_with_lock_support(monkeypatch, lock_error):
    """JAX locks its compilation cache if the cache has a size limit."""
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=lock_error))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_MAX_SIZE")
    with console.console_context():
        assert ("JAX_COMPILATION_CACHE_MAX_SIZE" in os.environ) == (lock_error is None)
