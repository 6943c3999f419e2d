"""NumPy operations on feature vectors. Importing this module initializes no JAX device."""

import zlib
from collections.abc import Mapping

import numpy as np

# The parameters of a linear classifier: `kernel` [D, num_classes] and `bias` [num_classes].
LinearHead = dict[str, np.ndarray]

_MIN_NORM = 1e-30
_INT16_MAX = 32767


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    """Scales `vectors` [..., D] to unit L2 norm along the last axis. Zero vectors stay zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), _MIN_NORM)


def normalize_by_mean_norm(parts: np.ndarray) -> np.ndarray:
    """Scales `parts` [..., P, D] so that their mean over P has unit L2 norm. All-zero input stays zero."""
    return parts / np.linalg.norm(parts.mean(-2, keepdims=True), axis=-1, keepdims=True).clip(_MIN_NORM)


def resample_rows(rows: np.ndarray, row_count: int) -> np.ndarray:
    """Resamples a sequence by area averaging, which preserves its mean.

    Args:
        rows: The sequence, [..., N, D].
        row_count: The output length.

    Returns:
        An array [..., row_count, D], in which row i is the mean of the i-th of `row_count` equal intervals of the
        input. If N equals `row_count`, this is `rows` itself.
    """
    input_count = rows.shape[-2]
    if row_count == input_count:
        return rows
    boundaries = np.linspace(0, input_count, row_count + 1)
    # [row_count + 1, N]: the fraction of each input row that lies before each boundary.
    cumulative_coverage = (boundaries[:, None] - np.arange(input_count)).clip(0, 1)
    weights = np.diff(cumulative_coverage, axis=0) * row_count / input_count
    return weights.astype(rows.dtype) @ rows


def _find_max_prefix_length(values: np.ndarray) -> int:
    """Returns the length of the shortest prefix of `values` with the maximum sum. It may be 0."""
    return int(np.cumsum(np.append(0, values)).argmax())


def find_max_sum_slice(values: np.ndarray, anchor_index: int) -> slice:
    """Returns the shortest maximum-sum slice of `values` [N] among those that contain `anchor_index`."""
    left_length = _find_max_prefix_length(values[:anchor_index][::-1])
    right_length = _find_max_prefix_length(values[anchor_index + 1 :])
    return slice(anchor_index - left_length, anchor_index + right_length + 1)


def compute_logits(head: LinearHead, features: np.ndarray) -> np.ndarray:
    """Applies the linear classifier `head` to `features` [..., D], and returns logits [..., num_classes]."""
    return features @ head["kernel"] + head["bias"]


def quantize_int16(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Quantizes each vector to int16 with its own scale. This is more precise than float16, and cannot overflow.

    Args:
        vectors: The vectors, [..., D].

    Returns:
        The int16 values [..., D] and the float32 scales [..., 1], whose product approximates `vectors`.
    """
    vectors = np.asarray(vectors, np.float32)
    scales = np.abs(vectors).max(-1, keepdims=True) / np.float32(_INT16_MAX)
    with np.errstate(invalid="ignore"):
        return np.rint(np.nan_to_num(vectors / scales)).astype(np.int16), scales


def is_valid_quantization(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Returns whether each row is a possible output of `quantize_int16`.

    A valid row either reaches the int16 limit and has a positive, finite scale, or is zero and has the scale 0.

    Args:
        values: The int16 values, [..., D].
        scales: The scale of each row, [...].

    Returns:
        A boolean array [...].
    """
    peaks = np.abs(values).max(-1)
    return np.where(scales == 0, peaks == 0, (peaks == _INT16_MAX) & (scales > 0) & np.isfinite(scales))


def compute_checksum(tensors: Mapping[str, np.ndarray]) -> int:
    """Returns the CRC-32 of the names, shapes and bytes of `tensors`, in order of name."""
    checksum = 0
    for name in sorted(tensors):
        tensor = np.ascontiguousarray(tensors[name])
        checksum = zlib.crc32(f"{name}{list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).view(np.uint8).data, checksum)
    return checksum
