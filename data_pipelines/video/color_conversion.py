"""Scales a decoded frame and converts it from any color space to 8-bit SDR RGB."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc, VideoReformatter

# The `MatrixCoefficients` codes of ITU-T H.273.
_MATRIX_BT709 = 1
_MATRIX_RESERVED = 3
_MATRIX_YCGCO = 8
_MATRIX_BT2020 = 9
_MATRIX_CONSTANT_LUMINANCE = 10
_MATRIX_FROM_PRIMARIES = 12
_MATRIX_ICTCP = 14

_TRANSFER_PQ = ColorTrc.SMPTE2084
_TRANSFER_HLG = ColorTrc.ARIB_STD_B67

# The value of white in the 16-bit RGB that FFmpeg converts from YUV.
_RGB48_FULL_SCALE = 255 << 8
_REFERENCE_WHITE_NITS = 203
# The tone curve is linear up to this fraction of reference white.
_TONE_CURVE_KNEE = 0.75
_DISPLAY_GAMMA = 2.4

# Converts linear RGB from each set of primaries to BT.709.
_PRIMARIES_TO_BT709: dict[int, list[list[float]]] = {
    ColorPrimaries.BT709: [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
    ColorPrimaries.BT2020: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    ColorPrimaries.SMPTE432: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],
}

# BT.2100, table 7.
_RGB_TO_LMS = np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096
_PQ_LMS_TO_ICTCP = np.array([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]) / 4096
_HLG_LMS_TO_ICTCP = np.array([[2048, 2048, 0], [3625, -7465, 3840], [9500, -9212, -288]]) / 4096

# The constants of PQ (BT.2100, table 4) and HLG (table 5), under the standard's names.
_M1, _M2, _C1, _C2, _C3 = 2610 / 16384, 2523 / 32, 3424 / 4096, 2413 / 128, 2392 / 128
_A, _B, _C = 0.17883277, 0.28466892, 0.55991073


class _TransferFunction(NamedTuple):
    """Converts between a nonlinear signal and linear light, both in [0, 1]."""

    to_linear: Callable[[np.ndarray], np.ndarray]
    to_signal: Callable[[np.ndarray], np.ndarray]


_HDR_TRANSFER_FUNCTIONS: dict[int, _TransferFunction] = {
    _TRANSFER_PQ: _TransferFunction(
        to_linear=lambda e: (np.maximum(e ** (1 / _M2) - _C1, 0) / (_C2 - _C3 * e ** (1 / _M2))) ** (1 / _M1),
        to_signal=lambda y: ((_C1 + _C2 * y**_M1) / (1 + _C3 * y**_M1)) ** _M2,
    ),
    _TRANSFER_HLG: _TransferFunction(
        to_linear=lambda e: np.where(e <= 0.5, e**2 / 3, (np.exp((e - _C) / _A) + _B) / 12),
        to_signal=lambda y: np.where(y <= 1 / 12, np.sqrt(3 * y), _A * np.log(np.maximum(12 * y, 1) - _B) + _C),
    ),
}
# BT.2020, table 4.
_SDR_TRANSFER_FUNCTION = _TransferFunction(
    to_linear=lambda e: np.where(e < 0.081, e / 4.5, ((e + 0.099) / 1.099) ** (1 / 0.45)),
    to_signal=lambda y: np.where(y < 0.018, 4.5 * y, 1.099 * y**0.45 - 0.099),
)


def is_hdr(frame: av.VideoFrame) -> bool:
    """Returns whether `frame` uses the PQ or HLG transfer function."""
    return frame.color_trc in (_TRANSFER_PQ, _TRANSFER_HLG)


def _ycgco_to_rgb(planes: np.ndarray, transfer: int) -> np.ndarray:
    y, cg, co = planes
    return np.stack([y - cg + co, y + cg, y - cg - co])


def _constant_luminance_to_rgb(planes: np.ndarray, transfer: int) -> np.ndarray:
    """Inverts the constant luminance encoding of BT.2020, table 4."""
    y, cb, cr = planes
    to_linear, to_signal = _HDR_TRANSFER_FUNCTIONS.get(transfer, _SDR_TRANSFER_FUNCTION)
    red = y + cr * np.where(cr < 0, 1.7184, 0.9936)
    blue = y + cb * np.where(cb < 0, 1.9404, 1.5816)
    linear_y_red_blue = to_linear(np.stack([y, red, blue]).clip(0, 1))
    linear_green = np.tensordot([1, -0.2627, -0.0593], linear_y_red_blue, 1) / 0.678
    return np.stack([red, to_signal(linear_green.clip(0, 1)), blue])


def _ictcp_to_rgb(planes: np.ndarray, transfer: int) -> np.ndarray:
    to_linear, to_signal = _HDR_TRANSFER_FUNCTIONS.get(transfer, _SDR_TRANSFER_FUNCTION)
    lms_to_ictcp = _HLG_LMS_TO_ICTCP if transfer == _TRANSFER_HLG else _PQ_LMS_TO_ICTCP
    lms = np.tensordot(np.linalg.inv(lms_to_ictcp), planes, 1)
    linear_rgb = np.tensordot(np.linalg.inv(_RGB_TO_LMS), to_linear(lms.clip(0, 1)), 1)
    return to_signal(linear_rgb.clip(0, 1))


# FFmpeg's scaler rejects these matrices. Each function maps normalized planes [3, H, W] to RGB [3, H, W].
_NUMPY_CONVERTERS = {
    _MATRIX_YCGCO: _ycgco_to_rgb,
    _MATRIX_CONSTANT_LUMINANCE: _constant_luminance_to_rgb,
    _MATRIX_ICTCP: _ictcp_to_rgb,
}


@functools.cache
def _get_scaler(pixel_format: str) -> VideoReformatter:
    """Returns one scaler per output format, because a scaler reinitializes whenever its format changes."""
    return VideoReformatter()


def _convert_with_numpy(frame: av.VideoFrame, width: int, height: int) -> np.ndarray:
    """Returns uint16 RGB `[height, width, 3]` for a frame whose matrix is in `_NUMPY_CONVERTERS`."""
    matrix = frame.colorspace
    frame.colorspace = _MATRIX_BT2020  # Scaling YUV to YUV ignores the matrix, but it must be a supported one.
    pixel_format = "yuv444p16le"
    scaled = _get_scaler(pixel_format).reformat(
        frame, width, height, pixel_format, dst_color_range=ColorRange.MPEG, threads=1
    )
    frame.colorspace = matrix

    padded_planes = [np.frombuffer(bytes(plane), "<u2").reshape(height, -1) for plane in scaled.planes]
    planes = np.stack([plane[:, :width] for plane in padded_planes]) / 256
    # Maps the limited range to luma in [0, 1] and chroma in [-0.5, 0.5].
    planes = np.concatenate([(planes[:1] - 16) / 219, (planes[1:] - 128) / 224])
    rgb = _NUMPY_CONVERTERS[matrix](planes, frame.color_trc).clip(0, 1).transpose(1, 2, 0)
    return np.rint(_RGB48_FULL_SCALE * rgb).astype(np.uint16)


@functools.cache
def _build_linearization_table(transfer: int) -> np.ndarray:
    """Returns the linear light of every 16-bit signal value, relative to reference white."""
    signal = (np.arange(1 << 16) / _RGB48_FULL_SCALE).clip(0, 1)
    linear = _HDR_TRANSFER_FUNCTIONS[transfer].to_linear(signal)
    # HLG's system gamma is applied per channel, like an SDR camera's gamma and like FFmpeg's zscale filter.
    nits = 10_000 * linear if transfer == _TRANSFER_PQ else 1000 * linear**1.2
    return (nits / _REFERENCE_WHITE_NITS).astype(np.float32)


def _apply_tone_mapping(rgb: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Maps uint16 HDR RGB `[H, W, 3]` to uint8 SDR.

    FFmpeg's scaler is not used because it takes seconds to build its lookup table, and then clips every highlight.
    """
    to_bt709 = np.array(_PRIMARIES_TO_BT709.get(primaries, _PRIMARIES_TO_BT709[ColorPrimaries.BT2020]), np.float32)
    linear = to_bt709 @ _build_linearization_table(transfer).take(rgb).reshape(-1, 3).T
    # Above the knee, the brightest channel approaches 1 asymptotically. All channels share its gain, to preserve hue.
    peak = linear.max(0, initial=_TONE_CURVE_KNEE)
    linear *= (1 - (1 - _TONE_CURVE_KNEE) ** 2 / (peak + 1 - 2 * _TONE_CURVE_KNEE)) / peak
    return (255 * linear.clip(0, 1) ** (1 / _DISPLAY_GAMMA) + 0.5).astype(np.uint8).T.reshape(rgb.shape)


