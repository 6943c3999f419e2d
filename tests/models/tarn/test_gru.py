import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from tcgl_jax.models.tarn.gru import GRU


@pytest.mark.parametrize(("reverse", "input_size"), [(False, 2), (True, 5)])
def test_gru_gradient_matches_finite_differences(reverse, input_size):
    gru = GRU(3, reverse)
    x = np.random.default_rng(0).standard_normal((3, 4, input_size)).astype(np.float32)
    lengths = jnp.array([4, 1, 2])
    variables = gru.init(jax.random.key(0), x, lengths)
    apply_gru = jax.jit(lambda variables, x: gru.apply(variables, x, lengths))
    check_grads(apply_gru, (variables, x), order=1, modes=["rev"], atol=2e-3, rtol=2e-3, eps=1e-2)
