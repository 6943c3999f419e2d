"""Synthetic clustered embeddings for the graph and classification tests."""

import numpy as np

from tcgl_jax.utils.arrays import l2_normalize


def make_clustered_embeddings(cluster_ids, rng, noise=0.65):
    """Returns one L2-normalized 96-dimensional embedding per element of `cluster_ids`, which must be below 39.

    With the default `noise`, cosine similarities are about 0.7 within a cluster and 0.3 between clusters.
    """
    directions = l2_normalize(np.random.default_rng(1).standard_normal((40, 96)))
    shared_direction = directions[-1]
    centers = 0.66 * shared_direction + 0.75 * directions[cluster_ids]
    return l2_normalize(centers + noise * l2_normalize(rng.standard_normal(centers.shape))).astype(np.float32)
