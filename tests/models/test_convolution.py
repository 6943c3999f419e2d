import functools
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tcgl_jax.models.convolution import Conv3D
from tcgl_jax.runtime.compilation import NetworkJit
from tests.ops.reference_convolution import OUTPUT_CHANNELS, assert_matches_reference, convolve_reference
from tests.support import compute_relative_error


@pytest.mark.parametrize("accelerator_path", ["0", "1"])
@settings(max_examples=8)
@given(
    st.tuples(
        st.integers(1, 4), st.integers(1, 6), st.integers(1, 13), st.integers(1, 13), st.sampled_from([3, 16, 19])
    ),
    st.sampled_from([(3, 3, 3), (3, 7, 7), (1, 3, 3), (3, 1, 1)]),
    st.sampled_from([(1, 1, 1), (2, 2, 2), (1, 2, 2)]),
)
def test_conv3d_matches_reference_for_random_shapes(accelerator_path, input_shape, kernel_size, strides):
    def apply_layer(x, kernel):
        with mock.patch.dict(os.environ, TCGL_ACCELERATOR_PATH=accelerator_path):
            return Conv3D(OUTPUT_CHANNELS, kernel_size, strides).apply({"params": {"kernel": kernel}}, x)

    assert_matches_reference(apply_layer, input_shape, kernel_size, strides)


@pytest.mark.parametrize(
    ("input_shape", "kernel_size", "strides"),
    [
        ((2, 8, 12, 12, 64), (3, 3, 3), (1, 1, 1)),
        ((6, 2, 7, 7, 32), (3, 3, 3), (1, 1, 1)),
        ((1, 1, 1, 1, 32), (3, 3, 3), (1, 1, 1)),
        ((2, 5, 9, 8, 32), (3, 3, 3), (2, 2, 2)),
        ((2, 8, 13, 14, 3), (3, 7, 7), (1, 2, 2)),
        ((2, 5, 6, 7, 32), (1, 1, 1), (2, 2, 2)),
    ],
)
def test_conv3d_runs_in_bfloat16_with_network_compiler_options(input_shape, kernel_size, strides):
    """XLA's CPU backend supports only some bfloat16 matmul layouts, and reports the others only at run time."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal(input_shape, np.float32)
    kernel = rng.standard_normal((*kernel_size, input_shape[-1], 32), np.float32)

    def compute_output_and_gradients(convolve, x, kernel):
        y, vjp_fn = jax.vjp(convolve, x, kernel)
        return y, *vjp_fn(jnp.sign(convolve_reference(x, kernel, strides)))

    def convolve_in_bfloat16(x, kernel):
        y = Conv3D(32, kernel_size, strides).apply({"params": {"kernel": kernel}}, x.astype("bfloat16"))
        return y.astype("float32")

    actual_arrays = NetworkJit(functools.partial(compute_output_and_gradients, convolve_in_bfloat16))(x, kernel)
    expected_arrays = compute_output_and_gradients(functools.partial(convolve_reference, strides=strides), x, kernel)
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        assert 1e-4 < compute_relative_error(actual, expected) < 0.02
