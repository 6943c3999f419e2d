import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tcgl_jax.losses import graph_contrast_loss, video_contrast_loss
from tests.models import reference_tcgl


@settings(max_examples=15)
@given(st.sampled_from([2, 3, 4]), st.floats(0.1, 1), st.integers(0, 1000))
def test_graph_contrast_loss_matches_reference(node_count, temperature, seed):
    u, v = np.random.default_rng(seed).standard_normal((2, 3, node_count, 7), np.float32)
    actual = jax.jit(graph_contrast_loss)(u, v, np.ones((3, 2 * node_count), bool), temperature)
    expected = [reference_tcgl.graph_loss(*views, temperature) for views in zip(u, v, strict=True)]
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("node_count", "fill_value"), [(3, 1.0), (4, 1.0), (3, 0.0)])
def test_graph_contrast_loss_of_collapsed_embeddings_is_log_candidate_count(node_count, fill_value):
    nodes = np.full((1, node_count, 5), fill_value, np.float32)
    node_mask = np.ones((1, 2 * node_count), bool)
    loss, gradient = jax.jit(jax.value_and_grad(lambda u: graph_contrast_loss(u, nodes, node_mask, 0.5)[0]))(nodes)
    assert loss == pytest.approx(np.log(2 * node_count - 1), rel=1e-5)
    assert np.isfinite(gradient).all()


def test_graph_contrast_loss_ignores_masked_nodes():
    u, v = np.random.default_rng(0).standard_normal((2, 2, 3, 7), np.float32)
    node_mask = np.array([[1, 0, 1, 1, 0, 1], [0, 0, 0, 1, 1, 1]], bool)
    u_mask = node_mask[:, :3]
    losses, vjp_fn = jax.vjp(lambda u: graph_contrast_loss(u, v, node_mask, 0.5), u * u_mask[..., None])
    (gradient,) = vjp_fn(np.ones(2, np.float32))
    np.testing.assert_allclose(losses, [reference_tcgl.graph_loss(u[0, ::2], v[0, ::2], 0.5), 0], rtol=1e-3)
    assert not np.asarray(gradient)[~u_mask].any()


@settings(max_examples=10)
@given(st.lists(st.integers(0, 3), min_size=4, max_size=4), st.integers(0, 1000))
def test_video_contrast_loss_matches_reference(sources, seed):
    embeddings = np.random.default_rng(seed).standard_normal((4, 2, 3, 5), np.float32)
    actual = jax.jit(video_contrast_loss)(embeddings, np.array(sources), 0.15)
    assert actual == pytest.approx(reference_tcgl.video_loss(embeddings, sources, 0.15), rel=1e-4)
