import shutil

import pytest


@pytest.fixture
def video_directory(tiny_overrides, tmp_path):
    """Returns a copy of half of the generated videos: 5 for each of the 6 classes."""
    return shutil.copytree(tiny_overrides["data.path"], tmp_path / "videos", ignore=shutil.ignore_patterns("00[3-5]*"))
