"""The API routes for thumbnails and playback. They never modify a video file."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import anyio
import loky
from fastapi import APIRouter, Query, Response
from fastapi.responses import FileResponse

from tcgl_jax.data_pipelines.sampling.excerpts import encode_jpeg_thumbnail, encode_mp4_excerpt, read_timeline
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.data_pipelines.video.worker_pool import run_in_worker
from tcgl_jax.features.cache_management import THUMBNAILS_DIRECTORY_NAME
from tcgl_jax.server import schemas
from tcgl_jax.server.index_service import IndexService, NotFoundError
from tcgl_jax.utils.files import compute_fingerprint, get_cache_directory, write_atomically

StartSeconds = Annotated[float, Query(ge=0, allow_inf_nan=False)]
DurationSeconds = Annotated[float, Query(gt=0, le=6)]

# A video's ID is its content digest, so the response for a URL never changes.
_CACHE_HEADERS = {"cache-control": "private, max-age=86400"}


class _ExcerptFormat(NamedTuple):
    """The encoding of a thumbnail or a short clip.

    Attributes:
        encode: The worker job that yields the encoded bytes.
        frame_format: The frame rate and resolution.
        media_type: The MIME type.
        is_cached: Whether to store the result on disk.
    """

    encode: Callable[..., Iterator[bytes]]
    frame_format: FrameFormat
    media_type: str
    is_cached: bool


_THUMBNAIL = _ExcerptFormat(encode_jpeg_thumbnail, FrameFormat(0, short_side=180), "image/jpeg", is_cached=True)
_PREVIEW = _ExcerptFormat(encode_mp4_excerpt, FrameFormat(12, short_side=180), "video/mp4", is_cached=True)
_PLAYBACK_CLIP = _ExcerptFormat(encode_mp4_excerpt, FrameFormat(25, short_side=360), "video/mp4", is_cached=False)


def get_excerpt_key(frame_format: FrameFormat, start: float, seconds: float) -> str:
    """Returns the cache key of a thumbnail or preview. Changing the hashed text invalidates every cached one."""
    format_key = (
        f"FrameFormat(frame_rate={frame_format.frame_rate:g}, short_side={frame_format.short_side}, "
        f"squash_width={frame_format.squash_width})"
    )
    return compute_fingerprint([format_key, start, seconds])


def _load_excerpt(
    service: IndexService, digest: str, excerpt_format: _ExcerptFormat, start: float, seconds: float
) -> bytes:
    """Reads an excerpt from the disk cache, or encodes it. An inaccessible cache is not an error."""
    cache_path: Path | None = None
    if excerpt_format.is_cached:
        name = f"{service.get_video(digest).digest}-{get_excerpt_key(excerpt_format.frame_format, start, seconds)}"
        cache_path = get_cache_directory() / THUMBNAILS_DIRECTORY_NAME / name[:2] / name
        with contextlib.suppress(OSError):
            return cache_path.read_bytes()
    video_path = service.get_video_path(digest)
    (content,) = run_in_worker(excerpt_format.encode, video_path, excerpt_format.frame_format, start, seconds)
    if cache_path:
        with contextlib.suppress(OSError), write_atomically(cache_path) as partial_path:
            partial_path.write_bytes(content)
    return content


def create_router(service: IndexService) -> APIRouter:
    """Returns the routes that serve the videos of `service`. Their `video` parameter is a video's ID."""
    router = APIRouter(prefix="/api/videos/{video}", tags=["videos"])
    # Decoding has its own thread limit, so that a page of thumbnails does not delay a search.
    decoder_limiter = anyio.CapacityLimiter(loky.cpu_count())

    async def serve_excerpt(digest: str, excerpt_format: _ExcerptFormat, start: float, seconds: float) -> Response:
        content = await anyio.to_thread.run_sync(
            _load_excerpt, service, digest, excerpt_format, start, seconds, limiter=decoder_limiter
        )
        return Response(content, headers=_CACHE_HEADERS, media_type=excerpt_format.media_type)

    @router.get("/thumbnail", response_class=Response)
    async def get_thumbnail(video: str, start: StartSeconds = 0) -> Response:
        """Returns the frame at `start` as a small JPEG."""
        return await serve_excerpt(video, _THUMBNAIL, start, seconds=0)

    @router.get("/preview", response_class=Response)
    async def get_preview(video: str, start: StartSeconds = 0, seconds: DurationSeconds = 4) -> Response:
        """Returns a low-resolution MP4 without audio."""
        return await serve_excerpt(video, _PREVIEW, start, seconds)

    @router.get("/clip", response_class=Response)
    async def get_clip(video: str, start: StartSeconds = 0, seconds: DurationSeconds = 6) -> Response:
        """Returns an MP4 without audio that any browser can play, regardless of the video's original format."""
        return await serve_excerpt(video, _PLAYBACK_CLIP, start, seconds)

    @router.get("/timeline")
    def get_timeline(video: str) -> schemas.Timeline:
        """Returns the offset between the file's timestamps, which a browser may use, and the index's times."""
        (timeline,) = run_in_worker(read_timeline, service.get_video_path(video))
        return schemas.Timeline(origin=timeline.origin)

    @router.get("/file", response_class=Response)
    def get_file(video: str) -> Response:
        """Returns the original file. HTTP range requests are supported."""
        path = service.get_video_path(video)
        if path.is_dir():
            raise NotFoundError(f"The video {video} is a directory of frames, not a file.")
        # The media type never depends on the file's name. Browsers detect a video's actual format.
        return FileResponse(path, media_type="video/mp4")

    return router
