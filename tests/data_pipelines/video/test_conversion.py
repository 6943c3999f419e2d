import itertools
from fractions import Fraction

import av
import numpy as np
import pytest

from tcgl_jax.data_pipelines.video.formats import FrameFormat
from tests.data_pipelines.media import decode_video, encode_video, make_solid_frames, write_with_display_matrix

SIGN_PAIRS = list(itertools.product((1, -1), repeat=2))
# All eight orientations, and the invalid zero matrix, which means no transformation.
DISPLAY_MATRICES = [*((a, 0, 0, d) for a, d in SIGN_PAIRS), *((0, b, c, 0) for b, c in SIGN_PAIRS), (0, 0, 0, 0)]


@pytest.mark.parametrize("matrix", DISPLAY_MATRICES)
def test_converter_applies_every_display_matrix(tmp_path, matrix):
    block_levels = 40 * np.arange(6, dtype=np.uint8).reshape(2, 3)
    frames = np.kron(block_levels[None, ..., None], np.ones((1, 16, 16, 3), np.uint8))
    path = write_with_display_matrix(tmp_path / "a.mp4", frames, *matrix)

    a, b, c, d = matrix if any(matrix) else (1, 0, 0, 1)
    y, x = np.indices(block_levels.shape)
    columns, rows = a * x + c * y, b * x + d * y
    expected = np.zeros((np.ptp(rows) + 1, np.ptp(columns) + 1))
    expected[rows - rows.min(), columns - columns.min()] = block_levels
    np.testing.assert_allclose(decode_video(path)[0, 8::16, 8::16, 0], expected, atol=4)


def test_converter_applies_real_mirroring(real_data_directory):
    original = decode_video(real_data_directory / "faults/plain.mp4")
    np.testing.assert_array_equal(decode_video(real_data_directory / "faults/mirror_h.mp4"), original[:, :, ::-1])


def test_converter_applies_pixel_aspect_ratio_when_scaling(tmp_path):
    def set_aspect_ratio(stream):
        stream.cctx.sample_aspect_ratio = Fraction(2)

    frames = make_solid_frames([9], (32, 32))
    path = encode_video(tmp_path / "a.mp4", frames, configure_container=lambda _: set_aspect_ratio)
    assert decode_video(path).shape == (1, 32, 32, 3)
    assert decode_video(path, FrameFormat(short_side=16)).shape == (1, 16, 32, 3)


def test_converter_keeps_first_frame_size_after_resolution_change(tmp_path):
    small_path = encode_video(tmp_path / "small.ts", make_solid_frames([32] * 10, (32, 64)))
    large_path = encode_video(tmp_path / "large.ts", make_solid_frames([64] * 10, (64, 128)))
    path = tmp_path / "concatenated.ts"
    path.write_bytes(small_path.read_bytes() + large_path.read_bytes())
    np.testing.assert_allclose(decode_video(path), make_solid_frames([32] * 10 + [64] * 10, (32, 64)), atol=3)


@pytest.mark.parametrize("short_side", [0, 32])
def test_converter_deinterlaces(tmp_path, short_side):
    frames = np.zeros((3, 96, 128, 3), np.uint8)
    frames[:, ::2, :32] = frames[:, 1::2, 32:64] = 255  # A bar that moves between the two fields.
    path = encode_video(tmp_path / "a.mpg", frames, "mpeg2video", codec_options={"flags": "+ildct+ilme", "qmax": "2"})
    with av.open(path) as container:
        assert next(container.decode(video=0)).interlaced_frame

    green = decode_video(path, FrameFormat(short_side=short_side))[..., 1].astype(int)
    assert green.shape[1] == (short_side or 96)
    assert np.abs(np.diff(green, axis=1)).max() < 10
    assert green[:, :, 2].min() > 240
