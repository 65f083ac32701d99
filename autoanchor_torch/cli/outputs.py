"""Where anchors go: to stdout in some format, or into a model file."""

from __future__ import annotations

import json
import shlex
from argparse import Namespace
from typing import Any

from .._logging import logger
from ..models.anchors import ModelAnchors
from ..models.formats import format_anchors, round_anchors
from ..models.io import read_anchors, write_anchors
from ..ops.layers import is_reversed_in_grid_units

NEEDS_REFIT = 1
KEPT = "The model's anchors are at least as good as the new fit, so they are the result"


def print_anchors(args: Namespace, model: ModelAnchors, further_keys: dict[str, Any]) -> None:
    """`further_keys` join the anchors in JSON."""
    name = args.format or ("darknet" if model.darknet else "yaml")
    text = format_anchors(model, name, img_size=args.img_size, cells=args.cells, integers=args.integers)
    print(json.dumps(json.loads(text) | further_keys) if name == "json" else text)
    if args.integers:
        logger.info(round_anchors(model).cost + ". The model file keeps the fractions" * bool(args.write))


def write_model(path: str, model: ModelAnchors) -> None:
    write_anchors(path, model)
    logger.info(f"Wrote the anchors to {path}")
    written = read_anchors(path)
    if not written.darknet:
        logger.info(
            f"Train with `--cfg {shlex.quote(path)}`: with --weights alone, the trainer keeps the checkpoint's anchors"
        )
        if written.strides is not None and not written.as_built().anchors.equal(written.anchors):
            logger.warning(
                "trainers will reverse these layers, since the finest has a larger mean area than the coarsest"
            )
        warn_of_scrambling(written)


def warn_of_scrambling(model: ModelAnchors) -> None:
    built = model.as_built()
    if built.strides is not None and is_reversed_in_grid_units(built.anchors, built.strides):
        logger.warning(
            "yolov5 v6.0, v6.1 and their forks build these anchors reversed and scaled: use `autoanchor run`"
        )
