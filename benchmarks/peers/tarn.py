"""Few-shot TARN in PyTorch with `nn.GRU`, with the same algebraic optimizations as the JAX model.

Each video is embedded once, and the EucCos comparison is computed from inner products, without materializing the
aligned segments. An episode is an array [ways, 1 + shots] of video indices, whose first column holds the queries.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.harness import Workload
from benchmarks.peer_options import PeerOptions

_FLAX_GRU_NAMES = {"weight_ih": "input_kernel", "weight_hh": "kernel", "bias_ih": "input_bias", "bias_hh": "bias"}
_EMBEDDING_BATCH_SIZE = 100
_EPSILON = 1e-6


def _to_state_dict(params: Any) -> dict[str, Tensor]:
    """Converts the parameters of a Flax `FewShotTARN` to the names and layouts of `_TARN`."""
    arrays = {}
    for torch_name, flax_name in _FLAX_GRU_NAMES.items():
        arrays[f"embedding.{torch_name}_l0"] = params["embedding"]["forward"][flax_name]
        arrays[f"embedding.{torch_name}_l0_reverse"] = params["embedding"]["backward"][flax_name]
        arrays[f"metric.{torch_name}_l0"] = params["metric"][flax_name]
    for name, layer in (("attention", params["attention"]), ("score", params["score"]["layer"])):
        arrays[f"{name}.weight"] = layer["kernel"]
        arrays[f"{name}.bias"] = layer["bias"]
    return {name: torch.tensor(array.T) for name, array in arrays.items()}


class _TARN(nn.Module):
    """Few-shot TARN for videos of equal length, which need no packed sequences."""

    def __init__(self, params: Any) -> None:
        super().__init__()
        input_size, gate_size = params["embedding"]["forward"]["input_kernel"].shape
        hidden_size = gate_size // 3
        self.embedding = nn.GRU(input_size, hidden_size, batch_first=True, bidirectional=True)
        self.attention = nn.Linear(2 * hidden_size, 2 * hidden_size)
        self.metric = nn.GRU(2, hidden_size)
        self.score = nn.Linear(hidden_size, 1)
        self.load_state_dict(_to_state_dict(params))

    def compute_relation_logits(self, queries: Tensor, support: Tensor, keys: Tensor) -> Tensor:
        """Maps `queries` [B, Q, M, d], and `support` and its attention `keys` [B, S, N, d], to logits [B, Q, S]."""
        attention = torch.einsum("bqmd,bsnd->bsqmn", queries, keys).softmax(-1)
        # Inner products of each query segment q and its aligned support segment h = attention @ support.
        q_dot_q = (queries * queries).sum(-1)[:, None]
        q_dot_h = (attention * torch.einsum("bqmd,bsnd->bsqmn", queries, support)).sum(-1)
        h_dot_h = (attention * torch.einsum("bsqmk,bskn->bsqmn", attention, support @ support.mT)).sum(-1)
        distance = ((q_dot_q - 2 * q_dot_h + h_dot_h).clamp(min=0) + _EPSILON).sqrt()
        cosine = q_dot_h * ((q_dot_q + _EPSILON) * (h_dot_h + _EPSILON)).rsqrt()
        comparisons = torch.stack([distance, cosine], -1)
        _, final_state = self.metric(comparisons.flatten(0, 2).transpose(0, 1))
        return self.score(final_state).reshape(cosine.shape[:3]).mT

    def forward(self, features: Tensor) -> Tensor:
        """Returns the loss of one episode's `features` [ways, 1 + shots, segments, D]."""
        way_count = len(features)
        states, _ = self.embedding(features.flatten(0, 1))
        states = states.unflatten(0, features.shape[:2])
        queries = states[None, :, 0]
        support = states[None, :, 1:].flatten(1, 2)
        logits = self.compute_relation_logits(queries, support, self.attention(support))
        logits = logits.reshape(way_count, way_count, -1)
        targets = torch.eye(way_count, device=logits.device)[..., None].expand_as(logits)
        return nn.functional.binary_cross_entropy_with_logits(logits, targets)


def make_training_workload(
    features: np.ndarray, episodes: np.ndarray, params: Any, options: PeerOptions, learning_rate: float, momentum: float
) -> Workload:
    """Creates a workload that takes one SGD step per episode.

    Args:
        features: Segment features [videos, segments, 1, D].
        episodes: Video indices [episodes, ways, 1 + shots].
        params: The initial parameters of a Flax `FewShotTARN`.
        options: The precision and device.
        learning_rate: SGD's learning rate.
        momentum: SGD's momentum.

    Returns:
        The workload, which returns the last episode's loss.
    """
    model = _TARN(params).to(options.device)
    optimizer = torch.optim.SGD(model.parameters(), learning_rate, momentum, fused=True)

    def train_on_episodes() -> float:
        for episode in episodes:
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=options.use_bfloat16):
                loss = model(torch.from_numpy(features[episode, :, 0]).to(options.device))
            loss.backward()
            optimizer.step()
        return loss.item()

    return train_on_episodes


def make_evaluation_workload(
    features: np.ndarray, episodes: np.ndarray, params: Any, options: PeerOptions, pairs_per_batch: int
) -> Workload:
    """Creates a workload that embeds every video and then scores the episodes.

    Args:
        features: Segment features [videos, segments, 1, D].
        episodes: Video indices [episodes, ways, 1 + shots].
        params: The parameters of a Flax `FewShotTARN`.
        options: The precision and device.
        pairs_per_batch: The maximum number of (query, support video) pairs to compare in one batch.

    Returns:
        The workload, which returns log relation scores [episodes, queries, ways].
    """
    model = _TARN(params).to(options.device)
    _, way_count, videos_per_class = episodes.shape
    pairs_per_episode = way_count * way_count * (videos_per_class - 1)
    episodes_per_batch = max(1, pairs_per_batch // pairs_per_episode)

    @torch.inference_mode()
    def score_episodes() -> np.ndarray:
        # Only the embedding can use bfloat16: the distances need float32.
        with torch.autocast("cpu", enabled=options.use_bfloat16):
            feature_batches = torch.from_numpy(features[:, :, 0]).split(_EMBEDDING_BATCH_SIZE)
            states = torch.cat([model.embedding(batch.to(options.device))[0] for batch in feature_batches]).float()
        keys = model.attention(states)
        scores = []
        for batch in torch.from_numpy(episodes).split(episodes_per_batch):
            query_indices = batch[:, :, 0]
            support_indices = batch[:, :, 1:].flatten(1)
            logits = model.compute_relation_logits(
                states[query_indices], states[support_indices], keys[support_indices]
            )
            scores.append(logits.unflatten(2, (way_count, -1)).sigmoid().mean(-1).log())
        return torch.cat(scores).cpu().numpy()

    return score_episodes
