"""Selection among several copies of a Kinetics clip. Mirrors distribute replacements next to their corrupt files."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from tcgl_jax.data_pipelines.video.decoding import read_frames
from tcgl_jax.data_pipelines.video.error_recovery import CorruptionReport
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.data_pipelines.video.worker_pool import imap_ordered
from tcgl_jax.errors import UnreadableVideoError

# The status of a file, from best to worst.
_INTACT, _CORRUPT, _UNREADABLE = range(3)


def _probe_file(path: Path, threads: int) -> Iterator[int]:
    """Yields the file's status. It checks only the length and the first frames, because it delays every run."""
    corruption = CorruptionReport()
    next(read_frames(path, FrameFormat(), corruption=corruption))
    yield _CORRUPT if str(corruption) else _INTACT


def rank_copies(root: Path, paths: Sequence[str]) -> dict[str, tuple[int, bool]]:
    """Ranks copies of Kinetics clips by whether they can be decoded.

    Args:
        root: The dataset's root directory.
        paths: The copies, relative to `root`.

    Returns:
        A sort key for each path. Intact files sort first, and ties favor paths that contain "replacement".
    """
    statuses = dict.fromkeys(paths, _UNREADABLE)
    results = imap_ordered(_probe_file, [(root / path,) for path in paths])
    for path, result in zip(paths, results, strict=True):
        with contextlib.suppress(UnreadableVideoError):
            (statuses[path],) = result
    return {path: (status, "replacement" not in path.casefold()) for path, status in statuses.items()}
