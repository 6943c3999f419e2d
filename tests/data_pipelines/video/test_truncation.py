import av
import pytest

from tcgl_jax import check, embed
from tests.data_pipelines.media import encode_video, make_numbered_frames
from tests.support import make_seeded_clips


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.avi", "mpeg4"), ("a.mkv", "libx264")])
def test_truncation_is_reported_and_trailing_bytes_are_ignored(tmp_path, name, codec):
    container_options = {"movflags": "faststart"} if name == "a.mp4" else {}
    path = encode_video(tmp_path / name, make_seeded_clips((50, 64, 64, 3)), codec, **container_options)
    content = path.read_bytes()
    path.write_bytes(content + b"a phone's own trailer" * 3)
    assert [(row.frames, row.damage) for row in check(path)] == [(50, None)]

    with av.open(path) as container:
        packet_ends = [packet.pos + packet.size for packet in container.demux(video=0) if packet.size]
    for fraction in (0.3, 0.6, 0.97):
        path.write_bytes(content[: int(fraction * len(content))])
        (row,) = check(path)
        assert "truncated" in row.damage
        complete_packet_count = sum(end < fraction * len(content) for end in packet_ends)
        assert row.frames - complete_packet_count in (0, 1)


def test_unfinished_recording_is_usable_only_if_fragmented(tmp_path, pretrained_run, caplog):
    frames = make_numbered_frames(range(100))
    path = encode_video(tmp_path / "a.mp4", frames, codec_options={"g": "20"}, movflags="frag_keyframe+empty_moov")
    path.write_bytes(path.read_bytes()[:-400])
    assert 60 < check(path)[0].frames < 100
    assert not embed(path, pretrained_run).unreadable
    assert any("a.mp4" in message and "truncated" in message for message in caplog.messages)

    path = encode_video(tmp_path / "b.mp4", frames)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    assert "truncated" in check(path)[0].error
