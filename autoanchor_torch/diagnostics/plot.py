"""Plots of a fit and of a sweep, which need the `plot` extra, and a contact sheet of labels."""

from __future__ import annotations

import io
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .._logging import logger
from ..datasets.boxes import Boxes, as_boxes
from ..models.io import Model, as_model
from ..ops.metrics import MatchRule
from ..ops.scoring import compute_scores, count_matches
from ..ops.validation import Sizes

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image

_LAYER_COLORS = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9"
_MAX_MARKERS = 5000
_SHEET_COLUMNS = 6
_TILE_SIDE, _TILE_MARGIN, _CAPTION_HEIGHT, _MIN_CROP_SIDE = 224, 8, 72, 32  # pixels
_CAPTION_COLUMNS = 36  # characters of Pillow's default font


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
    wh: Sizes, anchors: Model, old_anchors: Model | None = None, thr: float = 4.0, *, path: Any = None
) -> Figure:
    """Plot the density of the box sizes, the region that each anchor matches, and the unmatched boxes.

    Args:
        wh: `Boxes`, or (N, 2) pixels.
        anchors: A model, or (layers, per layer, 2) or (n, 2) pixels.
        old_anchors: Anchors for a second panel, to compare with.
        thr: A pair matches if its score is above 1 / `thr`.
        path: A path or binary file to save the figure to. It may also be passed before `wh`.

    Returns:
        A matplotlib figure that is not registered with pyplot.

    Raises:
        ImportError: If matplotlib is not installed.
        ValueError: If an argument has a wrong shape or value.
    """
    boxes = as_boxes(wh).wh
    boxes = boxes[(boxes > 0).all(1)]
    models = {"Anchors": anchors} if old_anchors is None else {"Before": old_anchors, "After": anchors}
    panels = {title: as_model(layers).anchors for title, layers in models.items()}
    sizes = torch.cat([boxes, *(layers.reshape(-1, 2) for layers in panels.values())])
    sizes = sizes[(sizes > 0) & sizes.isfinite()]
    edges = np.geomspace(max(float(sizes.min()), 0.1) / 1.5, float(sizes.max()) * 1.5, 81)
    density = np.histogramdd(boxes.numpy(), bins=[edges, edges])[0].T

    figure = create_figure(5.2 * len(panels) + 0.8, 5.8)
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, layers) in zip(row, panels.items()):
        mesh = axes.pcolormesh(
            edges, edges, np.ma.masked_equal(density, 0), cmap="Greys", norm="log", vmin=0.3, rasterized=True
        )
        _draw_anchors(axes, title, boxes, layers, MatchRule.from_metric("ratio", thr))
        axes.set(xscale="log", yscale="log", xlim=edges[[0, -1]], ylim=edges[[0, -1]], xlabel="width (px)")
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
    row[0].set_ylabel("height (px)")
    figure.colorbar(mesh, ax=row, label="boxes", shrink=0.7)
    if path is not None:
        figure.savefig(path)
    return figure


@_accept_leading_path
def plot_sweep(rows: Sequence[Any], *, path: Any = None) -> Figure:
    """Plot the fitness, BPR and dropped fraction of each row of a sweep.

    Args:
        rows: The result of `sweep_anchors`.
        path: A path or binary file to save the figure to. It may also be passed before `rows`.

    Returns:
        A matplotlib figure that is not registered with pyplot.

    Raises:
        ImportError: If matplotlib is not installed.
    """
    across, series = ("n", "img_size") if len({row.n for row in rows}) > 1 else ("img_size", "n")
    model_stride = max((min(row.strides) for row in rows), default=0)

    def get_series(row: Any) -> tuple[float, bool]:
        return getattr(row, series), min(row.strides) < model_stride

    figure = create_figure(13, 4)
    panels = {"fitness": "fitness", "bpr": "best possible recall", "dropped": "fraction of labels dropped"}
    for axes, (score, label) in zip(figure.subplots(1, len(panels)), panels.items()):
        for value, has_added_layer in sorted({get_series(row) for row in rows}):
            line = [row for row in rows if get_series(row) == (value, has_added_layer)]
            name = f"{value:g} {'anchors' if series == 'n' else 'px'}"
            points = sorted((getattr(row, across), getattr(row, score)) for row in line)
            axes.plot(*zip(*points), marker="o", label=f"{name}, added layer" if has_added_layer else name)
        ticks = sorted({getattr(row, across) for row in rows})
        axes.set(xlabel="anchors" if across == "n" else "image size (px)", ylabel=label, xticks=ticks)
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.grid(alpha=0.3)
    axes.legend()
    if path is not None:
        figure.savefig(path)
    return figure


