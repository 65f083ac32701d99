"""The drawing of the anchor plot. It imports no torch, so that a new interpreter can run it within a second."""

from __future__ import annotations

import io
import os
import pickle
import sys
import textwrap
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLORS = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#6a3d9a"

_UNMATCHED_COLOR = "#d62728"
_BIN_COUNT = 80
_MAX_MARKERS = 5000
_MIN_AXIS_LIMIT = 0.25  # pixels
_AXIS_MARGIN = 1.4  # a factor, since the axes are logarithmic
_LEGEND_COLUMNS = 58  # characters
_LEGEND_LINES_PER_LAYER = 4
_LEGEND_LINE_HEIGHT = 0.2  # inches

Layers = dict[str, np.ndarray]
"""The (per layer, 2) anchors in pixels of each layer, by its name in the legend. Empty for placeholders."""


class AnchorPlot(NamedTuple):
    """The content of an anchor plot. Sizes are in pixels."""

    wh: np.ndarray  # (N, 2)
    panels: dict[str, Layers]  # by title
    thr: float
    min_side: float
    input_size: tuple[float, float] | None


def create_figure(width: float, height: float) -> Figure:
    """Return a figure of this size in inches, which needs no display and does not change pyplot's state."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("plots need matplotlib: pip install matplotlib") from error
    figure = Figure((width, height), dpi=110, layout="constrained")
    vars(figure)["_repr_png_"] = partial(_render_png, figure)  # IPython has no formatter until pyplot is used
    return figure


def draw_anchor_plot(plot: AnchorPlot) -> Figure:
    """Return a figure with the density of the box sizes and one set of anchors in each panel."""
    line_count = max(len("\n".join(_format_legend(layers)).splitlines()) for layers in plot.panels.values())
    figure = create_figure(5 * len(plot.panels) + 1, 5.8 + _LEGEND_LINE_HEIGHT * line_count)
    row = figure.subplots(1, len(plot.panels), sharey=True, squeeze=False)[0]

    edges = np.geomspace(*_get_axis_limits(plot), _BIN_COUNT + 1)
    visible_wh = plot.wh.clip(edges[1], None)
    density = np.ma.masked_equal(np.histogramdd(visible_wh, bins=[edges, edges])[0].T, 0)
    max_count = max(density.max(), 10)
    # A layer has the same color in both panels.
    names = dict.fromkeys(name for layers in reversed(plot.panels.values()) for name in layers)
    colors = {name: COLORS[index % len(COLORS)] for index, name in enumerate(names)}

    for axes, (title, layers) in zip(row, plot.panels.items()):
        # With `vmin` below 1, a bin with one box is gray instead of white.
        mesh = axes.pcolormesh(
            edges, edges, density, cmap="Greys", norm="log", vmin=max_count**-0.4, vmax=max_count, rasterized=True
        )
        axes.set(xscale="log", yscale="log", xlim=edges[[0, -1]], ylim=edges[[0, -1]], xlabel="width (px)")
        for axis in axes.xaxis, axes.yaxis:
            _set_log_ticks(axis, subs=(1, 2, 5) if edges[-1] / edges[0] < 5000 else (1,))
        _draw_limits(axes, plot)
        if not layers:
            axes.set_title("The anchors are placeholders")
            continue
        for (name, anchors), label in zip(layers.items(), _format_legend(layers)):
            axes.scatter(*anchors.T, c=colors[name], s=55, edgecolors="white", zorder=4, label=label)
            _draw_matched_region(axes, anchors, plot.thr, colors[name])
        _draw_scores(axes, title, plot, np.concatenate(list(layers.values())), visible_wh)
        legend = axes.legend(
            loc="upper left", bbox_to_anchor=(0, -0.11), frameon=False, fontsize=9, borderaxespad=0, alignment="left"
        )
        legend.set_title(f"Each outline encloses the sizes that a layer matches, within {plot.thr:g}×", {"size": 9})

    row[0].set_ylabel("height (px)")
    colorbar = figure.colorbar(mesh, ax=row, label=f"labels per bin, of {len(plot.wh):,}", shrink=0.7, aspect=30)
    colorbar.ax.set_ylim(1, max_count)
    _set_log_ticks(colorbar.ax.yaxis, subs=(1, 3))
    return figure


def save_plot_from_stdin() -> None:
    """Read a pickled `AnchorPlot` and a path from stdin, and write the plot there atomically, as a PNG."""
    plot, path = pickle.load(sys.stdin.buffer)
    content = _render_png(draw_anchor_plot(plot))
    temporary_path = f"{path}.{os.getpid()}.tmp"
    try:
        with open(temporary_path, "wb") as file:
            file.write(content)
        os.replace(temporary_path, path)
    finally:
        if os.path.exists(temporary_path):
            os.remove(temporary_path)


def _render_png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png")
    return content.getvalue()


def _get_axis_limits(plot: AnchorPlot) -> tuple[float, float]:
    sides = [plot.wh.min(), plot.wh.max(), plot.min_side, *(plot.input_size or ())]
    sides += [side for layers in plot.panels.values() for anchors in layers.values() for side in anchors.flat]
    return max(min(sides), _MIN_AXIS_LIMIT) / _AXIS_MARGIN, max(sides) * _AXIS_MARGIN


def _set_log_ticks(axis: Any, subs: tuple[int, ...]) -> None:
    from matplotlib.ticker import LogLocator, NullLocator

    axis.set_major_locator(LogLocator(subs=subs, numticks=20))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(NullLocator())


def _format_legend(layers: Layers) -> list[str]:
    """Return each layer's name with the sizes of its anchors."""
    labels = []
    for name, anchors in layers.items():
        sizes = ", ".join("×".join(f"{side:.4g}" for side in wh) for wh in anchors.tolist())
        labels.append(textwrap.fill(f"{name}: {sizes}", _LEGEND_COLUMNS, max_lines=_LEGEND_LINES_PER_LAYER))
    return labels


