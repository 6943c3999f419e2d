"""XLA's convolution at full precision, as the reference for the library's implementations."""

import functools

import jax
import numpy as np
from jax import lax

from tests.support import compute_relative_error

OUTPUT_CHANNELS = 5


def get_half_padding(kernel_size):
    return tuple((size // 2, size // 2) for size in kernel_size)


def convolve_reference(x, kernel, strides):
    padding = get_half_padding(kernel.shape[:3])
    return lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=("NDHWC", "DHWIO", "NDHWC"), precision="highest"
    )


def assert_matches_reference(convolve, input_shape, kernel_size, strides):
    """Asserts that the output and both gradients of `convolve(x, kernel)` match the reference on random arrays."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal(input_shape, np.float32)
    kernel = rng.standard_normal((*kernel_size, input_shape[-1], OUTPUT_CHANNELS), np.float32)
    reference_fn = functools.partial(convolve_reference, strides=strides)
    dy = rng.standard_normal(jax.eval_shape(reference_fn, x, kernel).shape, np.float32)

    @functools.partial(jax.jit, static_argnums=0)
    def compute_output_and_gradients(function, x, kernel, dy):
        y, vjp_fn = jax.vjp(function, x, kernel)
        return y, *vjp_fn(dy)

    with jax.default_matmul_precision("highest"):
        actual_arrays = compute_output_and_gradients(convolve, x, kernel, dy)
        expected_arrays = compute_output_and_gradients(reference_fn, x, kernel, dy)
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        assert compute_relative_error(actual, expected) < 2e-5
