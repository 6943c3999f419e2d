"""Random variables for tests that would otherwise spend their time compiling an initializer."""

import jax
import numpy as np


def make_random_variables(abstract_variables):
    """Returns uniformly distributed float32 arrays with the shapes of `abstract_variables`."""
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: rng.uniform(-0.6, 0.6, x.shape).astype(np.float32), abstract_variables)
