"""TCGL's pretraining step in PyTorch, with batched backbone calls and dense adjacency matrices.

Submodules have the names of the Flax ones, so that both can load the same weights. Shapes: B videos give K tuples each,
N = B * K in all. A tuple has n snippets, and a snippet has m frame-sets of L frames.
"""

import itertools
import math

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.harness import Workload
from benchmarks.peer_options import PeerOptions
from benchmarks.peers import backbones
from benchmarks.peers.optimizers import make_optimizer_step
from benchmarks.peers.region_flow import crop_to_motion
from benchmarks.peers.transforms import INPUT_TRANSFORMS, jitter_color, sample_grid
from tcgl_jax.config.validation import get_snippet_frames

_BOUNDARY_CHANNELS = 16
_BOUNDARY_LOGIT_SCALE = 30


class _GraphContrast(nn.Module):
    """A GCN and a contrastive loss between two randomly corrupted views of a chain graph."""

    def __init__(self, feature_count: int, loss_config: ConfigDict) -> None:
        super().__init__()
        self.gcn = backbones.make_sequential(dense=nn.Linear(feature_count, feature_count))
        self.hidden = nn.Linear(feature_count, feature_count)
        self.projection = nn.Linear(feature_count, feature_count)
        self.view_rates = [(view.edge_removal, view.feature_masking) for view in (loss_config.view1, loss_config.view2)]
        self.temperature = loss_config.graph_temperature

    def _embed_view(self, nodes: Tensor, edge_removal: float, feature_masking: float) -> Tensor:
        graph_count, node_count, feature_count = nodes.shape
        edge_mask = torch.rand(graph_count, node_count - 1, device=nodes.device) >= edge_removal
        edges = torch.diag_embed(edge_mask.float(), 1)
        adjacency = edges + edges.mT + torch.eye(node_count, device=nodes.device)
        inverse_sqrt_degree = adjacency.sum(-1).rsqrt()
        adjacency = inverse_sqrt_degree[:, :, None] * adjacency * inverse_sqrt_degree[:, None]
        feature_mask = torch.rand(graph_count, 1, feature_count, device=nodes.device) >= feature_masking
        return self.gcn(adjacency @ (nodes * feature_mask))

    def forward(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the loss of `nodes` [graphs, nodes, D], and their embeddings in the second view."""
        view1, view2 = (self._embed_view(nodes, *rates) for rates in self.view_rates)
        hidden = functional.elu(self.hidden(torch.cat([view1, view2], 1)))
        z = functional.normalize(self.projection(hidden), dim=-1)
        is_same_node = torch.eye(z.shape[1], dtype=torch.bool, device=z.device)
        log_probs = (z @ z.mT / self.temperature).masked_fill(is_same_node, -math.inf).log_softmax(-1)
        # A node's positive is the same node in the other view.
        positive_log_probs = log_probs.roll(nodes.shape[1], -1).diagonal(dim1=1, dim2=2)
        return -positive_log_probs.mean(), view2


class _OrderHead(nn.Module):
    """Adaptive order prediction: maps snippet features [N, n, D] to logits [N, n!] over their permutations."""

    def __init__(self, snippet_count: int, feature_count: int, dropout_rate: float) -> None:
        super().__init__()
        self.joint = nn.Linear(snippet_count * feature_count, feature_count // 2)
        self.excitation = nn.Linear(feature_count // 2, feature_count)
        self.hidden = nn.Linear(snippet_count * feature_count, feature_count)
        self.dropout = nn.Dropout(dropout_rate)
        self.logits = nn.Linear(feature_count, math.factorial(snippet_count))

    def forward(self, snippets: Tensor) -> Tensor:
        gate = self.excitation(self.joint(snippets.flatten(1))).relu()
        hidden = self.hidden((gate[:, None] * snippets).flatten(1)).relu()
        return self.logits(self.dropout(hidden))


class _BoundaryMatcher(nn.Module):
    """Maps feature maps [N, n, m, H, W, C] to scores [N, n, n] that snippet j starts as snippet i ends."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.end = nn.Linear(channel_count, _BOUNDARY_CHANNELS)
        self.start = nn.Linear(channel_count, _BOUNDARY_CHANNELS)

    def forward(self, feature_maps: Tensor) -> Tensor:
        ends = functional.normalize(self.end(feature_maps[:, :, -1]).flatten(2), dim=-1)
        starts = functional.normalize(self.start(feature_maps[:, :, 0]).flatten(2), dim=-1)
        return _BOUNDARY_LOGIT_SCALE * ends @ starts.mT


def _compute_video_contrastive_loss(snippets: Tensor, temperature: float) -> Tensor:
    """Returns InfoNCE on `snippets` [B, K, n, D]. A snippet's positives are in the other tuples of its video."""
    _, tuple_count, snippet_count, _ = snippets.shape
    z = functional.normalize(functional.batch_norm(snippets.flatten(0, 2), None, None, training=True), dim=-1)
    tuple_indices = torch.arange(len(z), device=z.device) // snippet_count
    video_indices = tuple_indices // tuple_count
    is_same_tuple = tuple_indices[:, None] == tuple_indices
    is_positive = (video_indices[:, None] == video_indices) & ~is_same_tuple
    log_probs = (z @ z.T / temperature).masked_fill(is_same_tuple, -math.inf).log_softmax(-1)
    positive_count = (tuple_count - 1) * snippet_count
    return -log_probs.where(is_positive, 0).sum(-1).mean() / positive_count


class TCGL(nn.Module):
    """The pretraining loss of the paper's recipe or the default one, on the same uint8 batch as the JAX step."""

    def __init__(self, config: ConfigDict, options: PeerOptions) -> None:
        super().__init__()
        self.crop = crop_to_motion if config.clip.input == "region_flow" else sample_grid
        self.transform_input = INPUT_TRANSFORMS[config.clip.input]
        self.jitter_strength = config.augment.colour_jitter
        self.gray_rate = config.augment.gray_rate
        self.is_paper_recipe = config.loss.order_reads_graph
        self.lambda_graph = config.loss.lambda_graph
        self.lambda_video = config.loss.lambda_video
        self.video_temperature = config.loss.video_temperature

        self.memory_format = backbones.get_memory_format(options)
        self.use_autocast = options.use_bfloat16 or options.device == "cuda"
        gpu_has_bfloat16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
        # float16 runs without loss scaling, which can only favor this peer's speed.
        self.autocast_dtype = torch.bfloat16 if gpu_has_bfloat16 or options.use_bfloat16 else torch.float16

        width = config.model.width
        feature_count = frame_set_channels = 8 * width
        if not self.is_paper_recipe:
            snippet_frames = get_snippet_frames(config.sampling, config.clip.frames)
            frame_set_channels = width * snippet_frames // config.sampling.frame_sets
        backbone_config = backbones.BackboneConfig(config.model.backbone, width, config.model.depth)
        self.backbone = backbones.build_backbone(backbone_config).to(memory_format=self.memory_format)
        self.inter = _GraphContrast(feature_count, config.loss)
        self.intra = _GraphContrast(frame_set_channels, config.loss) if self.lambda_graph else None
        self.order = _OrderHead(config.sampling.snippets, feature_count, config.loss.dropout)
        if not self.is_paper_recipe:
            self.joins = _BoundaryMatcher(frame_set_channels)
        permutations = torch.tensor(list(itertools.permutations(range(config.sampling.snippets))))
        self.register_buffer("permutations", permutations, persistent=False)

    def encode_clips(self, pixels: Tensor, map_length: int = 0) -> tuple[Tensor, Tensor | None]:
        """Runs the backbone.

        Args:
            pixels: Clips [clips, T, H, W, C] in [0, 1].
            map_length: The temporal length of the intermediate feature map to return.

        Returns:
            Pooled features [clips, D], and the last feature map [clips, C', map_length, H', W'], if there is one.
        """
        x = self.transform_input(pixels).permute(0, 4, 1, 2, 3).contiguous(memory_format=self.memory_format)
        feature_map = None
        with torch.autocast(x.device.type, self.autocast_dtype, enabled=self.use_autocast):
            for layer in self.backbone:
                x = layer(x)
                if x.shape[2] == map_length:
                    feature_map = x
        return x.float().mean((2, 3, 4)), feature_map

    def _predict_all_orders(self, snippets: Tensor, feature_maps: Tensor) -> Tensor:
        """Returns order logits [N * n!, n!] for every permutation of each tuple's `snippets` [N, n, D]."""
        centered = snippets - snippets.mean(1, keepdim=True)
        normalized = centered * (centered.square().mean((1, 2), keepdim=True) + 1e-6).rsqrt()
        # For each input permutation and candidate order, the indices of the snippets from first to last.
        sequences = self.permutations[:, self.permutations.argsort()]
        boundary_scores = self.joins(feature_maps)[:, sequences[..., :-1], sequences[..., 1:]].sum(-1)
        return self.order(normalized[:, self.permutations].flatten(0, 1)) + boundary_scores.flatten(0, 1)

    def forward(self, clips: Tensor, order: Tensor, grid: Tensor | None = None) -> Tensor:
        """Computes the loss.

        Args:
            clips: uint8 shuffled snippets [B, K, n, m, L, H, W, C].
            order: Each snippet's index in time, [B, K, n].
            grid: The row and column positions of each tuple's crop, [B, K, 2, size], if the clips need resampling.

        Returns:
            The scalar loss.
        """
        _, tuple_count, snippet_count, frame_set_count, frame_set_length, *frame_shape = clips.shape
        pixels = clips.float().reshape(-1, snippet_count, frame_set_count * frame_set_length, *frame_shape) / 255
        order = order.flatten(0, 1).long()
        if grid is not None:
            pixels = self.crop(pixels, grid.flatten(0, 1))
        if self.jitter_strength or self.gray_rate:
            pixels = jitter_color(pixels, self.jitter_strength, self.gray_rate)

        snippets, feature_maps = self.encode_clips(pixels.flatten(0, 1), frame_set_count)
        snippets = snippets.unflatten(0, (-1, snippet_count))
        graph_loss, node_embeddings = self.inter(snippets.take_along_dim(order.argsort()[..., None], 1))

        # The intra-snippet graphs use only the first tuple of each video.
        if self.is_paper_recipe:
            frame_sets, _ = self.encode_clips(pixels[::tuple_count].reshape(-1, frame_set_length, *pixels.shape[-3:]))
            frame_sets = frame_sets.unflatten(0, (-1, frame_set_count))
            logits = self.order(node_embeddings.take_along_dim(order[..., None], 1))
            video_loss = 0
        else:
            feature_maps = feature_maps.float().movedim(1, -1).unflatten(0, (-1, snippet_count))
            frame_sets = feature_maps[::tuple_count].mean((3, 4)).flatten(0, 1)
            logits = self._predict_all_orders(snippets, feature_maps)
            order = order[:, self.permutations].flatten(0, 1)
            snippets_by_video = snippets.unflatten(0, (-1, tuple_count))
            video_loss = _compute_video_contrastive_loss(snippets_by_video, self.video_temperature)
        if self.intra:
            intra_loss, _ = self.intra(frame_sets)
            graph_loss = graph_loss + snippet_count * intra_loss

        labels = (order[:, None] == self.permutations).all(-1).int().argmax(-1)
        order_loss = functional.cross_entropy(logits, labels)
        return self.lambda_video * video_loss + self.lambda_graph * graph_loss + order_loss


def make_step_workload(
    config: ConfigDict,
    batch: dict[str, np.ndarray],
    step_count: int,
    weights: dict[str, np.ndarray],
    options: PeerOptions,
) -> Workload:
    """Creates a workload that trains on one batch, which is already on the device.

    Args:
        config: A pretraining config.
        batch: The arrays `clips`, `order` and optionally `grid`, as `TCGL.forward` takes them.
        step_count: The number of steps in each call of the workload.
        weights: The initial weights, from `seeded_inputs.to_torch_weights`.
        options: How to run the network.

    Returns:
        The workload, which returns the last step's loss.
    """
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = True
    model = TCGL(config, options)
    backbones.load_weights(model, weights)
    model.to(options.device)
    apply_gradients = make_optimizer_step(model, config.optimizer, fused=options.device == "cuda")
    compute_loss = torch.compile(model, dynamic=False) if options.mode == "compiled" else model
    inputs = [torch.tensor(batch[name], device=options.device) for name in ("clips", "order", "grid") if name in batch]

    def run_steps() -> float:
        for _ in range(step_count):
            model.zero_grad()
            loss = compute_loss(*inputs)
            loss.backward()
            apply_gradients()
        return loss.item()

    return run_steps
