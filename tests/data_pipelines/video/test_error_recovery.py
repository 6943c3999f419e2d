import errno
from pathlib import Path

import av
import numpy as np
import pytest

from tcgl_jax import check
from tcgl_jax.data_pipelines.video import error_recovery
from tcgl_jax.data_pipelines.video.error_recovery import CorruptionReport
from tcgl_jax.errors import UnreadableVideoError
from tests.data_pipelines.media import corrupt_packet, decode_video, encode_video, make_numbered_frames


@pytest.mark.parametrize("packet_index", [7, 30, 56, 58, 59])
def test_corrupt_packet_loses_one_frame_for_any_thread_count(tmp_path, packet_index):
    path = corrupt_packet(encode_video(tmp_path / "a.mp4", make_numbered_frames(range(60))), packet_index)
    single_threaded = decode_video(path, threads=1, corruption=CorruptionReport())
    multithreaded = decode_video(path, threads=4, corruption=CorruptionReport())
    assert len(single_threaded) == 59
    np.testing.assert_array_equal(multithreaded, single_threaded)
    assert "damaged" in check(path)[0].damage


def test_io_error_is_not_treated_as_end_of_file(tmp_path, monkeypatch):
    class FailingContainer:
        def __init__(self, container):
            self._container = container

        def demux(self, stream):
            for index, packet in enumerate(self._container.demux(stream)):
                if index == 20:
                    av.error.err_check(-errno.EIO)
                yield packet

    original_decode = error_recovery._decode_skipping_errors

    def decode_from_failing_container(video, corruption):
        return original_decode(video._replace(container=FailingContainer(video.container)), corruption)

    monkeypatch.setattr(error_recovery, "_decode_skipping_errors", decode_from_failing_container)
    with pytest.raises(UnreadableVideoError, match="Input/output error"):
        decode_video(encode_video(tmp_path / "a.mp4", make_numbered_frames(range(60))))


def test_check_distinguishes_corrupt_from_unusual_real_files(real_data_directory):
    results = {Path(row.path).name: (row.frames, bool(row.damage)) for row in check(real_data_directory / "faults")}
    assert results["onebad.mp4"] == (362, True)
    assert results["still_recording.mp4"] == (1365, True)
    assert results["twostream.mp4"] == results["MOV001.MOD"] == results["cctv.h264"] == (75, False)
