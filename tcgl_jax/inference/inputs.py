"""Resolves the arguments that the inference functions share: which videos to read, and with which encoder."""

from pathlib import Path
from typing import TYPE_CHECKING

from tcgl_jax.config.keys import DEFAULT_ENCODERS
from tcgl_jax.data_pipelines.datasets.catalog import WHOLE_FILE, TimeRange
from tcgl_jax.data_pipelines.datasets.exclusion import Patterns, is_excluded
from tcgl_jax.data_pipelines.datasets.scanning import scan_videos
from tcgl_jax.data_pipelines.video.in_memory import Videos, VideoSource, to_video_sources
from tcgl_jax.errors import UserError
from tcgl_jax.index.database import open_database
from tcgl_jax.index.video_index import is_index, open_index

if TYPE_CHECKING:
    from tcgl_jax.encoders.loading import EncoderLike


def _list_indexed_videos(index_directory: Path, exclude: Patterns) -> list[Path]:
    with open_database(index_directory) as database:
        root = database.metadata["root"]
    paths = open_index(index_directory).list_videos()
    return [path for path in paths if not is_excluded(path.relative_to(root).as_posix(), exclude)]


def list_videos(paths: Videos, exclude: Patterns = ()) -> list[VideoSource]:
    """Expands directories and indexes into their videos.

    Args:
        paths: One or more video files, directories of videos, indexes or arrays of frames.
        exclude: Glob patterns of paths to skip within directories and indexes.

    Returns:
        The videos, in the order of `paths`. A file that is named explicitly is included whatever its extension.

    Raises:
        UserError: If there are no videos.
    """
    videos: list[VideoSource] = []
    for source in to_video_sources(paths):
        if not (isinstance(source, Path) and source.is_dir()):
            videos.append(source)
        elif is_index(source):
            videos += _list_indexed_videos(source, exclude)
        else:
            videos += (source.joinpath(*components) for components in scan_videos(source, exclude).videos)
    if not videos:
        raise UserError("paths must name at least one video file or directory.")
    return videos


def select_encoder_and_segmentation(
    sources: list[VideoSource], encoder: "EncoderLike | None", use_case: str
) -> tuple["EncoderLike", TimeRange | float]:
    """Selects the encoder for some videos, and how to cut them.

    If the user names an index and no encoder, the index's encoder and segment length are used, because the feature
    cache already has those features.

    Args:
        sources: The files, directories, indexes and frames that the user passed.
        encoder: The encoder that the user passed, if any.
        use_case: The key in `DEFAULT_ENCODERS` to fall back on.

    Returns:
        An argument for `load_encoder`, and either a segment length in seconds or `WHOLE_FILE`.
    """
    if encoder is not None:
        return encoder, WHOLE_FILE
    for source in sources:
        if isinstance(source, Path) and is_index(source):
            index = open_index(source)
            return index.encoder, index.segment_seconds
    return DEFAULT_ENCODERS[use_case], WHOLE_FILE
