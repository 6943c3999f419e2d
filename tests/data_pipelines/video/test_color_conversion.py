"""The test signals are encoded with the formulas of BT.2020 and BT.2100, independently of the implementation."""

import numpy as np
import pytest

from tcgl_jax import check, write_video
from tests.data_pipelines.media import decode_video, encode_video, make_solid_frames, write_with_color_tags

# The codes of ITU-T H.273.
MATRIX_YCGCO, MATRIX_BT2020, MATRIX_CONSTANT_LUMINANCE, MATRIX_SMPTE2085, MATRIX_ICTCP = 8, 9, 10, 11, 14
TRANSFER_PQ, TRANSFER_HLG = 16, 18
PRIMARIES_BT2020 = 9

REFERENCE_WHITE_NITS = 203
BT709_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
LUMA_WEIGHTS = np.array([0.2627, 0.678, 0.0593])
RGB_PLANES = np.random.default_rng(0).uniform(0.15, 0.9, (3, 16, 16))


def apply_matrix(matrix, planes):
    return np.tensordot(matrix, planes, 1)


def encode_pq(nits):
    power = (nits / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def encode_hlg(nits):
    """Assumes a display of 1,000 nits that applies the system gamma per channel."""
    scene = (nits / 1000) ** (1 / 1.2)
    return np.where(scene < 1 / 12, np.sqrt(3 * scene), 0.17883277 * np.log(abs(12 * scene - 0.28466892)) + 0.55991073)


def rgb_to_ycbcr(rgb):
    red, _, blue = rgb
    y = apply_matrix(LUMA_WEIGHTS, rgb)
    return np.stack([y, (blue - y) / 1.8814, (red - y) / 1.4746])


def encode_ictcp(nits):
    lms = encode_pq(apply_matrix(np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096, nits))
    return apply_matrix(np.array([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]) / 4096, lms)


def decode_rgb_planes(path):
    return decode_video(path)[0].transpose(2, 0, 1)


def test_grayscale_converts_to_rgb(tmp_path):
    frames = make_solid_frames([40, 200])
    np.testing.assert_allclose(decode_video(encode_video(tmp_path / "a.mkv", frames, "ffv1", "gray")), frames, atol=2)


@pytest.mark.parametrize(
    ("encode_signal", "matrix", "transfer"),
    [
        (lambda nits: rgb_to_ycbcr(encode_pq(nits)), MATRIX_BT2020, TRANSFER_PQ),
        (lambda nits: rgb_to_ycbcr(encode_hlg(nits)), MATRIX_BT2020, TRANSFER_HLG),
        (encode_ictcp, MATRIX_ICTCP, TRANSFER_PQ),
    ],
    ids=["pq", "hlg", "ictcp"],
)
def test_tone_mapping_recovers_sdr_source(tmp_path, encode_signal, matrix, transfer):
    nits = REFERENCE_WHITE_NITS * apply_matrix(BT709_TO_BT2020, RGB_PLANES**2.4)
    path = write_with_color_tags(tmp_path / "a.mkv", encode_signal(nits), matrix, transfer, PRIMARIES_BT2020)
    actual = decode_rgb_planes(path)
    np.testing.assert_allclose(actual, 255 * RGB_PLANES, atol=7)
    assert np.abs(actual - 255 * RGB_PLANES).mean() < 1


def test_tone_mapping_does_not_clip_highlights(tmp_path):
    planes = rgb_to_ycbcr(encode_pq(np.broadcast_to([100, REFERENCE_WHITE_NITS, 300, 600], (3, 16, 4))))
    path = write_with_color_tags(tmp_path / "a.mkv", planes, MATRIX_BT2020, TRANSFER_PQ, PRIMARIES_BT2020)
    midtone, white, highlight, peak = decode_video(path)[0, 0, :, 1].tolist()
    assert 235 < white < highlight < peak < 255
    assert midtone == pytest.approx(255 * (100 / REFERENCE_WHITE_NITS) ** (1 / 2.4), abs=1)


def test_tone_mapping_recovers_sdr_source_of_real_files(real_data_directory):
    sdr_frames = decode_video(real_data_directory / "faults/plain.mp4").astype(int)
    for name in ("hlg.mov", "pq.mov"):
        assert np.abs(decode_video(real_data_directory / "faults" / name) - sdr_frames).mean() < 2.5


def test_ycgco_and_constant_luminance_convert_to_rgb(tmp_path):
    ycgco = apply_matrix(np.array([[1, 2, 1], [-1, 2, -1], [2, 0, -2]]) / 4, RGB_PLANES)

    linear_rgb = ((RGB_PLANES + 0.099) / 1.099) ** (1 / 0.45)
    y = 1.099 * apply_matrix(LUMA_WEIGHTS, linear_rgb) ** 0.45 - 0.099
    red, _, blue = RGB_PLANES
    cb = (blue - y) / np.where(blue < y, 1.9404, 1.5816)
    cr = (red - y) / np.where(red < y, 1.7184, 0.9936)

    for planes, matrix in ((ycgco, MATRIX_YCGCO), (np.stack([y, cb, cr]), MATRIX_CONSTANT_LUMINANCE)):
        path = write_with_color_tags(tmp_path / f"{matrix}.mkv", planes, matrix)
        np.testing.assert_allclose(decode_rgb_planes(path), 255 * RGB_PLANES, atol=3)


def test_unsupported_color_space_fails_only_its_own_file(tmp_path):
    write_with_color_tags(tmp_path / "a.mkv", rgb_to_ycbcr(RGB_PLANES), MATRIX_SMPTE2085)
    write_video(tmp_path / "b.mp4", make_solid_frames([1]), 25)
    assert [row.error for row in check(tmp_path)] == ["its yuv444p10le pixels cannot be converted", None]
