"""Parses UCF101's file names, such as `v_Archery_g08_c01.avi`. Clips of one class and group share a recording."""

import re
from collections.abc import Iterable
from pathlib import Path


def get_group_number(path: Path | str) -> int:
    """Returns the number after `_g` in the file name."""
    return int(re.findall(r"_g(\d+)_", Path(path).name)[0])


def get_class_name(path: Path | str) -> str:
    """Returns the class in the file name, as UCF101's class list spells it."""
    return Path(path).name.split("_")[1].replace("HandStand", "Handstand")


def get_recording_id(path: Path | str) -> str:
    """Returns a string that is equal for clips that were cut from the same recording."""
    return f"{get_class_name(path)} {get_group_number(path)}"


def list_class_names(paths: Iterable[Path]) -> list[str]:
    """Returns the distinct classes of `paths`, sorted."""
    return sorted({get_class_name(path) for path in paths})
