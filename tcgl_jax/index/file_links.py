"""Detects paths that are symbolic or hard links to one file."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from tcgl_jax.data_pipelines.video.frame_directories import list_frame_files


def get_inode_key(path: Path) -> tuple[int, int] | None:
    """Returns the device and inode of a video's data, or None if `path` is absent.

    A directory of frames has the key of its first frame, so a directory of links matches the directory they point to.
    """
    try:
        stat = (list_frame_files(path)[0] if path.is_dir() else path).stat()
    except (OSError, IndexError):
        return None
    return stat.st_dev, stat.st_ino


def drop_links[T](items: Iterable[T], get_path: Callable[[T], Path]) -> list[T]:
    """Keeps one item for each inode.

    Args:
        items: Objects that each refer to a video. Those whose video is absent are dropped.
        get_path: Returns an item's absolute path.

    Returns:
        For each inode, the first item whose path has no symbolic link, or else the first item.
    """

    def has_symbolic_link(item: T) -> bool:
        path = get_path(item)
        return os.path.realpath(path) != str(path)

    items_by_inode: dict[tuple[int, int] | None, T] = {}
    for item in sorted(items, key=has_symbolic_link):
        items_by_inode.setdefault(get_inode_key(get_path(item)), item)
    return [item for inode_key, item in items_by_inode.items() if inode_key]
