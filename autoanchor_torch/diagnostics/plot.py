"""Plots of a fit and of a sweep, which need the `plot` extra."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from ..datasets.boxes import Boxes
from ..fitting.problem import build_problem
from ..models.anchors import ModelAnchors
from ..models.io import Model, as_model
from ..ops.metrics import MIN_SIDE
from ..ops.validation import Sizes
from .anchor_figure import AnchorPlot, Layers, draw_anchor_plot
from .sweep_figure import draw_sweep

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _accept_leading_path(plot: Callable[..., Figure]) -> Callable[..., Figure]:
    """Let `plot` take its `path` as the first positional argument too."""

    @wraps(plot)
    def wrapper(*args: Any, **options: Any) -> Figure:
        if args and (args[0] is None or isinstance(args[0], (str, os.PathLike, io.IOBase))):
            options["path"], args = args[0] or options.get("path"), args[1:]
        return plot(*args, **options)

    return wrapper


@_accept_leading_path
def plot_anchors(
    wh: Sizes, anchors: Model, old_anchors: Model | None = None, thr: float | None = None, *, path: Any = None
) -> Figure:
    """Plot the density of the box sizes, the region that each layer matches, and the unmatched boxes.

    Args:
        wh: `Boxes`, or (N, 2) pixels.
        anchors: A model, or (layers, per layer, 2) or (n, 2) pixels.
        old_anchors: Anchors for a second panel, to compare with. Placeholders get none.
        thr: A pair matches if its score is above 1 / `thr`. By default as in `check_fit`.
        path: A path or binary file to save the figure to. It may also be passed before `wh`.

    Returns:
        A matplotlib figure that is not registered with pyplot.

    Raises:
        ImportError: If matplotlib is not installed.
        ValueError: If an argument has a wrong shape or value.
    """
    model = as_model(anchors, name="anchors")
    old_model = None if old_anchors is None else as_model(old_anchors, name="old_anchors")
    problem = build_problem(wh, model, name="wh", thr=thr, device="cpu")
    plot = prepare_anchor_plot(problem.boxes, model, old_model, problem.rule.thr)
    if isinstance(wh, (Tensor, np.ndarray, list, tuple)):  # plain sizes do not specify the image size
        plot = plot._replace(input_size=None)
    figure = draw_anchor_plot(plot)
    if path is not None:
        figure.savefig(path)
    return figure


@_accept_leading_path
def plot_sweep(rows: Sequence[Any], *, path: Any = None) -> Figure:
    """Plot the metrics and the cost of each row of a sweep, and mark the recommended one.

    Args:
        rows: The result of `sweep_anchors`.
        path: A path or binary file to save the figure to. It may also be passed before `rows`.

    Returns:
        A matplotlib figure that is not registered with pyplot.

    Raises:
        ImportError: If matplotlib is not installed.
    """
    figure = draw_sweep(rows)
    if path is not None:
        figure.savefig(path)
    return figure


def prepare_anchor_plot(
    boxes: Boxes, anchors: ModelAnchors, old_anchors: ModelAnchors | None, thr: float
) -> AnchorPlot:
    """Return the content of the anchor plot, without tensors. `old_anchors` that are placeholders get no panel."""
    panels = {"Anchors": _name_layers(anchors)}
    if old_anchors is not None and not old_anchors.placeholders:
        if old_anchors.strides is None and len(old_anchors.anchors) == len(anchors.anchors):
            old_anchors = replace(old_anchors, strides=anchors.strides)
        panels = {"Before": _name_layers(old_anchors), "After": panels["Anchors"]}
    return AnchorPlot(boxes.wh.numpy(force=True), panels, float(thr), MIN_SIDE, boxes.input_size)


def _name_layers(model: ModelAnchors) -> Layers:
    """Return the anchors by the name of their stride, finest first. Layers that have the same stride are merged."""
    if model.placeholders:
        return {}
    if model.strides is None and len(model.anchors) == 1:
        return {"anchors": model.anchors[0].numpy(force=True)}
    suffix = ""
    if model.strides is None:
        suffix = " (assumed)"
        model = replace(model, unbuilt=False)
    model = model.as_built()
    assert model.strides is not None
    anchors, strides = model.anchors.numpy(force=True), model.strides.numpy(force=True)
    return {
        f"stride {stride:g}{suffix}": anchors[strides == stride].reshape(-1, 2)
        for stride in sorted(set(strides.tolist()))
    }
