"""The anchors that a command prints or writes, and the validation of its output paths."""

from __future__ import annotations

import json
import os
from argparse import Namespace
from typing import Any

from .._formatting import format_command
from .._logging import logger
from ..diagnostics.anchor_figure import create_figure
from ..models.anchors import ModelAnchors
from ..models.formats import format_anchors, round_anchors
from ..models.io import read_anchors, write_anchors
from ..ops.layers import is_order_reversed, is_reversed_in_grid_units

BITMAP_SUFFIXES = ".png", ".jpg", ".jpeg"
_PLOT_SUFFIXES = *BITMAP_SUFFIXES, ".svg", ".pdf"


def check_plot(path: str | None) -> None:
    if path:
        create_figure(1, 1)  # raises if matplotlib is missing
    check_output_path(path, "--plot", _PLOT_SUFFIXES)


def check_output_path(path: str | None, flag: str, suffixes: tuple[str, ...]) -> None:
    if path and not path.lower().endswith(suffixes):
        raise ValueError(f"{flag} {path} must end in one of {', '.join(suffixes)}")
    if path and not os.path.isdir(os.path.dirname(path) or "."):
        raise FileNotFoundError(f"{flag} {path} is in a directory that does not exist")


def format_model(args: Namespace, model: ModelAnchors, json_keys: dict[str, Any]) -> str:
    """Return the anchors in the format of `args`, with `json_keys` added to JSON."""
    name = args.format or ("darknet" if model.darknet else "yaml")
    text = format_anchors(model, name, img_size=args.img_size, cells=args.cells, integers=args.integers)
    if args.integers:
        logger.info(round_anchors(model).cost)
    return json.dumps(json.loads(text) | json_keys) if name == "json" else text


def write_model(args: Namespace, path: str, model: ModelAnchors, output: str | None = None) -> None:
    """Write the anchors of `model` to the model file `path`, or to a copy of it at `output`."""
    write_anchors(path, model.round_to_integers() if args.integers else model, strides=args.strides, output=output)
    path = output or path
    logger.info(f"Wrote the anchors to {path}")
    written = read_anchors(path)
    if written.darknet:
        return
    option = format_command(["--cfg", path])
    logger.info(f"Train with `{option}`: with --weights alone, the trainer keeps the checkpoint's anchors")
    if written.strides is None:
        written = written.apply_strides(args.strides)
    if not written.as_built().anchors.equal(written.anchors):
        logger.warning("trainers will reverse these layers, since the finest has a larger mean area than the coarsest")
    warn_of_grid_unit_order(written.as_built())


def warn_of_grid_unit_order(model: ModelAnchors) -> None:
    if model.strides is None:
        return
    if is_reversed_in_grid_units(model.anchors, model.strides):
        logger.warning(
            "yolov5 v6.0, v6.1 and their forks build these anchors reversed and scaled: use `autoanchor run`"
        )
    elif is_order_reversed(model.anchors / model.strides.view(-1, 1, 1), model.strides):
        logger.warning(
            "forks that order layers by mean area in grid units, such as YOLOU, build these anchors reversed: use "
            "`autoanchor run` with them. yolov5 and yolov7 build them as written"
        )
