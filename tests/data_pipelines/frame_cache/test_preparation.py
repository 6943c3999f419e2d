import numpy as np
import pytest

from tcgl_jax.data_pipelines.datasets.catalog import CatalogEntry, TimeRange
from tcgl_jax.data_pipelines.frame_cache.preparation import resolve_entry
from tcgl_jax.data_pipelines.frame_cache.transcoding import _transcode_video
from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tests.data_pipelines.media import (
    decode_video,
    make_numbered_frames,
    read_frame_number,
    write_with_delayed_start,
    write_with_long_pauses,
)


@pytest.mark.parametrize("frame_rate", [0, 12.5])
def test_resolve_entry_uses_presentation_times(tmp_path, frame_rate):
    delayed_path = write_with_delayed_start(tmp_path / "delayed.mp4", make_numbered_frames(range(100)), 5)
    paused_path = write_with_long_pauses(tmp_path / "paused.mp4")
    # The numbers on the first and last frame of each time range, or None if it has no frames.
    expected_by_path = {
        delayed_path: {TimeRange(6, 7): (25, 49), TimeRange(0, 4): None},
        paused_path: {TimeRange(5, 7): (24, 24), TimeRange(22, 25): (375, 375), TimeRange(30.4, 31.4): (760, 784)},
    }
    frame_format = FrameFormat(frame_rate)
    for path, expected_by_range in expected_by_path.items():
        ((prepared_video, _),) = _transcode_video(path, "a", frame_format, tmp_path / "spool", threads=1)
        numbers = list(map(read_frame_number, decode_video(path, frame_format)))
        for time_range, expected in expected_by_range.items():
            video = resolve_entry(CatalogEntry("a", None, "a", time_range=time_range), prepared_video)
            if expected is None:
                assert isinstance(video, str)
            else:
                actual = numbers[video.first_frame], numbers[video.first_frame + video.frame_count - 1]
                np.testing.assert_allclose(actual, expected, atol=5)
