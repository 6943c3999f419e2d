import jax
import numpy as np

from tcgl_jax.models.heads.order import BoundaryMatcher
from tests.models import reference_tcgl


def test_boundary_matcher_compares_each_end_with_each_start():
    frame_set_maps = np.random.default_rng(0).standard_normal((3, 4, 2, 2, 5), np.float32)
    similarities, variables = BoundaryMatcher().init_with_output(jax.random.key(0), frame_set_maps)
    ends = reference_tcgl.dense(frame_set_maps[:, -1], variables["params"]["end"])
    starts = reference_tcgl.dense(frame_set_maps[:, 0], variables["params"]["start"])
    expected = np.zeros((3, 3))
    for i, j in np.ndindex(expected.shape):
        expected[i, j] = reference_tcgl.cosine_similarity(ends[i].ravel(), starts[j].ravel())
    np.testing.assert_allclose(similarities, expected, atol=1e-3)
