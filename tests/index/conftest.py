import shutil

import pytest


@pytest.fixture
def video_directory(tiny_overrides, tmp_path):
    """A modifiable copy of ten generated videos, in one subdirectory for each class."""
    ignore = shutil.ignore_patterns("00[1-5]*")
    return shutil.copytree(tiny_overrides["data.path"], tmp_path / "videos", ignore=ignore)
