"""Decodes only selected frames of a file. All frame times come from packet headers, which need no decoding.

Anything unexpected raises `SparseDecodingError`, and the caller must then decode the whole file.
"""

import array
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from tcgl_jax.data_pipelines.video import watchdog
from tcgl_jax.data_pipelines.video.containers import VideoFile, open_video
from tcgl_jax.data_pipelines.video.conversion import FrameConverter
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.data_pipelines.video.in_memory import VideoSource
from tcgl_jax.data_pipelines.video.timestamps import compute_presentation_times
from tcgl_jax.data_pipelines.video.truncation import count_missing_bytes

_SUPPORTED_CONTAINERS = ("mov", "matroska")
_SUPPORTED_CODECS = ("h264", "hevc", "vp9", "av1")
# For smaller frames, a full decode costs little compared with the network.
_MIN_PIXELS = 480 * 270


class SparseDecodingError(Exception):
    """The file cannot be decoded sparsely, although a full decode may succeed."""


class _PacketTiming(NamedTuple):
    """The attributes of a frame that `compute_presentation_times` reads."""

    time: float
    duration: int
    time_base: av.AVRational


def _demux_packets(video: VideoFile) -> Iterator[av.Packet]:
    for packet in video.container.demux(video.stream):
        watchdog.reset_timer()
        if packet.size:
            yield packet


class _SparseDecoder:
    """Decodes single frames by skipping ahead to the keyframe that each depends on.

    Packets are indexed in decoding order. A request for an earlier packet reopens the file.

    Args:
        path: The video file.
        frame_format: The output size.
        threads: The number of decoder threads.
        timestamps: Each packet's presentation timestamp, `[N]`.
        keyframe_indices: The packet indices of the keyframes, in ascending order.
    """

    def __init__(
        self, path: Path, frame_format: FrameFormat, threads: int, timestamps: np.ndarray, keyframe_indices: np.ndarray
    ) -> None:
        self._path = path
        self._frame_format = frame_format
        self._threads = threads
        self._timestamps = timestamps
        self._keyframe_indices = keyframe_indices
        self._keyframe_timestamps = timestamps[keyframe_indices]
        self._converter: FrameConverter | None = None
        self._exit_stack = contextlib.ExitStack()
        self._next_packet_index = len(timestamps)  # Past the end, so that the first request opens the file.
        # False once the codec has been drained, after which it must restart at a keyframe.
        self._can_continue = False

    def close(self) -> None:
        self._exit_stack.close()

    def _reopen_file(self) -> None:
        self._exit_stack.close()
        self._video = self._exit_stack.enter_context(open_video(self._path, self._threads))
        self._packets = _demux_packets(self._video)
        self._next_packet_index = 0
        self._can_continue = False

    def _advance_to_frame(self, target_index: int) -> av.VideoFrame:
        target_timestamp = self._timestamps[target_index]
        keyframe_position = np.searchsorted(self._keyframe_timestamps, target_timestamp, "right") - 1
        keyframe_index = int(self._keyframe_indices[keyframe_position])
        first_needed_index = target_index if self._can_continue else keyframe_index
        if self._next_packet_index > first_needed_index:
            self._reopen_file()
        codec = self._video.stream.cctx
        if keyframe_index > self._next_packet_index or not self._can_continue:
            codec.flush_buffers()

        for packet in self._packets:
            packet_index = self._next_packet_index
            self._next_packet_index += 1
            if packet_index < keyframe_index:
                continue
            # Only H.264 can skip non-reference frames. In HEVC, a higher temporal layer may still refer to them.
            codec.skip_frame = "NONREF" if packet_index != target_index and codec.name == "h264" else "DEFAULT"
            # A keyframe needs no further packets, so draining the codec outputs it immediately.
            self._can_continue = target_index != keyframe_index and self._next_packet_index < len(self._timestamps)
            frames = codec.decode(packet)
            if not self._can_continue:
                frames += codec.decode(None)
            for frame in frames:
                is_false_keyframe = frame.pts == self._timestamps[keyframe_index] and not frame.key_frame
                if frame.is_corrupt or is_false_keyframe:
                    raise SparseDecodingError
                if frame.pts == target_timestamp:
                    return frame
            if not self._can_continue:
                break
        raise SparseDecodingError

    def _decode_frame(self, packet_index: int) -> av.VideoFrame:
        try:
            return self._advance_to_frame(packet_index)
        except av.FFmpegError as error:
            raise SparseDecodingError from error

    def decode_rgb(self, packet_index: int) -> np.ndarray:
        """Returns the frame of one packet as uint8 `[H, W, 3]`."""
        if self._converter is None:
            # Frame 0 defines the size and orientation, as in a full decode. Other frames may lack its SEI rotation.
            first_frame = self._decode_frame(0)
            pixel_aspect_ratio = self._video.pixel_aspect_ratio
            self._converter = FrameConverter(self._path, first_frame, pixel_aspect_ratio, self._frame_format)
            if packet_index == 0:
                return self._converter(first_frame)
        return self._converter(self._decode_frame(packet_index))