def convert_to_rgb(frame: av.VideoFrame, width: int, height: int) -> np.ndarray:
    """Scales a frame and converts it to SDR RGB.

    Args:
        frame: A decoded frame. HDR is tone-mapped so that reference white (203 nits) becomes nearly white.
        width: The output width in pixels.
        height: The output height in pixels.

    Returns:
        uint8 `[height, width, 3]`.
    """
    if frame.colorspace in (_MATRIX_RESERVED, _MATRIX_FROM_PRIMARIES):
        frame.colorspace = _MATRIX_BT2020 if frame.color_primaries == ColorPrimaries.BT2020 else _MATRIX_BT709
    if frame.colorspace in _NUMPY_CONVERTERS:
        rgb = _convert_with_numpy(frame, width, height)
    else:
        pixel_format = "rgb48le" if is_hdr(frame) else "rgb24"
        scaler = _get_scaler(pixel_format)
        scaled = scaler.reformat(frame, width, height, pixel_format, src_color_range=frame.color_range, threads=1)
        rgb = scaled.to_ndarray()
    if is_hdr(frame):
        return _apply_tone_mapping(rgb, frame.color_trc, frame.color_primaries)
    return rgb if rgb.dtype == np.uint8 else ((rgb + 128) >> 8).astype(np.uint8)
