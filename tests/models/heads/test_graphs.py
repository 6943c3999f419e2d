import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tcgl_jax.models.heads.graphs import GraphAugmentation, GraphConvolution, build_chain_graph, mask_edges
from tests.models import reference_tcgl

NODE_COUNT = 4
EDGE_COUNT = NODE_COUNT - 1
REMOVED_EDGE_INDEX = NODE_COUNT
RNG = np.random.default_rng(0)
NODES = RNG.standard_normal((NODE_COUNT, 6), np.float32)
PARAMS = {"kernel": RNG.standard_normal((6, 5), np.float32), "bias": RNG.standard_normal(5, np.float32)}


@jax.jit
def apply_graph_convolution(edge_mask):
    graph = mask_edges(build_chain_graph(jnp.asarray(NODES)), edge_mask)
    graphs = jax.tree.map(lambda x: x[None], graph)
    with jax.default_matmul_precision("highest"):
        return GraphConvolution(5).apply({"params": {"dense": PARAMS}}, graphs)[0]


def sample_views(augmentation):
    """Returns 2,000 random views of a chain graph whose features are all 1."""
    graph = build_chain_graph(jnp.ones((NODE_COUNT, 50)))
    keys = jax.random.split(jax.random.key(0), 2000)
    return jax.device_get(jax.jit(jax.vmap(lambda key: augmentation(key, graph)))(keys))


@pytest.mark.parametrize("edge_mask", list(itertools.product((True, False), repeat=EDGE_COUNT)))
def test_graph_convolution_matches_reference_for_every_edge_mask(edge_mask):
    forward_edges = np.diag(np.array(edge_mask, float), 1)
    expected = reference_tcgl.graph_convolution(NODES, forward_edges + forward_edges.T, PARAMS)
    np.testing.assert_allclose(apply_graph_convolution(np.array(edge_mask)), expected, atol=1e-5)


def test_mask_edges_changes_graph_convolution_output():
    masked_output = apply_graph_convolution(np.array([True, False, True]))
    unmasked_output = apply_graph_convolution(np.ones(EDGE_COUNT, bool))
    assert np.abs(masked_output - unmasked_output).max() > 0.1


def test_augmentation_removes_edges_and_masks_features_at_given_rates():
    views = sample_views(GraphAugmentation(edge_removal=0.2, feature_masking=0.1))
    is_edge_removed = views.senders == REMOVED_EDGE_INDEX
    assert is_edge_removed.mean() == pytest.approx(0.2, abs=0.02)
    np.testing.assert_array_equal(is_edge_removed[:, :EDGE_COUNT], is_edge_removed[:, EDGE_COUNT:])
    assert (views.nodes == 0).mean() == pytest.approx(0.1, abs=0.01)
    assert (views.nodes == views.nodes[:, :1]).all()


def test_node_removal_removes_incident_edges():
    views = sample_views(GraphAugmentation(node_removal=0.3))
    is_node_removed = ~views.globals
    is_edge_removed = views.senders[:, :EDGE_COUNT] == REMOVED_EDGE_INDEX
    assert is_node_removed.mean() == pytest.approx(0.3, abs=0.02)
    np.testing.assert_array_equal(is_edge_removed, is_node_removed[:, :-1] | is_node_removed[:, 1:])


def test_gaussian_noise_perturbs_features_and_keeps_edges():
    views = sample_views(GraphAugmentation(gaussian_noise=0.5))
    assert (views.nodes.mean(), views.nodes.std()) == pytest.approx((1, 0.5), abs=0.01)
    assert (views.senders < REMOVED_EDGE_INDEX).all()
