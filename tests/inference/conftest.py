import shutil

import pytest

from tcgl_jax import cli


@pytest.fixture
def run_command(capsys):
    """A function that runs `tcgl` in this process with the given arguments, and returns its standard output."""

    def run_and_capture(*arguments):
        capsys.readouterr()
        cli.main([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return run_and_capture


@pytest.fixture
def examples_directory(tiny_overrides, tmp_path):
    """A modifiable copy of ten generated videos, in one subdirectory for each class."""
    ignore = shutil.ignore_patterns("00[1-5]*")
    return shutil.copytree(tiny_overrides["data.path"], tmp_path / "examples", ignore=ignore)
