"""The API routes for browsing and searching."""

import contextlib
import functools
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Annotated, Any

import anyio
import numpy as np
from fastapi import APIRouter, Query, Request

from tcgl_jax.data_pipelines.video.extensions import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from tcgl_jax.encoders.calibration import GOOD_MATCH_SCORE
from tcgl_jax.errors import UnreadableVideoError, UserError
from tcgl_jax.index.search import SearchQuery
from tcgl_jax.server import schemas
from tcgl_jax.server.index_service import IndexService, NotFoundError

ResultCount = Annotated[int, Query(ge=1, le=1000)]
NonNegativeInt = Annotated[int, Query(ge=0)]
FileName = Annotated[str, Query(description="The file's name. Its extension distinguishes an image from a video")]

# The routes whose request body is a file.
UPLOAD_PATHS = ("/api/search", "/api/embed")
_BINARY_BODY_SCHEMA: dict[str, Any] = {"requestBody": {"content": {"application/octet-stream": {}}, "required": True}}
_MAX_CONCURRENT_SEARCHES = 2
_MAX_CONCURRENT_UPLOADS = 1


@contextlib.asynccontextmanager
async def _receive_upload(request: Request, file_name: str) -> AsyncIterator[Path]:
    """Streams the request body to a temporary file, and yields its path. Only a known extension is preserved."""
    suffix = Path(file_name).suffix.lower()
    if suffix not in IMAGE_SUFFIXES | VIDEO_SUFFIXES:
        suffix = ""
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, f"upload{suffix}")
        async with await anyio.open_file(path, "wb") as file:
            async for chunk in request.stream():
                await file.write(chunk)
        try:
            yield path
        except UnreadableVideoError as error:
            raise UserError(f"The upload cannot be read: {error.reason}.") from error


def create_router(service: IndexService) -> APIRouter:
    """Returns the routes that browse and search the index of `service`."""
    router = APIRouter(prefix="/api", tags=["search"])
    index = service.index
    search_limiter = anyio.CapacityLimiter(_MAX_CONCURRENT_SEARCHES)
    upload_limiter = anyio.CapacityLimiter(_MAX_CONCURRENT_UPLOADS)

    def run_search(create_query: Callable[[], SearchQuery], k: int, one_per_file: bool) -> schemas.SearchResults:
        """Encodes a query and searches for it. Both steps block, so routes call this on a worker thread."""
        query = create_query()
        items = service.search_moments(query, k, one_per_file)
        return schemas.SearchResults(good_from=GOOD_MATCH_SCORE if query.calibration else None, items=items)

    @router.get("/kinds")
    def list_clusters(shown: Annotated[int, Query(ge=1, le=20)] = 4) -> list[schemas.ItemPage]:
        """Returns the clusters of similar segments, largest first, each with `shown` example segments."""
        overview = service.get_overview()
        pages = []
        for segment_indices in overview.clusters:
            # A cluster starts with its most typical segment. The examples are spread over its first half.
            stride = max(1, len(segment_indices) // (2 * shown))
            items = service.get_segment_items(overview, segment_indices[::stride][:shown])
            pages.append(schemas.ItemPage(total=len(segment_indices), items=items))
        return pages

    @router.get("/segments")
    def list_segments(
        kind: NonNegativeInt | None = None, offset: NonNegativeInt = 0, limit: ResultCount = 60
    ) -> schemas.ItemPage:
        """Returns all segments in file order, or those of the cluster at index `kind`, most typical first."""
        overview = service.get_overview()
        segment_indices: range | np.ndarray
        if kind is None:
            segment_indices = range(len(overview.video_indices))
        elif kind < len(overview.clusters):
            segment_indices = overview.clusters[kind]
        else:
            raise NotFoundError(f"kind must be below the number of clusters, {len(overview.clusters)}, got {kind}.")
        items = service.get_segment_items(overview, segment_indices[offset : offset + limit])
        return schemas.ItemPage(total=len(segment_indices), items=items)

    @router.get("/search")
    async def search_by_text(
        text: Annotated[str, Query(max_length=2000)], k: ResultCount = 5, one_per_file: bool = False
    ) -> schemas.SearchResults:
        """Returns the `k` moments that best match `text`."""
        create_query = functools.partial(index.create_query, text=text)
        return await anyio.to_thread.run_sync(run_search, create_query, k, one_per_file, limiter=search_limiter)

    @router.post("/search", openapi_extra=_BINARY_BODY_SCHEMA)
    async def search_by_file(
        request: Request, name: FileName = "", k: ResultCount = 5, one_per_file: bool = False
    ) -> schemas.SearchResults:
        """Returns the `k` moments that are most similar to the image or video in the request body."""
        async with _receive_upload(request, name) as path:
            create_query = functools.partial(index.create_query, path, write_cache=False)
            return await anyio.to_thread.run_sync(run_search, create_query, k, one_per_file, limiter=upload_limiter)

    @router.get("/videos/{video}/similar")
    async def search_similar(
        video: str,
        start: schemas.Seconds = 0,
        end: schemas.Seconds | None = None,
        k: ResultCount = 5,
        one_per_file: bool = False,
    ) -> schemas.SearchResults:
        """Returns the `k` moments that are most similar to a time range of an indexed video."""
        time_range = service.resolve_time_range(schemas.TimeRange(video=video, start=start, end=end))
        create_query = functools.partial(service.create_query_from_index, time_range)
        return await anyio.to_thread.run_sync(run_search, create_query, k, one_per_file, limiter=search_limiter)

    @router.post("/embed", openapi_extra=_BINARY_BODY_SCHEMA)
    async def embed_video(request: Request, name: FileName = "") -> schemas.Embedding:
        """Returns the embedding of the video in the request body, computed by the index's encoder."""
        async with _receive_upload(request, name) as path:
            compute_embeddings = functools.partial(index.encoder.embed_videos, [path], keep=False)
            (embedding,) = await anyio.to_thread.run_sync(compute_embeddings, limiter=upload_limiter)
            return schemas.Embedding(embedding=embedding.tolist())

    @router.get("/duplicates")
    def list_duplicates() -> schemas.Duplicates:
        """Returns the pairs of files that share footage, with the shared time range in each."""
        pairs = service.get_duplicates()
        return schemas.Duplicates(ready=pairs is not None, pairs=pairs or [])

    return router