def _draw_limits(axes: Any, plot: AnchorPlot) -> None:
    """Draw the minimum side that the trainer keeps, and the size of the image."""
    line_style = {"color": "0.35", "linewidth": 0.8, "linestyle": "--"}
    text_style = {"color": "0.25", "fontsize": 8, "textcoords": "offset points", "zorder": 5}
    low = plot.min_side
    width, height = plot.input_size or (axes.get_xlim()[1],) * 2
    axes.plot([low, low, width, width, low], [low, height, height, low, low], **line_style)
    axes.annotate(f"{low:g} px limit", (width, low), (-3, -3), ha="right", va="top", **text_style)
    if plot.input_size:
        axes.annotate(f"image size {width:g}×{height:g}", (low, height), (0, 2), va="bottom", **text_style)


def _draw_matched_region(axes: Any, anchors: np.ndarray, thr: float, color: str) -> None:
    """Outline the sizes that any of `anchors` (n, 2) matches: the union of one rectangle per anchor."""
    lows, highs = anchors / thr, anchors * thr
    xs, ys = (np.unique([lows[:, axis], highs[:, axis]]) for axis in (0, 1))
    # The rectangles' edges form a grid. The outline runs between its covered and uncovered cells.
    is_covered = np.zeros((len(xs) + 1, len(ys) + 1), bool)
    for low, high in zip(lows, highs):
        left, right = xs.searchsorted([low[0], high[0]], "right")
        bottom, top = ys.searchsorted([low[1], high[1]], "right")
        is_covered[left:right, bottom:top] = True
    style = {"color": color, "linewidth": 1.2, "capstyle": "projecting"}
    column, row = np.diff(is_covered, axis=0).nonzero()
    axes.vlines(xs[column], ys[row - 1], ys[row], **style)
    column, row = np.diff(is_covered, axis=1).nonzero()
    axes.hlines(ys[row], xs[column - 1], xs[column], **style)


def _draw_scores(axes: Any, title: str, plot: AnchorPlot, anchors: np.ndarray, visible_wh: np.ndarray) -> None:
    """Mark the boxes that none of `anchors` (n, 2) matches, and put the fitness and BPR in the title."""
    widths, heights = np.ascontiguousarray(plot.wh.T)
    best_scores = np.zeros_like(widths)
    with np.errstate(divide="ignore", over="ignore"):
        for width, height in anchors.tolist():  # `ratio_metric`, without torch
            ratios = widths / width, heights / height
            np.maximum(best_scores, np.minimum(np.minimum(*ratios), 1 / np.maximum(*ratios)), out=best_scores)
    is_matched = best_scores > 1 / plot.thr
    is_counted = np.maximum(widths, heights) >= plot.min_side
    fitness = best_scores[is_matched & is_counted].sum() / max(is_counted.sum(), 1)
    axes.set_title(f"{title}: fitness {fitness:.4f}, BPR {is_matched.mean():.4f}")

    unmatched = visible_wh[~is_matched]
    markers = unmatched[:: len(unmatched) // _MAX_MARKERS + 1]
    label = f"unmatched labels: {len(unmatched):,}"
    axes.scatter(*markers.T, c=_UNMATCHED_COLOR, s=9, marker="x", linewidths=0.6, zorder=3, label=label)
