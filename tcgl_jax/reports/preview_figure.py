"""Draws one pretraining example: its shuffled snippets, their frame-sets, and both views of each graph."""

import math
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

_MAX_FEATURES_SHOWN = 24
_REMOVED_COLOR = "#d1495b"


class GraphViewMasks(NamedTuple):
    """The parts of a chain graph that remain in one corrupted view.

    Attributes:
        edges: bool [N - 1], true for each edge that was not removed.
        nodes: bool [N], true for each node that was not removed.
        features: bool [F], true for each feature that was not masked.
    """

    edges: np.ndarray
    nodes: np.ndarray
    features: np.ndarray


def _tile_frame_sets(frame_sets: np.ndarray) -> np.ndarray:
    """Returns `frame_sets` [m, L, H, W, 3] as one strip, with a wider white gap between sets than between frames."""
    frame_size = frame_sets.shape[2]
    frame_gap = math.ceil(frame_size / 24)
    set_gap = frame_size // 3
    padded_sets = np.pad(frame_sets, ((0, 0), (0, 0), (0, 0), (0, frame_gap), (0, 0)), constant_values=1)
    set_strips = [
        np.pad(np.hstack(list(frames)), ((0, 1), (0, set_gap), (0, 0)), constant_values=1) for frames in padded_sets
    ]
    strip = np.hstack(set_strips)
    return strip[:, : strip.shape[1] - set_gap]


def _draw_graph_view(axes: Axes, title: str, masks: GraphViewMasks) -> None:
    """Draws the chain of numbered nodes, above a row of squares for the first features."""
    node_count = len(masks.nodes)
    for index, is_present in enumerate(masks.edges):
        line_style, color = ("-", "#1d232b") if is_present else (":", _REMOVED_COLOR)
        axes.plot([index, index + 1], [0, 0], line_style, color=color, zorder=0)
    node_colors = np.where(masks.nodes, "#9ecae1", "#eeeeee")
    axes.scatter(range(node_count), np.zeros(node_count), s=1300 / max(3, node_count), c=node_colors)
    for index in range(node_count):
        axes.text(index, 0, str(index + 1), ha="center", va="center", fontsize=8)
    feature_mask = masks.features[:_MAX_FEATURES_SHOWN]
    axes.scatter(
        np.linspace(0, node_count - 1, len(feature_mask)),
        np.full(len(feature_mask), -0.9),
        s=14,
        c=np.where(feature_mask, "#777777", _REMOVED_COLOR),
        marker="s",
    )
    axes.set(xlim=(-0.4, node_count - 0.6), ylim=(-1.3, 0.7))
    axes.set_title(title, fontsize=9)
    axes.axis("off")


def draw_preview(
    title: str, rows: dict[str, np.ndarray], order: np.ndarray, graphs: dict[str, list[GraphViewMasks]]
) -> Image.Image:
    """Draws a panel for each snippet of a tuple, above a panel for each graph view.

    Args:
        title: The title of the figure.
        rows: Pixels [n, m, L, H, W, 3] in [0, 1] by row label, for n snippets with m frame-sets of L frames each.
        order: [n], the temporal index of the snippet in each slot of the shuffled tuple.
        graphs: The views of each graph, by graph name.

    Returns:
        An RGB image, 1,200 pixels wide.
    """
    snippet_count = len(order)
    strips = []
    for slot in range(snippet_count):
        strips.append(np.vstack([_tile_frame_sets(pixels[slot]) for pixels in rows.values()]))
    strip_height, strip_width, _ = strips[0].shape
    panel_height_inches = min(3.0, 10 * strip_height / strip_width) + 0.35
    figure = Figure((12, snippet_count * panel_height_inches + 1.9), dpi=100, layout="constrained")
    figure.suptitle(title, parse_math=False)
    grid = figure.add_gridspec(2, height_ratios=[snippet_count * panel_height_inches, 1.5])
    snippet_figure = figure.add_subfigure(grid[0])
    graph_figure = figure.add_subfigure(grid[1])

    for slot, (axes, strip) in enumerate(zip(snippet_figure.subplots(snippet_count), strips, strict=True)):
        axes.imshow(strip.clip(0, 1))
        axes.set_title(f"Slot {slot + 1} holds snippet {order[slot] + 1}", loc="left", fontsize=10)
        axes.set(xticks=[], frame_on=False)
        axes.set_yticks((np.arange(len(rows)) + 0.5) * strip_height / len(rows), list(rows), fontsize=9)
        axes.tick_params(length=0)

    views_by_title = {
        f"{graph_name}, view {view_number}": masks
        for graph_name, views in graphs.items()
        for view_number, masks in enumerate(views, start=1)
    }
    graph_axes = graph_figure.subplots(1, len(views_by_title))
    for axes, (view_title, masks) in zip(graph_axes, views_by_title.items(), strict=True):
        _draw_graph_view(axes, view_title, masks)
    graph_figure.supxlabel("Red marks a removed edge, or a masked feature among the first few.", fontsize=9)

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
