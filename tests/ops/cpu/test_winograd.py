import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tcgl_jax.ops.cpu.winograd import get_winograd_transforms


@given(st.sampled_from([2, 3, 4]), st.integers(0, 1000))
def test_winograd_transforms_compute_correlation(tile_size, seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(tile_size + 2)
    kernel = rng.standard_normal(3)
    transforms = get_winograd_transforms(tile_size, kernel_size=3)
    actual = transforms.outputs.T @ ((transforms.kernel @ kernel) * (transforms.inputs @ x))
    np.testing.assert_allclose(actual, np.correlate(x, kernel), atol=1e-10)
