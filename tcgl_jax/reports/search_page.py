"""Writes an HTML page of playable search results.

Each result is transcoded to H.264 and embedded in the page, because browsers cannot play most original files.
"""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tcgl_jax.data_pipelines.sampling.excerpts import PlayerTimeline, encode_mp4_excerpt, read_timeline
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.data_pipelines.video.worker_pool import imap_ordered
from tcgl_jax.errors import UnreadableVideoError
from tcgl_jax.reports.html import to_data_url, write_page
from tcgl_jax.reports.tables import format_clock_time
from tcgl_jax.utils.files import validate_output_path

if TYPE_CHECKING:
    from tcgl_jax.index.search import Hit

MAX_HIT_COUNT = 200
_EXCERPT_FORMAT = FrameFormat(frame_rate=15, short_side=180)
_MAX_EXCERPT_SECONDS = 15


class _Card(NamedTuple):
    """One search result on the page.

    Attributes:
        hit: The search result.
        path: The absolute path of the original file.
        fragment: The URL fragment that opens the original file at the start of the hit, or empty.
        video_url: The `data:` URL of the excerpt, or None if the file could not be decoded.
        error: The reason why the file could not be decoded, or None.
    """

    hit: "Hit"
    path: Path
    fragment: str
    video_url: str | None = None
    error: str | None = None


def _get_timeline(job_results: Iterator[PlayerTimeline]) -> PlayerTimeline:
    try:
        return next(job_results)
    except UnreadableVideoError:  # The decoder crashed. Encoding the excerpt will report that.
        return PlayerTimeline()


def _get_url_fragment(timeline: PlayerTimeline, start_seconds: float) -> str:
    """Returns the URL fragment that opens a file at `start_seconds`, or "" if a browser cannot seek there."""
    timestamp = round(timeline.origin + start_seconds, 3)
    return f"#t={timestamp}" if timestamp < timeline.max_time else ""


def _create_cards(hits: Sequence["Hit"]) -> list[_Card]:
    """Encodes an excerpt of each hit in the worker processes."""
    with contextlib.closing(imap_ordered(read_timeline, [(Path(hit.path),) for hit in hits])) as timeline_results:
        timelines = [_get_timeline(job_results) for job_results in timeline_results]
    excerpt_jobs = [
        (Path(hit.path), _EXCERPT_FORMAT, hit.start, min(hit.end - hit.start, _MAX_EXCERPT_SECONDS)) for hit in hits
    ]
    cards = []
    with contextlib.closing(imap_ordered(encode_mp4_excerpt, excerpt_jobs)) as excerpt_results:
        for job_results, hit, timeline in zip(excerpt_results, hits, timelines, strict=True):
            card = _Card(hit, Path(hit.path).absolute(), _get_url_fragment(timeline, hit.start))
            try:
                cards.append(card._replace(video_url=to_data_url("video/mp4", next(job_results))))
            except UnreadableVideoError as error:
                cards.append(card._replace(error=error.reason))
    return cards


def save_search_page(hits: Sequence["Hit"], out: str | Path, title: str = "Search", columns: int = 0) -> None:
    """Writes one self-contained HTML file that plays search results.

    Args:
        hits: The search results. The page shows the first 200, with up to 15 seconds of each.
        out: The output path, which must end in .html or .htm.
        title: The page title.
        columns: The number of columns, or 0 to fit the window. 2 places pairs of duplicates side by side.

    Raises:
        UserError: If `out` has another suffix, or cannot be written.
    """
    output_path = validate_output_path(out, ".html", ".htm")
    write_page(
        output_path,
        "search.html",
        title=title,
        cards=_create_cards(hits[:MAX_HIT_COUNT]),
        hit_count=len(hits),
        columns=columns,
        format_clock_time=format_clock_time,
    )
