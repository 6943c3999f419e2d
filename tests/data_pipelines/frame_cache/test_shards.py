import numpy as np

from tcgl_jax.data_pipelines.frame_cache import transcoding
from tcgl_jax.data_pipelines.frame_cache.shards import build_frame_cache
from tcgl_jax.data_pipelines.video import worker
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tcgl_jax.data_pipelines.video.writing import write_video
from tests.data_pipelines import faulty_jobs

FRAMES = np.zeros((3, 16, 16, 3), np.uint8)


def test_decoder_crash_or_hang_fails_only_its_own_file(tmp_path, monkeypatch):
    names = [f"{stem}.mp4" for stem in ("a", "b", "c", "crashes", "d", "e", "hangs", "i", "j")]
    for name in names:
        write_video(tmp_path / name, FRAMES, 25)
    monkeypatch.setattr(transcoding, "_transcode_video", faulty_jobs.transcode_video)
    monkeypatch.setattr(worker, "DECODE_TIMEOUT_SECONDS", 2.0)
    videos = build_frame_cache(tmp_path, names, FrameFormat(), tmp_path / "cache").videos
    assert {name: video.error for name, video in videos.items() if video.frame_count != 3} == {
        "crashes.mp4": "the decoder crashed",
        "hangs.mp4": "the decoder hung for 2 s",
    }


def test_build_frame_cache_retries_transient_errors(tmp_path, monkeypatch):
    for name in ("a.mp4", "stale.mp4"):
        write_video(tmp_path / name, FRAMES, 25)
    (tmp_path / "empty.mp4").touch()
    arguments = tmp_path, ["a.mp4", "empty.mp4", "stale.mp4"], FrameFormat(), tmp_path / "cache"
    with monkeypatch.context() as patch:
        patch.setattr(transcoding, "_transcode_video", faulty_jobs.transcode_video)
        assert build_frame_cache(*arguments).videos["stale.mp4"].error == "Stale file handle"

    reader = build_frame_cache(*arguments)
    assert [video.frame_count for video in reader.videos.values()] == [3, 0, 3]
    # The permanent error of empty.mp4 does not cause another rebuild.
    assert build_frame_cache(*arguments).shard_directories == reader.shard_directories
