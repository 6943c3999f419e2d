"""A reference implementation of TARN in float64 NumPy, for one pair of unpadded videos at a time."""

import numpy as np
from scipy.special import expit, softmax

EPSILON = 1e-6


def dense(params, x):
    return x @ params["kernel"] + params["bias"]


def relu(x):
    return np.maximum(x, 0)


def run_gru(params, sequence):
    """Returns the hidden state after each step of `sequence`."""
    h = np.zeros(len(params["kernel"]))
    states = []
    for x in sequence:
        x_r, x_z, x_n = np.split(x @ params["input_kernel"] + params["input_bias"], 3)
        h_r, h_z, h_n = np.split(dense(params, h), 3)
        z = expit(x_z + h_z)
        h = (1 - z) * np.tanh(x_n + expit(x_r + h_r) * h_n) + z * h
        states.append(h)
    return np.array(states)


def embed_video(params, config, video):
    """Maps `video` [segments, frames, D] to its segment embeddings."""
    frames = video.reshape(-1, video.shape[-1])
    if config.matching == "single":
        return run_gru(params["forward"], frames)[-1:]
    if config.embedding == "frames":
        return np.array([run_gru(params["forward"], segment)[-1] for segment in video])
    return np.hstack([run_gru(params["forward"], frames), run_gru(params["backward"], frames[::-1])[::-1]])


def compare_vectors(params, comparison, q, h):
    """Applies one of the comparisons of Table 1."""
    if comparison == "euccos":
        distance = np.sqrt(np.sum((q - h) ** 2) + EPSILON)
        cosine = q @ h / np.sqrt((q @ q + EPSILON) * (h @ h + EPSILON))
        return np.array([distance, cosine])
    if comparison == "mult":
        return q * h
    if comparison == "subt":
        return (q - h) ** 2
    inputs = [q, h] if comparison == "nn" else [(q - h) ** 2, q * h]
    return relu(dense(params["comparison"]["layer"], np.concatenate(inputs)))


def compute_attention(params, s, q):
    """Returns A [N, M] of Eq. 1."""
    return softmax(dense(params, s) @ q.T, axis=0)


def compute_few_shot_relation(params, config, query_video, support_video):
    q = embed_video(params["embedding"], config, query_video)
    s = embed_video(params["embedding"], config, support_video)
    if config.matching == "single":
        hidden = relu(dense(params["metric"], compare_vectors(params, config.comparison, q[0], s[0])))
    else:
        h = compute_attention(params["attention"], s, q).T @ s
        comparisons = [compare_vectors(params, config.comparison, *pair) for pair in zip(q, h, strict=True)]
        hidden = run_gru(params["metric"], comparisons)[-1]
    return dense(params["score"]["layer"], hidden)[0]


def compute_zero_shot_relation(params, config, video, class_embedding):
    q = embed_video(params["embedding"], config, video)
    s = dense(params["semantic"], relu(dense(params["semantic_hidden"], class_embedding)))
    if config.matching == "single":
        pairs = [(q[0], s)]
    elif config.matching == "attended":
        pairs = [(s, compute_attention(params["attention"], q, s[None])[:, 0] @ q)]
    else:
        attention = softmax(q @ dense(params["attention"], s))
        pairs = zip(q, np.outer(attention, s), strict=True)
    comparisons = np.array([compare_vectors(params, config.comparison, *pair) for pair in pairs])
    return dense(params["score"]["layer"], relu(dense(params["metric"], comparisons))).mean()


def query_loss(relations, label):
    """Computes Eq. 2 for the relation logits [C, K] of one query whose class is `label`."""
    q = expit(relations)
    t = (np.arange(len(relations)) == label)[:, None]
    return -np.sum(t * np.log(q) + (1 - t) * np.log(1 - q)) / q.size
