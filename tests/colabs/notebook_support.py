"""Helpers for the notebook tests."""

import re

from tests.support import REPOSITORY_ROOT

NOTEBOOK_PATHS = sorted(REPOSITORY_ROOT.glob("colabs/*.ipynb"))
_REDUCED_CONSTANTS = {"VIDEO_COUNT": 60, "STEP_COUNT": 20, "VIDEOS_PER_CLASS": 2}


def reduce_workload(source):
    """Returns a cell's `source` with smaller values for the constants that set its running time."""
    for name, value in _REDUCED_CONSTANTS.items():
        source = re.sub(rf"(?m)^{name} = \d+", f"{name} = {value}", source)
    return source


def write_fake_nvidia_smi(directory, cuda_version):
    """Writes an `nvidia-smi` script that reports `cuda_version`."""
    directory.mkdir(exist_ok=True)
    script = directory / "nvidia-smi"
    script.write_text(f"#!/bin/sh\necho '| Driver Version: 580.82.07    CUDA Version: {cuda_version} |'\n")
    script.chmod(0o755)
