"""Helpers that write test videos, including unusual and corrupt ones, and decode them."""

from fractions import Fraction

import av
import numpy as np

from tcgl_jax.data_pipelines.video.decoding import read_frames
from tcgl_jax.data_pipelines.video.formats import FrameFormat

_FRAME_RATE = 25
_NUMBER_BIT_COUNT = 12
_PIXELS_PER_BIT = 16


def make_solid_frames(levels, size=(16, 24)):
    """Returns one uniformly gray RGB frame for each of `levels`."""
    return np.broadcast_to(np.uint8(levels)[:, None, None, None], (len(levels), *size, 3))


def make_numbered_frames(numbers):
    """Returns one frame per number, which shows it in binary as stripes, with the lowest bit on the left."""
    bits = np.uint8(np.array(numbers)[:, None] >> np.arange(_NUMBER_BIT_COUNT) & 1)
    stripes = 255 * bits.repeat(_PIXELS_PER_BIT, 1)
    return np.broadcast_to(stripes[:, None, :, None], (len(numbers), 64, stripes.shape[1], 3))


def read_frame_number(pixels):
    """Inverts `make_numbered_frames` for one frame of any size."""
    bits = np.array([stripe.mean() > 127 for stripe in np.array_split(pixels, _NUMBER_BIT_COUNT, 1)])
    return int(bits @ 2 ** np.arange(_NUMBER_BIT_COUNT))


def encode_video(
    path,
    frames,
    codec="libx264",
    pixel_format="yuv420p",
    timestamps=None,
    configure_container=lambda container: None,
    codec_options=None,
    **container_options,
):
    """Writes a video at 25 frames per second.

    Args:
        path: The output file, whose suffix selects the container.
        frames: uint8 RGB or RGBA `[T, H, W, C]`.
        codec: The encoder's name.
        pixel_format: The encoded pixel format.
        timestamps: Each frame's time in seconds. By default, frames are consecutive.
        configure_container: Called with the container before the video stream is added. It may return a function, which
            is then called with the video stream.
        codec_options: FFmpeg options for the encoder.
        **container_options: FFmpeg options for the muxer.

    Returns:
        `path`.
    """
    input_format = "rgba" if frames.shape[-1] == 4 else "rgb24"
    with av.open(path, "w", container_options=container_options) as container:
        configure_stream = configure_container(container)
        stream = container.add_stream(codec, _FRAME_RATE, codec_options)
        stream.cctx.height, stream.cctx.width = frames.shape[1:3]
        stream.cctx.pix_fmt = pixel_format
        if configure_stream:
            configure_stream(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), input_format)
            frame.pts = round(_FRAME_RATE * timestamps[index]) if timestamps else index
            frame.time_base = Fraction(1, _FRAME_RATE)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_with_display_matrix(path, frames, a, b, c, d):
    """Writes a video whose display matrix maps (x, y) to (ax + cy, bx + dy). All zeros give an all-zero matrix."""
    matrix = [a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30 if a or b else 0]

    def set_matrix(stream):
        stream.set_display_matrix(matrix)

    return encode_video(path, frames, configure_container=lambda _: set_matrix)


def write_with_sei_rotation(path, frames):
    """Writes H.264 whose first frame carries a display orientation SEI message of 90 degrees counterclockwise."""
    source_path = path.with_name(f".{path.name}")
    encode_video(source_path, frames, codec_options={"x264-params": "keyint=25:scenecut=0"})
    with av.open(source_path) as source, av.open(path, "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for index, packet in enumerate(packet for packet in source.demux(video=0) if packet.size):
            if index == 0:
                # H.264 D.1.27: NAL type 6, payload type 47, 3 bytes. The angle is 0x4000 / 0x10000 of a turn.
                message = b"\x06\x2f\x03\x08\x00\x14\x80"
                packet_with_sei = av.Packet(len(message).to_bytes(4) + message + bytes(packet))
                for name in ("pts", "dts", "duration", "time_base", "is_keyframe"):
                    setattr(packet_with_sei, name, getattr(packet, name))
                packet = packet_with_sei
            packet.stream = stream
            output.mux(packet)
    source_path.unlink()
    return path


def write_with_delayed_start(path, frames, delay_seconds):
    """Writes a file whose audio starts at time 0, and whose video starts `delay_seconds` later."""

    def add_audio_stream(container):
        audio = container.add_stream("aac", 44100, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        silence.sample_rate = 44100
        silence.pts = 0
        return lambda _: container.mux([*audio.encode(silence), *audio.encode()])

    timestamps = [delay_seconds + index / _FRAME_RATE for index in range(len(frames))]
    return encode_video(path, frames, timestamps=timestamps, configure_container=add_audio_stream)


def write_with_long_pauses(path):
    """Writes numbered frames that pause for seconds on numbers 24, 200 and 375. Frame n starts at n / 25 seconds."""
    numbers = [*range(25), 200, 375, *range(750, 800)]
    timestamps = [number / _FRAME_RATE for number in numbers]
    return encode_video(path, make_numbered_frames(numbers), timestamps=timestamps, codec_options={"g": "27"})


def write_with_color_tags(path, planes, matrix, transfer=1, primaries=1):
    """Writes one lossless 10-bit frame, tagged with ITU-T H.273 codes.

    `planes [3, H, W]` has luma in [0, 1], then two chroma planes in [-0.5, 0.5].
    """
    _, height, width = planes.shape
    values = np.rint(4 * np.concatenate([16 + 219 * planes[:1], 128 + 224 * planes[1:]])).astype("<u2")
    frame = av.VideoFrame(width, height, "yuv444p10le")
    for plane, plane_values in zip(frame.planes, values, strict=True):
        plane.update(np.pad(plane_values, ((0, 0), (0, plane.line_size // 2 - width))).tobytes())
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", _FRAME_RATE)
        stream.cctx.height, stream.cctx.width = height, width
        stream.cctx.pix_fmt = "yuv444p10le"
        for target in (stream.cctx, frame):
            target.colorspace = matrix
            target.color_trc = transfer
            target.color_primaries = primaries
            target.color_range = av.video.reformatter.ColorRange.MPEG
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


def corrupt_packet(path, packet_index):
    """Overwrites the length of the first NAL unit in one packet with an invalid value."""
    with av.open(path) as container:
        offset = [packet.pos for packet in container.demux(video=0) if packet.size][packet_index]
    content = bytearray(path.read_bytes())
    content[offset : offset + 4] = b"\x7f\xff\xff\xff"
    path.write_bytes(content)
    return path


def decode_video(path, frame_format=FrameFormat(), **options):  # noqa: B008
    """Returns all frames as uint8 `[T, H, W, 3]`. `options` are passed to `read_frames`."""
    return np.array([frame.to_rgb() for frame in read_frames(path, frame_format, **options)])
