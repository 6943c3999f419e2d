import functools

import jax
import numpy as np
import pytest

from tcgl_jax.ops import accelerator_convolution
from tcgl_jax.runtime import devices
from tests.ops.reference_convolution import OUTPUT_CHANNELS, assert_matches_reference, get_half_padding


def make_convolve_fn(kernel_size, strides):
    return functools.partial(accelerator_convolution.convolve, strides=strides, padding=get_half_padding(kernel_size))


@pytest.mark.parametrize(
    ("input_shape", "kernel_size", "strides"),
    [
        ((2, 1, 5, 2, 4), (3, 3, 3), (2, 2, 2)),
        ((2, 3, 9, 12, 3), (3, 7, 7), (1, 2, 2)),
        ((2, 3, 4, 5, 83), (3, 1, 1), (1, 1, 1)),
        ((2, 3, 8, 7, 3), (1, 5, 5), (1, 2, 2)),
        ((2, 5, 6, 7, 9), (1, 1, 1), (2, 2, 2)),
        ((2, 1, 6, 7, 9), (1, 1, 1), (2, 2, 2)),
        ((2, 3, 6, 7, 8), (1, 1, 1), (1, 2, 2)),
    ],
)
def test_convolve_matches_reference(input_shape, kernel_size, strides):
    assert_matches_reference(make_convolve_fn(kernel_size, strides), input_shape, kernel_size, strides)


@pytest.mark.parametrize(("device_count", "expected_chunk_sizes"), [(1, [4, 3, 3]), (2, [6, 4])])
def test_convolve_splits_batch_above_max_element_count(device_count, expected_chunk_sizes, monkeypatch):
    input_shape, kernel_size, strides = (10, 3, 4, 5, 3), (3, 3, 3), (1, 1, 1)
    padded_elements_per_clip = 3 * 4 * 5 * 8
    monkeypatch.setattr(accelerator_convolution, "_MAX_ELEMENT_COUNT", 4 * padded_elements_per_clip)
    monkeypatch.setattr(devices, "get_devices", lambda: jax.devices()[:1] * device_count)
    convolve_fn = make_convolve_fn(kernel_size, strides)

    x = np.ones(input_shape, np.float32)
    kernel = np.ones((*kernel_size, 3, OUTPUT_CHANNELS), np.float32)
    equations = jax.make_jaxpr(convolve_fn)(x, kernel).eqns
    convolutions = [equation for equation in equations if equation.primitive.name == "conv_general_dilated"]
    assert [convolution.outvars[0].aval.shape[0] for convolution in convolutions] == expected_chunk_sizes
    assert_matches_reference(convolve_fn, input_shape, kernel_size, strides)
