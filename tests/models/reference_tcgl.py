"""A reference implementation of the TCGL equations in NumPy, with explicit loops and no code from the library."""

import itertools

import numpy as np

BOUNDARY_LOGIT_SCALE = 30


def dense(x, params):
    return x @ params["kernel"] + params.get("bias", 0)


def cosine_similarity(a, b):
    return a @ b / (np.linalg.norm(a) * np.linalg.norm(b))


def make_chain_adjacency(node_count):
    return np.eye(node_count, k=1) + np.eye(node_count, k=-1)


def graph_convolution(x, adjacency, params):
    adjacency_with_self_loops = adjacency + np.eye(len(x))
    inverse_sqrt_degree = np.diag(adjacency_with_self_loops.sum(1) ** -0.5)
    normalized_adjacency = inverse_sqrt_degree @ adjacency_with_self_loops @ inverse_sqrt_degree
    return normalized_adjacency @ (x @ params["kernel"]) + params["bias"]


def apply_projection_head(x, params):
    hidden = dense(x, params["hidden"])
    elu = np.where(hidden > 0, hidden, np.expm1(hidden))
    return dense(elu, params["projection"])


def node_loss(u, v, i, temperature):
    """Computes the negative logarithm of Eq. 3 for node `i`."""

    def compute_term(candidate):
        return np.exp(cosine_similarity(u[i], candidate) / temperature)

    positive = compute_term(v[i])
    negatives = sum(compute_term(v[k]) + compute_term(u[k]) for k in range(len(u)) if k != i)
    return -np.log(positive / (positive + negatives))


def graph_loss(u, v, temperature):
    """Computes Eq. 4."""
    total = sum(node_loss(u, v, i, temperature) + node_loss(v, u, i, temperature) for i in range(len(u)))
    return total / (2 * len(u))


def order_loss(features, order, params, joins=None):
    """Computes Eq. 7 to 10. Each order's logit also gets the `joins` of the snippets that it makes consecutive."""
    if "joint" in params:
        excitation = dense(dense(features.ravel(), params["joint"]), params["excitation"])
        features = np.maximum(excitation, 0) * features
    logits = dense(np.maximum(dense(features.ravel(), params["hidden"]), 0), params["logits"])
    candidate_orders = list(itertools.permutations(range(len(features))))
    if joins is not None:
        for index, candidate_order in enumerate(candidate_orders):
            consecutive_pairs = itertools.pairwise(np.argsort(candidate_order))
            logits[index] += BOUNDARY_LOGIT_SCALE * sum(joins[i, j] for i, j in consecutive_pairs)
    return np.log(np.exp(logits).sum()) - logits[candidate_orders.index(tuple(order))]


def video_loss(embeddings, sources, temperature):
    """Computes the contrast between videos for `embeddings` [videos, tuples, snippets, F]."""
    anchor_losses = []
    for anchor_index in np.ndindex(embeddings.shape[:3]):
        anchor_video, anchor_tuple, _ = anchor_index
        positive_logits, negative_logits = [], []
        for video, tuple_index, snippet in np.ndindex(embeddings.shape[:3]):
            logit = cosine_similarity(embeddings[anchor_index], embeddings[video, tuple_index, snippet]) / temperature
            if video == anchor_video and tuple_index != anchor_tuple:
                positive_logits.append(logit)
            if sources[video] != sources[anchor_video]:
                negative_logits.append(logit)
        log_denominator = np.log(np.exp(positive_logits + negative_logits).sum())
        anchor_losses.append(log_denominator - np.mean(positive_logits))
    return np.mean(anchor_losses)


def total_loss(snippets, frame_sets, joins, order, params, loss_config):
    """Computes Eq. 11 for one tuple, with no graph augmentation."""
    temperature = loss_config.graph_temperature
    inter_adjacency = np.abs(order[:, None] - order) == 1
    node_embeddings = graph_convolution(snippets, inter_adjacency, params["inter"]["gcn"]["dense"])
    projections = apply_projection_head(node_embeddings, params["inter"])
    graph_term = loss_config.beta * graph_loss(projections, projections, temperature)
    for nodes in frame_sets:
        intra_embeddings = graph_convolution(nodes, make_chain_adjacency(len(nodes)), params["intra"]["gcn"]["dense"])
        projections = apply_projection_head(intra_embeddings, params["intra"])
        graph_term += loss_config.alpha * graph_loss(projections, projections, temperature)

    if loss_config.order_reads_graph:
        order_term = order_loss(node_embeddings, order, params["order"], joins)
    else:
        deviations = snippets - snippets.mean(0)
        features = deviations / deviations.std()
        order_losses = []
        for permutation in map(list, itertools.permutations(range(len(order)))):
            permuted_joins = None if joins is None else joins[permutation][:, permutation]
            order_losses.append(order_loss(features[permutation], order[permutation], params["order"], permuted_joins))
        order_term = np.mean(order_losses)
    return loss_config.lambda_graph * graph_term + loss_config.lambda_order * order_term
