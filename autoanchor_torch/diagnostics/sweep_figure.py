"""The drawing of a sweep: one line for each row, and one panel for each metric in which the rows differ."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from .anchor_figure import COLORS, create_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from .sweep import SweepRow

_RATIO_METRICS = {"fitness": "fitness", "bpr": "BPR", "resolved": "resolved labels", "dropped": "dropped labels"}
_IOU_METRICS = {"mean_iou": "mean IoU"}
_COSTS = {"relative_pixels": "pixels", "relative_predictions": "predictions"}
_MIN_RANGE = 0.005  # a metric that varies less gets no panel, unless it is the first
_MIN_AXIS_RANGE = 0.05  # so that a negligible difference looks small
_RECOMMENDED_COLOR = "#00734f"
_ROW_HEIGHT = 0.4  # inches


def draw_sweep(rows: Sequence[SweepRow]) -> Figure:
    """Return a figure with the metrics and the cost of each of `rows`."""
    if not rows:
        return create_figure(1, 1)
    metrics = _RATIO_METRICS if rows[0].mean_iou is None else _IOU_METRICS
    columns = {title: np.array([getattr(row, name) for row in rows]) for name, title in metrics.items()}
    flat_titles = [title for title in list(columns)[1:] if np.ptp(columns[title]) < _MIN_RANGE]
    titles = [title for title in columns if title not in flat_titles]

    figure = create_figure(max(5.5 + 2.1 * len(titles), 10), 1.9 + _ROW_HEIGHT * len(rows))
    panels = figure.subplots(1, len(titles) + 1, sharey=True)
    for axes, title in zip(panels, titles):
        _draw_metric(axes, title, columns[title], rows)
    _draw_costs(panels[-1], rows)
    panels[0].set_yticks(range(len(rows)), [_describe_setting(row) for row in rows])
    panels[0].set_ylim(len(rows) - 0.5, -0.5)
    for axes in panels:
        axes.tick_params(length=0, labelbottom=False)  # every value is annotated

    for position, row in enumerate(rows):
        if row.recommended:
            cost = " and ".join(f"{getattr(row, name):.2f}× the {title}" for name, title in _COSTS.items())
            figure.suptitle(f"Recommended: {_describe_setting(row)}, for {cost}", color=_RECOMMENDED_COLOR, fontsize=11)
            panels[0].get_yticklabels()[position].set(color=_RECOMMENDED_COLOR, fontweight="bold")
            for axes in panels:
                axes.axhspan(position - 0.5, position + 0.5, color=_RECOMMENDED_COLOR, alpha=0.1, linewidth=0, zorder=0)

    ranges = [f"{title} {_format_range(columns[title])}" for title in flat_titles]
    note = f"In every row: {', '.join(ranges)}.\n" if ranges else ""
    figure.supxlabel(
        f"{note}The current setting costs 1×. A better fit does not imply a higher mAP.", fontsize=9, color="0.25"
    )
    return figure


def _describe_setting(row: SweepRow) -> str:
    strides = "/".join(f"{stride:g}" for stride in row.strides)
    return f"{row.img_size:g} px, stride {strides}, {row.n} anchor{'' if row.n == 1 else 's'}"


def _format_range(values: np.ndarray) -> str:
    return " to ".join(dict.fromkeys(f"{value:.3f}" for value in (values.min(), values.max())))


def _draw_metric(axes: Any, title: str, values: np.ndarray, rows: Sequence[SweepRow]) -> None:
    # A line joins consecutive rows that differ only in their anchor count.
    for _, group in groupby(range(len(rows)), lambda position: (rows[position].img_size, rows[position].strides)):
        positions = list(group)
        axes.plot(values[positions], positions, marker="o", color=COLORS[0], linewidth=0.8)
    for position, value in enumerate(values):
        axes.annotate(f"{value:.3f}", (value, position), (7, 0), textcoords="offset points", va="center", fontsize=9)
    axis_range = max(np.ptp(values), _MIN_AXIS_RANGE)
    low = max(values.max() - axis_range, 0)
    axes.set_xlim(low - 0.12 * axis_range, low + 1.5 * axis_range)  # with space for the annotations
    axes.set_title(title, fontsize=10)


def _draw_costs(axes: Any, rows: Sequence[SweepRow]) -> None:
    for (name, title), offset, color in zip(_COSTS.items(), (-0.2, 0.2), ("0.65", COLORS[1])):
        costs = [getattr(row, name) for row in rows]
        bars = axes.barh(np.arange(len(rows)) + offset, costs, 0.38, color=color, label=title)
        axes.bar_label(bars, fmt="%.2f×", padding=2, fontsize=8)
    axes.margins(x=0.3)
    axes.set_title("relative cost", fontsize=10)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False, fontsize=9, handlelength=1)
