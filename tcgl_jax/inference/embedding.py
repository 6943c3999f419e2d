"""Computes one embedding for each video."""

import dataclasses
import zipfile
from pathlib import Path

import numpy as np

from tcgl_jax.data_pipelines.datasets.exclusion import Patterns
from tcgl_jax.data_pipelines.video.in_memory import Videos, to_video_sources
from tcgl_jax.data_pipelines.video.worker_pool import reorder_by_index
from tcgl_jax.encoders.base import ClipSelection
from tcgl_jax.encoders.loading import EncoderLike, load_encoder
from tcgl_jax.errors import UnreadableVideoError
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.features.extraction import ExtractionRequest
from tcgl_jax.inference.inputs import list_videos, select_encoder_and_segmentation
from tcgl_jax.utils.files import create_overwrite_error, require_writable_file, write_atomically
from tcgl_jax.utils.paths import parse_local_path


def _is_embeddings_file(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return sorted(archive.namelist()) == ["embeddings.npy", "paths.npy", "unreadable.npy"]
    except zipfile.BadZipFile:
        return False


def validate_embeddings_output(out: str | Path) -> Path:
    """Returns `out` as a path. Raises `UserError` if it is unwritable, or a file not written by `Embeddings.save`."""
    path = parse_local_path(out)
    require_writable_file(path)
    if path.exists() and path.stat().st_size and not _is_embeddings_file(path):
        raise create_overwrite_error(path)
    return path


@dataclasses.dataclass(frozen=True)
class Embeddings:
    """The result of `embed`.

    Attributes:
        paths: The paths of N videos.
        embeddings: Float32 `[N, D]`, with one row for each of `paths`.
        unreadable: The error message of each video that could not be read, by path.

    Example:
        >>> result = tcgl_jax.embed("videos")
        >>> embedding_by_path = dict(zip(result.paths, result.embeddings))
    """

    paths: list[str]
    embeddings: np.ndarray
    unreadable: dict[str, str]

    def save(self, out: str | Path) -> None:
        """Writes a `.npz` file with the arrays `paths`, `embeddings` and `unreadable`, which has only the paths.

        Args:
            out: The output file. An existing file is replaced only if it is empty or holds saved embeddings.

        Raises:
            UserError: If `out` cannot be written, or is another kind of file.

        Example:
            >>> tcgl_jax.embed("videos").save("embeddings.npz")
        """
        with write_atomically(validate_embeddings_output(out)) as temporary_path, temporary_path.open("wb") as file:
            np.savez(
                file,
                paths=np.array(self.paths, str),
                embeddings=self.embeddings,
                unreadable=np.array(list(self.unreadable), str),
            )


def embed(paths: Videos, encoder: EncoderLike | None = None, exclude: Patterns = ()) -> Embeddings:
    """Computes one embedding for each video, in the same way as retrieval evaluation.

    Args:
        paths: One or more video files, directories of videos, indexes or arrays of frames.
        encoder: Anything that `load_encoder` accepts. The default is X-CLIP. If `paths` names an index, the default
            is that index's encoder, and a video's embedding is the mean over its segments.
        exclude: Glob patterns of paths to skip within directories and indexes.

    Returns:
        The embeddings. An unreadable file in a directory gets no row. One that is named explicitly gets a row of NaN,
        so that the rows line up with the arguments.

    Raises:
        UserError: If `paths` contains no readable video, or the encoder cannot be loaded.

    Example:
        >>> result = tcgl_jax.embed(["a.mp4", "b.mp4"], encoder="siglip2")
        >>> first, second = result.embeddings
    """
    sources = to_video_sources(paths)
    videos = list_videos(sources, exclude)
    encoder, segmentation = select_encoder_and_segmentation(sources, encoder, "examples")
    requests = [ExtractionRequest(video, segmentation) for video in videos]
    results = load_encoder(encoder).extract(requests, ClipSelection(), FeatureCache())

    embeddings = {}
    errors = {}
    for result, video in zip(reorder_by_index(results), videos, strict=True):
        if isinstance(result, UnreadableVideoError):
            errors[video] = result
        else:
            embeddings[video] = np.mean([segment.embedding for segment in result], 0)
    if not embeddings:
        raise next(iter(errors.values()))

    nan_embedding = np.full_like(next(iter(embeddings.values())), np.nan)
    for video in errors.keys() & set(sources):
        embeddings[video] = nan_embedding
    output_videos = [video for video in videos if video in embeddings]
    return Embeddings(
        paths=[str(video) for video in output_videos],
        embeddings=np.stack([embeddings[video] for video in output_videos]),
        unreadable={str(video): error.reason for video, error in errors.items()},
    )
