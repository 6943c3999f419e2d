"""Tests for creating directories atomically."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tcgl_jax.utils.files import get_or_create_directory


@pytest.mark.usefixtures("unreliable_locks")
def test_concurrent_directory_creation_does_not_mix_files(tmp_path):
    barrier = threading.Barrier(2, timeout=30)

    def build_directory(writer_name):
        def populate_directory(directory):
            directory.mkdir()
            (directory / "first").write_text(writer_name)
            barrier.wait()
            (directory / "second").write_text((directory / "first").read_text())

        return get_or_create_directory(tmp_path / "shared", populate_directory)

    with ThreadPoolExecutor(2) as executor:
        list(executor.map(build_directory, ["a", "b"]))
    assert [path.read_text() for path in (tmp_path / "shared").iterdir()] in (["a", "a"], ["b", "b"])
    assert not list(tmp_path.glob(".shared.partial-*"))


def test_directory_creation_removes_only_abandoned_partial_directories(tmp_path):
    active_directory = tmp_path / ".shared.partial-00000000-1-0"
    abandoned_directory = tmp_path / ".shared.partial-00000000-1-1"
    active_directory.mkdir()
    abandoned_directory.mkdir()
    os.utime(abandoned_directory, (0, 0))
    get_or_create_directory(tmp_path / "shared", os.mkdir)
    assert active_directory.exists()
    assert not abandoned_directory.exists()
