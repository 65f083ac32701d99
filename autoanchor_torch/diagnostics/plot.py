"""Plots of a fit and of a sweep, which need the `plot` extra, and a contact sheet of labels."""

from __future__ import annotations

import io
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .._logging import logger
from ..datasets.boxes import Boxes, as_boxes
from ..models.anchors import ModelAnchors
from ..models.io import Model, as_model
from ..ops.metrics import MIN_SIDE
from ..ops.validation import Sizes, check_above
from .anchor_figure import AnchorPlot, Layers, draw_anchor_plot
from .anchor_figure import create_figure as create_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image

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
    """Plot the density of the box sizes, the region that each layer matches, and the unmatched boxes.

    Args:
        wh: `Boxes`, or (N, 2) pixels.
        anchors: A model, or (layers, per layer, 2) or (n, 2) pixels.
        old_anchors: Anchors for a second panel, to compare with. Placeholders get none.
        thr: A pair matches if its score is above 1 / `thr`.
        path: A path or binary file to save the figure to. It may also be passed before `wh`.

    Returns:
        A matplotlib figure that is not registered with pyplot.

    Raises:
        ImportError: If matplotlib is not installed.
        ValueError: If an argument has a wrong shape or value.
    """
    check_above(thr, "thr", 1)
    old_model = None if old_anchors is None else as_model(old_anchors)
    plot = prepare_anchor_plot(as_boxes(wh), as_model(anchors), old_model, thr)
    if isinstance(wh, (Tensor, np.ndarray, list, tuple)):  # plain sizes do not specify the image size
        plot = plot._replace(input_size=None)
    figure = draw_anchor_plot(plot)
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
