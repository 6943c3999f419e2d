"""Checks which of a user's videos can be decoded."""

from tcgl_jax.data_pipelines.datasets.exclusion import Patterns
from tcgl_jax.data_pipelines.video.in_memory import Videos
from tcgl_jax.data_pipelines.video.validation import Checked, check_videos
from tcgl_jax.inference.inputs import list_videos


def check(paths: Videos, exclude: Patterns = ()) -> list[Checked]:
    """Decodes videos, and reports the size, duration and any errors of each.

    Args:
        paths: One or more video files, directories of videos, indexes or arrays of frames.
        exclude: Glob patterns of paths to skip within directories and indexes.

    Returns:
        One result for each video. An unreadable video has an `error`, and raises no exception.

    Raises:
        UserError: If `paths` contains no videos.

    Example:
        >>> for result in tcgl_jax.check("videos"):
        ...     print(result.path, result.error or f"{result.seconds:.1f} s")
    """
    return check_videos(list_videos(paths, exclude))