class LazyFrame(NamedTuple):
    """A substitute for `decoding.Frame` that is decoded only when `to_rgb` is called.

    Attributes:
        decoder: The decoder that all frames of the file share.
        packet_index: The frame's position in decoding order.
        is_keyframe: Whether it decodes without other frames.
        start_seconds: When a player starts to display the frame.
        end_seconds: When the next frame replaces it.
    """

    decoder: _SparseDecoder
    packet_index: int
    is_keyframe: bool
    start_seconds: float
    end_seconds: float

    def to_rgb(self) -> np.ndarray:
        """Decodes the frame to uint8 `[H, W, 3]`, or raises `SparseDecodingError`."""
        return self.decoder.decode_rgb(self.packet_index)

    @property
    def nbytes(self) -> int:
        """Always 0, because no pixels are kept."""
        return 0

    def reduce_memory(self) -> None:
        """Does nothing, because no pixels are kept."""


def _supports_sparse_decoding(video: VideoFile) -> bool:
    codec_context = video.stream.cctx
    return (
        video.container.format.name.partition(",")[0] in _SUPPORTED_CONTAINERS
        and codec_context.codec.canonical_name in _SUPPORTED_CODECS
        and not video.alpha_decoder
        and codec_context.width * codec_context.height >= _MIN_PIXELS
    )


def _read_packet_table(video: VideoFile) -> np.ndarray:
    """Returns int64 `[3, N]`: each packet's presentation timestamp, duration and keyframe flag."""
    values = array.array("q")
    for packet in _demux_packets(video):
        if packet.pts is None or packet.is_discard or packet.is_corrupt:
            raise SparseDecodingError
        values.extend((packet.pts, packet.duration or 0, packet.is_keyframe))
    return np.array(values).reshape(-1, 3).T


@contextlib.contextmanager
def open_lazy_frames(source: VideoSource, frame_format: FrameFormat, threads: int) -> Iterator[Iterator[LazyFrame]]:
    """Opens a video for sparse decoding.

    Args:
        source: The video.
        frame_format: The output size. Its `frame_rate` must be 0.
        threads: The number of decoder threads.

    Yields:
        An iterator over all frames in presentation order, with the times that `read_frames` gives them. They can be
        decoded until the context exits.

    Raises:
        SparseDecodingError: Unless `source` is an intact file in a supported format that starts with a keyframe and
            has unique timestamps.
    """
    try:
        if frame_format.frame_rate or not isinstance(source, Path):
            raise SparseDecodingError
        if not source.is_file() or count_missing_bytes(source):
            raise SparseDecodingError
        with open_video(source) as video:
            if not _supports_sparse_decoding(video):
                raise SparseDecodingError
            timestamps, durations, is_keyframe = _read_packet_table(video)
            time_base = video.stream.time_base
            origin_seconds = video.origin_seconds
            nominal_frame_seconds = video.nominal_frame_seconds
    except (av.FFmpegError, OSError) as error:
        raise SparseDecodingError from error

    presentation_order = np.argsort(timestamps)
    keyframe_indices = np.flatnonzero(is_keyframe)
    starts_with_keyframe = len(keyframe_indices) > 0 and keyframe_indices[0] == presentation_order[0] == 0
    has_unique_timestamps = np.diff(timestamps[presentation_order]).all()
    if not (time_base and starts_with_keyframe and has_unique_timestamps):
        raise SparseDecodingError

    timings = (
        _PacketTiming(int(timestamps[i]) * time_base.numerator / time_base.denominator, int(durations[i]), time_base)
        for i in presentation_order
    )
    times = compute_presentation_times(timings, origin_seconds, nominal_frame_seconds, has_discontinuities=False)
    with contextlib.closing(_SparseDecoder(source, frame_format, threads, timestamps, keyframe_indices)) as decoder:
        yield (
            LazyFrame(decoder, int(i), bool(is_keyframe[i]), start, start + duration)
            for i, (_, start, duration) in zip(presentation_order, times, strict=True)
        )
