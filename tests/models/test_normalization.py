import jax
import numpy as np
import pytest
from flax import linen as nn

from tcgl_jax.models.normalization import BatchNorm, Mode
from tests.support import flatten_tree


@pytest.mark.parametrize("mode", list(Mode))
def test_batch_norm_matches_flax(mode):
    rng = np.random.default_rng(0)
    x, dy = 2 + rng.standard_normal((2, 6, 5, 4), np.float32)
    scale, bias, mean, variance = rng.uniform(0.5, 2, (4, 4)).astype(np.float32)
    variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": {"mean": mean, "var": variance}}
    flax_layer = nn.BatchNorm(use_running_average=mode is Mode.EVAL, momentum=0.9 if mode is Mode.TRAIN else 1.0)

    def run_forward_and_backward(layer, *args):
        def apply_layer(params, x):
            return layer.apply(variables | {"params": params}, x, *args, mutable="batch_stats")

        y, vjp_fn, batch_stats = jax.vjp(apply_layer, variables["params"], x, has_aux=True)
        return y, vjp_fn(dy), batch_stats

    @jax.jit
    def run_both_layers():
        return run_forward_and_backward(BatchNorm(), mode), run_forward_and_backward(flax_layer)

    actual, expected = run_both_layers()
    np.testing.assert_allclose(flatten_tree(actual), flatten_tree(expected), rtol=1e-4, atol=1e-4)
