import doctest

import jax.numpy as jnp
import pytest

from tcgl_jax import losses


@pytest.mark.slow
@pytest.mark.parametrize("name", losses.__all__)
def test_docstring_example_prints_documented_value(name):
    loss_fn = getattr(losses, name)
    (example,) = doctest.DocTestFinder().find(loss_fn, globs={name: loss_fn, "jnp": jnp})
    results = doctest.DocTestRunner().run(example)
    assert results.attempted > 0
    assert results.failed == 0
