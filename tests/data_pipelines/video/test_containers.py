import io
import os
import socket

import av
import numpy as np
import pytest
from PIL import Image

from tcgl_jax import check, write_video
from tcgl_jax.data_pipelines.video.containers import MAX_PIXELS
from tcgl_jax.data_pipelines.video.decoding import read_frames
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.errors import UnreadableVideoError
from tests.data_pipelines.media import decode_video, encode_video, make_solid_frames


def test_stream_selection_skips_cover_art(tmp_path):
    def add_cover_art(container):
        stream = container.add_stream("mjpeg")
        stream.cctx.height = stream.cctx.width = 8
        stream.cctx.pix_fmt = "yuvj420p"
        stream.disposition = av.stream.Disposition.attached_pic
        jpeg = io.BytesIO()
        Image.new("RGB", (8, 8)).save(jpeg, "JPEG")
        packet = av.Packet(jpeg.getvalue())
        packet.stream = stream
        return lambda _: container.mux(packet)

    frames = make_solid_frames([99] * 3)
    path = encode_video(tmp_path / "a.mp4", frames, configure_container=add_cover_art)
    # The muxer writes the cover's box after the track's. Some tag editors swap them, which makes the cover stream 0.
    content = path.read_bytes()
    track_offset, cover_offset = (content.rindex(box_type) - 4 for box_type in (b"trak", b"udta"))
    path.write_bytes(content[:track_offset] + content[cover_offset:] + content[track_offset:cover_offset])
    with av.open(path) as container:
        assert container.streams[0].disposition & av.stream.Disposition.attached_pic
    np.testing.assert_allclose(decode_video(path), frames, atol=3)


def test_stream_selection_prefers_default_stream_to_thumbnail(tmp_path):
    def add_thumbnail(container):
        thumbnail = container.add_stream("libx264", 25)
        thumbnail.cctx.height = thumbnail.cctx.width = 64
        frame = av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8), "rgb24")

        def configure_main_stream(stream):
            stream.disposition = av.stream.Disposition.default
            container.mux([*thumbnail.encode(frame), *thumbnail.encode()])

        return configure_main_stream

    frames = make_solid_frames([99] * 5)
    for name in ("a.mp4", "a.mkv"):
        path = encode_video(tmp_path / name, frames, configure_container=add_thumbnail)
        np.testing.assert_allclose(decode_video(path), frames, atol=3)


def test_open_video_accepts_non_utf8_metadata(tmp_path):
    def add_title(container):
        container.metadata.update(title="cafe!")

    path = encode_video(tmp_path / "a.avi", make_solid_frames([9] * 3), "mpeg4", configure_container=add_title)
    path.write_bytes(path.read_bytes().replace(b"cafe!", b"caf\xe9!"))
    assert len(decode_video(path)) == 3


def test_input_limits_are_enforced_before_decoding(tmp_path):
    long_path = encode_video(tmp_path / "long.mkv", make_solid_frames([1, 2]), timestamps=[0, 49 * 3600])
    with pytest.raises(UnreadableVideoError, match="over 48 hours"):
        next(read_frames(long_path, FrameFormat()))

    (tmp_path / "huge.y4m").write_bytes(b"YUV4MPEG2 W10000 H10000 F25:1 C420\nFRAME\n")
    with pytest.raises(UnreadableVideoError, match=f"over {MAX_PIXELS:,} pixels"):
        decode_video(tmp_path / "huge.y4m")

    os.mkfifo(tmp_path / "pipe.mp4")
    with pytest.raises(UnreadableVideoError, match="not a regular file"):
        decode_video(tmp_path / "pipe.mp4")


def test_open_video_rejects_playlists_without_connecting(tmp_path):
    write_video(tmp_path / "real.ts", make_solid_frames([1] * 9), 25)
    hls_path, concat_path = tmp_path / "a.m3u8", tmp_path / "b.mp4"
    with socket.create_server(("127.0.0.1", 0)) as server:
        _, port = server.getsockname()
        url = f"http://127.0.0.1:{port}/a.ts"
        for target in (url, "real.ts"):
            hls_path.write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n")
            concat_path.write_text(f"ffconcat version 1.0\nfile {target}\n")
            assert all(row.error for row in check([hls_path, concat_path, url]))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):  # No connection is pending.
            server.accept()
