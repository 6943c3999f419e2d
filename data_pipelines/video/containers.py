"""Opens a video file, enforces size and duration limits, and selects the stream that a player would display."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, cast

import av
from av.stream import Disposition

from tcgl_jax.errors import UnreadableVideoError

MAX_PIXELS = 8192 * 8192
MAX_DURATION_HOURS = 48
MAX_DURATION_SECONDS = MAX_DURATION_HOURS * 3600
TOO_LONG_REASON = f"it is over {MAX_DURATION_HOURS} hours long"
TOO_LARGE_REASON = f"its frames have over {MAX_PIXELS:,} pixels"
DEFAULT_FRAME_RATE = 25

_PLAYLIST_FORMATS = ("concat", "dash", "hls", "imf")
# WebM stores alpha as a second bitstream, which FFmpeg's native VP8 and VP9 decoders discard.
_ALPHA_DECODER_NAMES = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


class VideoFile(NamedTuple):
    """An open container and its selected video stream.

    Attributes:
        container: The demuxer.
        stream: The stream to decode.
        alpha_decoder: The decoder that replaces the stream's own, if that would discard an alpha channel.
    """

    container: av.container.InputContainer
    stream: av.VideoStream
    alpha_decoder: av.VideoCodecContext | None = None

    def decode_packet(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        """Returns the frames that `packet` completes. None flushes the decoder."""
        return (self.alpha_decoder or self.stream).decode(packet)

    @property
    def has_discontinuities(self) -> bool:
        """Whether the format lets timestamps restart, as broadcast streams do. Seeking by time is then unreliable."""
        return av.format.Flags.ts_discont in av.format.Flags(self.container.format.flags)

    @property
    def origin_seconds(self) -> float:
        """The timestamp that a player displays as 0: the start of the earliest stream, which may be audio."""
        return (self.container.start_time or 0) / av.time_base

    @property
    def nominal_frame_seconds(self) -> float:
        """The duration of one frame at the stream's nominal frame rate."""
        return 1 / float(self.stream.guessed_rate or DEFAULT_FRAME_RATE)

    @property
    def pixel_aspect_ratio(self) -> float:
        """The displayed width of one pixel divided by its height."""
        return float(self.stream.sample_aspect_ratio or 1)


def list_video_streams(container: av.container.InputContainer) -> list[av.VideoStream]:
    """Returns the video streams of `container`, excluding cover art."""
    return [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]


def _get_stream_priority(stream: av.VideoStream) -> tuple[bool, bool, bool, int]:
    is_decodable = stream.cctx is not None
    is_thumbnail = stream.frames == 1
    is_default = bool(stream.disposition & Disposition.default)
    pixel_count = stream.cctx.width * stream.cctx.height if is_decodable else 0
    return is_decodable, not is_thumbnail, is_default, pixel_count


def _create_alpha_decoder(stream: av.VideoStream) -> av.VideoCodecContext | None:
    """Returns None unless `stream` has an alpha bitstream that its own decoder would discard."""
    decoder_name = _ALPHA_DECODER_NAMES.get(stream.cctx.name)
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if not (decoder_name and has_alpha):
        return None
    decoder = cast(av.VideoCodecContext, av.CodecContext.create(decoder_name, "r"))
    for attribute in ("colorspace", "color_range", "color_primaries", "color_trc", "thread_count", "options"):
        setattr(decoder, attribute, getattr(stream.cctx, attribute))
    return decoder


@contextlib.contextmanager
def open_video(path: Path, threads: int = 1) -> Iterator[VideoFile]:
    """Opens a video file for decoding.

    Args:
        path: A local file.
        threads: The number of decoder threads.

    Yields:
        The open file, which is closed on exit.

    Raises:
        UnreadableVideoError: If the file is empty, is a playlist, has no decodable video stream, or exceeds
            `MAX_PIXELS` or `MAX_DURATION_HOURS`.
        av.FFmpegError: If FFmpeg cannot parse the container.
        OSError: If the file cannot be opened.
    """
    if not path.stat().st_size:
        raise UnreadableVideoError(path, "the file is empty")
    # The whitelist stops a playlist from opening a network address while it is being probed.
    options = {"protocol_whitelist": "file"}
    with av.open(f"file:{path}", container_options=options) as container:
        if container.format.name in _PLAYLIST_FORMATS:
            raise UnreadableVideoError(path, "it is a playlist, not a video")
        stream = max(list_video_streams(container), key=_get_stream_priority, default=None)
        if stream is None:
            raise UnreadableVideoError(path, "it has no video stream")
        if stream.cctx is None:
            raise UnreadableVideoError(path, "FFmpeg has no decoder for its codec")
        if stream.cctx.width * stream.cctx.height > MAX_PIXELS:
            raise UnreadableVideoError(path, TOO_LARGE_REASON)
        video = VideoFile(container, stream)
        if not video.has_discontinuities and (container.duration or 0) > MAX_DURATION_SECONDS * av.time_base:
            raise UnreadableVideoError(path, TOO_LONG_REASON)
        stream.cctx.thread_type = "AUTO"
        stream.cctx.thread_count = threads
        stream.cctx.options = {"max_pixels": str(MAX_PIXELS)}
        yield video._replace(alpha_decoder=_create_alpha_decoder(stream))
