"""What a command works on: the model, the settings that it and the options give, and the boxes."""

from __future__ import annotations

import os
import shlex
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._constants import MIN_BPR
from .._formatting import as_numbers
from .._logging import logger
from ..analysis.hyperparameters import Hyp, as_hyp
from ..analysis.plot import create_figure
from ..datasets.boxes import Boxes, load_boxes
from ..models.anchors import ModelAnchors
from ..models.io import is_writable, read_anchors
from ..ops.device import resolve_device, select_search_device
from ..ops.metrics import class_balanced_weights, small_object_weights
from ..ops.validation import check_above

_REPEATED_OPTIONS = (
    *("split", "data_format", "single_cls", "stretch", "hyp", "thr", "max_aspect", "strides"),
    *("n", "layers", "plain", "weights", "min_bpr"),
)
_NOT_FOR_DARKNET = "layers", "strides", "hyp", "thr", "max_aspect", "plain", "min_bpr"
_DEFAULTS = {"split": "train", "min_bpr": MIN_BPR, "plain": False, "single_cls": False}


class Inputs(NamedTuple):
    boxes: Boxes
    model: ModelAnchors | None
    hyp: Hyp
    """With `--thr` as its `anchor_t`."""
    metric: Any
    device: torch.device


def read_model(path: str, layers: int | None = None) -> ModelAnchors:
    model = read_anchors(path, layers)
    if model.placeholders:
        logger.warning(f"{path} has placeholder anchors, which were never fitted")
    if model.stale_yaml:
        logger.warning(f"the yaml embedded in {path} is stale: a converter that trusts it will decode wrong boxes")
    if model.loss_disagrees:
        logger.warning(f"{path} was trained on other anchors than its inference uses, which are the ones given here")
    return model


def read_inputs(args: Namespace) -> Inputs:
    """An option wins over the model's own setting. Mistakes show before the wait for a long scan."""
    layers = getattr(args, "layers", None) or (args.strides and len(args.strides))
    model = None if args.model is None else read_model(args.model, layers)
    darknet = model and model.darknet
    metric = getattr(args, "metric", None) or (
        "iou" if darknet or (model is None and args.format == "darknet") else "ratio"
    )
    if darknet:
        refused = [*_given(args, _NOT_FOR_DARKNET), *["--metric ratio"] * (metric != "iou")]
        refused += _given(args, ["n"]) if args.command == "fit" else []
        if refused:
            raise ValueError(f"{refused[0]} is not for {args.model}: darknet matches by IoU, with the cfg's masks")
    hyp = as_hyp(args.hyp, model.hyp if model else None, args.max_aspect)
    if args.thr is not None:
        check_above(args.thr, "--thr", 1)
        hyp = replace(hyp, anchor_t=args.thr)
    if model and model.hyp and args.hyp is None:
        logger.info(f"Taking the hyperparameters from {args.model}: anchor_t {hyp.anchor_t:g}, scale {hyp.scale:g}")
    if args.max_aspect is None and hyp.max_aspect != Hyp.max_aspect:
        logger.info(f"These are yolov7's or v5.0's hyperparameters, so taking --max-aspect to be {hyp.max_aspect:g}")
    check_plot(args.plot)
    named = resolve_device(args.device) if args.device else None

    origin = f", as in {args.model}" if model and model.img_size and not args.img_size else ""
    size = args.img_size or (model and model.img_size) or (640, 640)
    if model and not darknet:
        model = replace(model, img_size=size)  # a cfg's anchors are for its own size, so there a warning is due
    stretch = bool(darknet and darknet.stretch) if args.stretch is None else args.stretch
    boxes = load_boxes(args.read_labels(), size, stretch=stretch, single_cls=args.single_cls)
    device = select_search_device(named, boxes.wh.device, len(boxes))
    logger.info(
        f"{len(boxes):,} boxes {'stretched to' if stretch else 'at'} {size[0]}x{size[1]} px{origin}, on {device}"
    )
    return Inputs(boxes, model, hyp, metric, device)


def search_settings(args: Namespace, inputs: Inputs) -> dict[str, Any]:
    boxes = inputs.boxes
    settings = {"seed": args.seed, "effort": args.effort, "device": inputs.device}
    if args.weights:
        small = args.weights == "small"
        settings["weights"] = small_object_weights(boxes.wh) if small else class_balanced_weights(boxes.cls)
    if args.multi_scale:
        if not 0 < args.multi_scale[0] <= args.multi_scale[1]:
            raise ValueError("--multi-scale must be the least and then the greatest long side, such as 320 960")
        settings["scales"] = tuple(side / max(boxes.input_size) for side in args.multi_scale)
    return settings


def fit_command(args: Namespace) -> str:
    """The command that refits what this one was given."""
    words = ["autoanchor", "fit", args.data]
    if args.model:
        words += ["--model", args.model, *["--write"] * getattr(args, "write", is_writable(args.model))]
    if args.img_size:
        width, height = args.img_size
        words += ["--img-size", f"{width}x{height}" if width != height else str(width)]
    for flag, values in _given(args, _REPEATED_OPTIONS).items():
        words += [flag, *values]
    return shlex.join(words)


def _given(args: Namespace, names: Iterable[str]) -> dict[str, list[str]]:
    """The flag and values of each of these options that is not at its default."""
    given = {}
    for name in names:
        value, dashed = getattr(args, name, None), name.replace("_", "-")
        if value is not None and value != _DEFAULTS.get(name):
            flag = "-n" if name == "n" else f"--no-{dashed}" if value is False else f"--{dashed}"
            values = [] if isinstance(value, bool) else value if isinstance(value, list) else [value]
            given[flag] = [f"{part:g}" if isinstance(part, float) else str(part) for part in values]
    return given


def check_plot(path: str | None) -> None:
    if path:
        create_figure(1, 1)
        if not path.lower().endswith((".png", ".jpg", ".jpeg", ".svg", ".pdf")):
            raise ValueError(f"--plot {path} must end in .png, .jpg, .svg or .pdf")
        if not os.path.isdir(os.path.dirname(path) or "."):
            raise FileNotFoundError(f"--plot {path} is in a folder that does not exist")


def say_strides(args: Namespace, model: ModelAnchors | None, strides: Tensor | None) -> None:
    known = model.strides if model else None
    if args.strides and known is not None and known.tolist() != args.strides:
        logger.warning(f"--strides overrides the strides that the model gives, {' '.join(map(str, as_numbers(known)))}")
    if strides is not None and len(strides) > 1 and not args.strides and known is None:
        logger.info(
            f"Taking the strides to be {' '.join(map(str, as_numbers(strides)))}: if they are not, give --strides"
        )