def save_crops(boxes: Boxes, reasons: Mapping[int, Sequence[str]], path: str) -> None:
    """Save a contact sheet of the labels in `reasons`, by index, captioned with their file, row and reasons."""
    from PIL import Image, ImageDraw

    if not reasons:
        logger.info(f"No label is flagged, so {path} was not written")
        return
    cell_width, cell_height = _TILE_SIDE + _TILE_MARGIN, _TILE_SIDE + _TILE_MARGIN + _CAPTION_HEIGHT
    column_count, row_count = min(len(reasons), _SHEET_COLUMNS), -(-len(reasons) // _SHEET_COLUMNS)
    sheet = Image.new("RGB", (column_count * cell_width + _TILE_MARGIN, row_count * cell_height), "white")
    draw, unreadable_count = ImageDraw.Draw(sheet), 0
    for position, (index, label_reasons) in enumerate(reasons.items()):
        left = position % _SHEET_COLUMNS * cell_width + _TILE_MARGIN
        top = position // _SHEET_COLUMNS * cell_height + _TILE_MARGIN
        try:
            sheet.paste(_crop_label(boxes, index), (left, top))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):  # Pillow raises all four
            unreadable_count += 1
            draw.text((left, top + _TILE_SIDE // 2), "image missing or unreadable", "gray")
        (file, row), (width, height), label = boxes.source(index), boxes.wh[index].tolist(), int(boxes.cls[index])
        # The default font has only Latin glyphs.
        source, name = (
            ascii(text)[1:-1] for text in (f"{os.path.basename(file)}, row {row}", boxes.names.get(label, ""))
        )
        lines = [source if len(source) <= _CAPTION_COLUMNS else "..." + source[3 - _CAPTION_COLUMNS :]]
        lines += [f"{width:.3g} x {height:.3g} px, class {label} {name}"[:_CAPTION_COLUMNS]]
        lines += textwrap.wrap(", ".join(label_reasons), _CAPTION_COLUMNS, max_lines=3)
        draw.multiline_text((left, top + _TILE_SIDE + 2), "\n".join(lines), "black", spacing=3)
    sheet.save(path)
    logger.info(f"Wrote {len(reasons)} flagged labels to {path}: each is outlined in red, and its neighbors in blue")
    if unreadable_count:
        logger.warning(f"the images of {unreadable_count} of them are missing or unreadable")


def create_figure(width: float, height: float) -> Figure:
    """Return a figure of this size in inches, which needs no display and does not change pyplot's state."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("plots need matplotlib: pip install matplotlib") from error
    figure = Figure((width, height), dpi=110, layout="constrained")
    vars(figure)["_repr_png_"] = partial(_render_png, figure)  # IPython has no formatter until pyplot is used
    return figure


def _crop_label(boxes: Boxes, index: int) -> Image:
    """Return a square tile of the image around the box `index`, with the outlines of that image's boxes."""
    from PIL import Image, ImageDraw, ImageOps

    path = boxes.get_image_path(index)
    if path is None or boxes.centres is None or boxes.image is None:
        raise FileNotFoundError(f"box {index} has no image")
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file) or file
        scale = torch.tensor(image.size) / boxes.get_resized_shapes(torch.tensor([index]))[0]
        side = round(max(1.5 * float((boxes.wh[index] * scale).max()), _MIN_CROP_SIDE))
        origin = (boxes.centres[index] * scale - side / 2).round()
        left, top = origin.long().tolist()
        tile = image.crop((left, top, left + side, top + side))
    if tile.mode.startswith(("I", "F")):  # converting to RGB would clip values above 255
        pixels = np.asarray(tile, np.float32)
        tile = Image.fromarray((pixels * (255 / max(pixels.max(), 1))).astype(np.uint8))
    resampling: Any = 0 if side < _TILE_SIDE else 3  # nearest or bicubic, whose names differ between Pillow versions
    tile = tile.convert("RGB").resize((_TILE_SIDE, _TILE_SIDE), resampling)
    is_neighbor = boxes.image == boxes.image[index]
    is_neighbor[index] = False
    indices = torch.cat([torch.where(is_neighbor)[0], torch.tensor([index])])
    corners = [(boxes.centres[indices] + half * boxes.wh[indices]) * scale - origin for half in (-0.5, 0.5)]
    draw, rectangles = ImageDraw.Draw(tile), (torch.cat(corners, 1) * (_TILE_SIDE / side)).tolist()
    for rectangle in rectangles[:-1]:
        draw.rectangle(rectangle, outline="deepskyblue")
    # Pillow draws the outline inward, which would cover a thin label.
    draw.rectangle((np.array(rectangles[-1]) + np.array([-2, -2, 2, 2])).tolist(), outline="red", width=2)
    return tile


def _render_png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png")
    return content.getvalue()


def _draw_anchors(axes: Any, title: str, boxes: Tensor, layers: Tensor, rule: MatchRule) -> None:
    for index, layer in enumerate(layers):
        color = _LAYER_COLORS[index % len(_LAYER_COLORS)]
        for left, low, right, high in torch.cat([layer / rule.thr, layer * rule.thr], 1).tolist():
            axes.fill([left, right, right, left], [low, low, high, high], fc=color + "0c", ec=color + "90", lw=0.7)
        axes.scatter(*layer.T, c=color, s=60, edgecolors="white", zorder=4, label=f"layer {index}")
    unmatched, scores = (
        boxes[count_matches(boxes, layers, rule) == 0],
        compute_scores(boxes, layers.flatten(0, 1), rule),
    )
    markers = unmatched[:: len(unmatched) // _MAX_MARKERS + 1]
    axes.scatter(
        *markers.T, c="#d62728", s=7, marker="x", linewidths=0.6, zorder=3, label=f"{len(unmatched):,} unmatched"
    )
    axes.set_title(f"{title}: fitness {scores.fitness:.3f}, BPR {scores.bpr:.4f}")
    axes.legend(
        loc="upper center", bbox_to_anchor=(0.5, -0.11), ncols=4, frameon=False, handletextpad=0, columnspacing=1
    )
