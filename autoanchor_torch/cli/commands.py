"""One function for each command. Results go to stdout, and log messages to stderr."""

from __future__ import annotations

import json
import os
import time
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._constants import MIN_BPR
from .._formatting import format_command, format_comparison
from .._logging import logger
from ..datasets.boxes import Boxes, load_boxes
from ..diagnostics.darknet import DarknetReport, check_darknet
from ..diagnostics.plot import create_figure, plot_anchors, plot_sweep, save_crops
from ..diagnostics.report import DISCARDED_ANCHORS, FitReport, check_fit, merge_reasons, recommend_input
from ..diagnostics.sweep import sweep_anchors
from ..fitting.darknet import fit_darknet
from ..fitting.evaluation import Evaluation, FitProblem
from ..fitting.hyperparameters import Hyp, as_hyp
from ..fitting.model import fit_model
from ..fitting.refit import warn_of_few_sizes, warn_of_small_labels
from ..models.anchors import ModelAnchors
from ..models.formats import FORMATS_WITH_STRIDES, format_anchors, round_anchors
from ..models.io import is_writable, read_anchors, write_anchors
from ..ops.device import limit_threads, resolve_device, select_search_device
from ..ops.layers import COCO_ANCHORS, COCO_STRIDES, is_reversed_in_grid_units
from ..ops.metrics import MatchRule
from ..ops.scoring import score_anchors
from ..ops.validation import as_strides, check_above, check_count

NEEDS_REFIT = 1

_REPEATED_OPTIONS = "split", "data_format", "single_cls", "stretch", "hyp", "thr", "max_aspect", "strides", "min_bpr"
_NOT_FOR_DARKNET = "layers", "strides", "hyp", "thr", "max_aspect", "plain", "min_bpr"
_DEFAULTS = {"split": "train", "min_bpr": MIN_BPR, "plain": False, "single_cls": False}
_BITMAP_SUFFIXES = ".png", ".jpg", ".jpeg"
_PLOT_SUFFIXES = *_BITMAP_SUFFIXES, ".svg", ".pdf"
_DEFAULT_CROPS, _MAX_CROPS = 36, 600

# The fraction of the boxes, and the median width and height as fractions of the image.
_DEMO_CLASSES = {
    "sign": (0.35, 0.011, 0.018),
    "person": (0.25, 0.025, 0.12),
    "car": (0.28, 0.09, 0.09),
    "cable": (0.07, 0.35, 0.014),
    "truck": (0.05, 0.35, 0.45),
}


class _Inputs(NamedTuple):
    boxes: Boxes
    model: ModelAnchors | None
    hyp: Hyp  # with --thr as its `anchor_t`
    metric: str
    device: torch.device


class _Fitted(NamedTuple):
    model: ModelAnchors
    old_anchors: Tensor
    scores: dict[str, Any]
    is_kept: bool


def run_check(args: Namespace) -> int:
    check_count(args.limit or 0, "--limit", 0)
    _check_output_path(args.crops, "--crops", _BITMAP_SUFFIXES)
    if args.model is None and len(args.strides or COCO_STRIDES) != len(COCO_STRIDES):
        raise ValueError("--strides needs --model, or 3 numbers for yolov5's default COCO anchors")
    boxes, model, hyp, _, device = _read_inputs(args)
    if model is None:
        logger.info("No --model: checking yolov5's default COCO anchors")
        model = ModelAnchors(torch.tensor(COCO_ANCHORS, dtype=torch.float32)).as_built(args.strides)
    report: FitReport | DarknetReport
    if model.darknet:
        report = check_darknet(boxes, model, device=device)
    else:
        warn_of_small_labels(boxes.wh)
        report = check_fit(boxes, model, hyp=hyp, min_bpr=args.min_bpr)
        _log_assumed_strides(args, model, report.strides)
    command = _get_fit_command(args)
    print(json.dumps(report.to_dict(command)) if args.format == "json" else report.to_text(args.limit, command))
    if args.plot:
        plot_anchors(boxes, model.as_built(), thr=hyp.anchor_t, path=args.plot)
    if args.crops:
        count = _DEFAULT_CROPS if args.limit is None else min(args.limit or _MAX_CROPS, _MAX_CROPS)
        save_crops(boxes, merge_reasons(report.get_flagged_labels(), count), args.crops)
    return 0 if report.good else NEEDS_REFIT


@limit_threads()
def run_fit(args: Namespace) -> int:
    if args.write and not (args.model and is_writable(args.model)):
        raise ValueError(
            "--write needs --model with a model file (.yaml or .cfg): a checkpoint's weights depend on its anchors"
        )
    boxes, model, hyp, metric, _ = inputs = _read_inputs(args)
    fitted, old_anchors, scores, is_kept = (_fit_darknet if model and model.darknet else _fit_layers)(args, inputs)
    for line in format_comparison(scores, "before" if model else "before (COCO anchors)"):
        logger.info(line)
    if is_kept:
        logger.info("The model's anchors are at least as good as the new fit, so they are the result")

    width, height = map(round, boxes.input_size)
    fitted = replace(fitted, img_size=(width, height))
    # Assumed strides appear only in the formats that require strides.
    has_strides = args.strides or (model and model.strides is not None) or args.format in FORMATS_WITH_STRIDES
    text = _format_model(args, fitted if has_strides else replace(fitted, strides=None), scores | {"boxes": len(boxes)})
    if args.write and not is_kept:
        _write_model(args.model, fitted, args.strides)
    elif args.format in (None, "yaml") and not fitted.darknet:
        _warn_of_grid_unit_order(fitted)
    print(text)
    if metric == "ratio":
        problem = FitProblem(boxes, fitted.strides, MatchRule.from_metric(metric, hyp.anchor_t), hyp, args.min_bpr)
        for line in FitReport(Evaluation(problem, fitted.anchors)).list_advice(is_refitted=True):
            (logger.warning if line == DISCARDED_ANCHORS else logger.info)(line)
    if args.plot:
        plot_anchors(boxes, fitted, old_anchors, hyp.anchor_t, path=args.plot)
    return 0


def run_show(args: Namespace) -> int:
    model = _read_model(args)
    if args.strides:
        model = model.as_built()
    flags = {name: getattr(model, name) for name in ("placeholders", "stale_yaml", "loss_disagrees")}
    text = _format_model(args, model, flags)
    if args.write:
        _write_model(args.write, model, args.strides)
    print(text)
    return 0


def run_sweep(args: Namespace) -> int:
    boxes, model, hyp, metric, _ = inputs = _read_inputs(args)
    strides = model.as_built().strides if model else args.strides or COCO_STRIDES
    assert strides is not None
    size = round(max(boxes.input_size))
    sizes = {size} if args.multi_scale else {size // 2, size, size * 2}
    if metric == "ratio" and not args.multi_scale:
        sizes.add(recommend_input(boxes, hyp, as_strides(strides).tolist()).img_size)
    settings = {"strides": strides, "plain": args.plain, "hyp": hyp, "metric": metric}
    settings |= {"per_layer": model.anchors.shape[1]} if model else {}
    rows = sweep_anchors(boxes, args.n, args.sizes or sorted(sizes), **settings, **_get_search_settings(args, inputs))
    print(json.dumps([row.to_dict() for row in rows]) if args.format == "json" else rows)
    if args.plot:
        plot_sweep(rows, path=args.plot)
    return 0


def run_demo(args: Namespace) -> int:
    _check_plot(args.plot)
    boxes = load_boxes(generate_street_scenes(50_000))
    start = time.perf_counter()
    result = fit_model(boxes)
    print(f"Fitted 9 anchors to {len(boxes):,} generated boxes in {time.perf_counter() - start:.2f} s\n{result}")
    if args.plot:
        plot_anchors(boxes, result.anchors, result.old_anchors, path=args.plot)
    return 0


def generate_street_scenes(box_count: int, seed: int = 0) -> SimpleNamespace:
    """Generate a trainer's dataset with about seven boxes per image, many of them small or thin."""
    rng = np.random.default_rng(seed)
    classes = np.array(list(_DEMO_CLASSES.values()))
    labels = np.full((box_count, 5), 0.5, np.float32)
    labels[:, 0] = cls = rng.choice(len(classes), box_count, p=classes[:, 0])
    distance, shape = rng.normal(0, 0.5, (box_count, 1)), rng.normal(0, 0.2, (box_count, 2))
    labels[:, 3:] = np.minimum(classes[cls, 1:] * np.exp(distance + shape), 1)
    image_count = box_count // 7 + 1
    per_image = [part.copy() for part in np.split(labels, np.sort(rng.integers(box_count, size=image_count - 1)))]
    return SimpleNamespace(labels=per_image, shapes=rng.choice([(1280, 720), (1280, 960)], image_count))


def _fit_darknet(args: Namespace, inputs: _Inputs) -> _Fitted:
    assert inputs.model is not None
    result = fit_darknet(inputs.boxes, inputs.model, **_get_search_settings(args, inputs))
    return _Fitted(result.model, inputs.model.anchors, result.to_dict(), result.kept)


def _fit_layers(args: Namespace, inputs: _Inputs) -> _Fitted:
    boxes, model, hyp, metric, _ = inputs
    warn_of_small_labels(boxes.wh)
    settings = {"layers": args.layers, "strides": args.strides, "plain": args.plain, "min_bpr": args.min_bpr}
    result = fit_model(boxes, model, args.n, hyp=hyp, metric=metric, **settings, **_get_search_settings(args, inputs))
    assert result.old_anchors is not None
    assert result.strides is not None
    warn_of_few_sizes(boxes.wh, result.anchors[..., 0].numel())
    scores = result.to_dict()
    if metric == "ratio":
        _log_assumed_strides(args, model, result.strides.tolist())
    else:
        for metrics, anchors in (scores["before"], result.old_anchors), (scores, result.anchors):
            metrics["mean_iou"] = round(float(score_anchors(boxes, anchors.flatten(0, 1), metric="iou").mean_best), 6)
    for message in result.shortfalls:
        logger.warning(message)
    return _Fitted(ModelAnchors(result.anchors, result.strides), result.old_anchors, scores, result.kept)


def _read_model(args: Namespace) -> ModelAnchors:
    path, model = args.model, read_anchors(args.model, getattr(args, "layers", None), strides=args.strides)
    if model.placeholders:
        logger.warning(f"{path} has placeholder anchors, which were never fitted")
    if model.stale_yaml:
        logger.warning(f"the yaml embedded in {path} is stale: a converter that reads it will decode wrong boxes")
    if model.loss_disagrees:
        logger.warning(f"the loss of {path} used other anchors than its inference does: these are the inference's")
    return model


def _read_inputs(args: Namespace) -> _Inputs:
    """Combine the options, which have priority, with the model's settings, and validate both before a long scan."""
    model = None if args.model is None else _read_model(args)
    darknet = model and model.darknet
    is_for_darknet = darknet or (model is None and args.format == "darknet")
    metric = getattr(args, "metric", None) or ("iou" if is_for_darknet else "ratio")
    if darknet:
        names = (*_NOT_FOR_DARKNET, "n") if args.command == "fit" else _NOT_FOR_DARKNET
        rejected = "--metric ratio" if metric != "iou" else next(iter(_get_options(args, names)), None)
        if rejected:
            raise ValueError(f"{rejected} is not for {args.model}: darknet matches by IoU, with the cfg's masks")
    elif model:
        model.as_built()  # raises if the strides are unknown
    hyp = as_hyp(args.hyp, model.hyp if model else None, args.max_aspect)
    if args.thr is not None:
        check_above(args.thr, "--thr", 1)
        hyp = replace(hyp, anchor_t=args.thr)
    if model and model.hyp and args.hyp is None:
        logger.info(f"Using the hyperparameters of {args.model}: anchor_t {hyp.anchor_t:g}, scale {hyp.scale:g}")
    if args.max_aspect is None and hyp.max_aspect != Hyp.max_aspect:
        logger.info(f"These are yolov7's or v5.0's hyperparameters, so --max-aspect defaults to {hyp.max_aspect:g}")
    _check_plot(args.plot)
    requested_device = resolve_device(args.device) if args.device else None

    origin = f", as in {args.model}" if model and model.img_size and not args.img_size else ""
    size = args.img_size or (model and model.img_size) or (640, 640)
    if model and not darknet:  # a cfg's anchors are for its own size, so another size gets a warning
        model = replace(model, img_size=size)
    stretch = bool(darknet and darknet.stretch) if args.stretch is None else args.stretch
    boxes = load_boxes(args.read_labels(), size, stretch=stretch, single_cls=args.single_cls)
    device = select_search_device(requested_device, boxes.wh.device, len(boxes))
    logger.info(
        f"{len(boxes):,} boxes {'stretched to' if stretch else 'at'} {size[0]}x{size[1]} px{origin}, on {device}"
    )
    return _Inputs(boxes, model, hyp, metric, device)


def _get_search_settings(args: Namespace, inputs: _Inputs) -> dict[str, Any]:
    settings = {"seed": args.seed, "effort": args.effort, "device": inputs.device, "weights": args.weights}
    if args.multi_scale:
        if not 0 < args.multi_scale[0] <= args.multi_scale[1]:
            raise ValueError("--multi-scale must be the minimum and then the maximum long side, such as 320 960")
        settings["scales"] = tuple(side / max(inputs.boxes.input_size) for side in args.multi_scale)
    return settings


def _get_fit_command(args: Namespace) -> str:
    """Return the `fit` command with the dataset, model and settings of this `check`."""
    words = ["autoanchor", "fit", args.data]
    if args.model:
        words += ["--model", args.model, "--write"] if is_writable(args.model) else ["--model", args.model]
    if args.img_size:
        width, height = args.img_size
        words += ["--img-size", f"{width}x{height}" if width != height else str(width)]
    for flag, values in _get_options(args, _REPEATED_OPTIONS).items():
        words += [flag, *values]
    return format_command(words)


def _get_options(args: Namespace, names: Iterable[str]) -> dict[str, list[str]]:
    """Return the flag and values of each option in `names` that is not at its default."""
    options = {}
    for name in names:
        value, dashed = getattr(args, name, None), name.replace("_", "-")
        if value is not None and value != _DEFAULTS.get(name):
            flag = "-n" if name == "n" else f"--no-{dashed}" if value is False else f"--{dashed}"
            values = [] if isinstance(value, bool) else value if isinstance(value, list) else [value]
            options[flag] = [f"{part:g}" if isinstance(part, float) else str(part) for part in values]
    return options


def _check_plot(path: str | None) -> None:
    if path:
        create_figure(1, 1)  # raises if matplotlib is missing
    _check_output_path(path, "--plot", _PLOT_SUFFIXES)


def _check_output_path(path: str | None, flag: str, suffixes: tuple[str, ...]) -> None:
    if path and not path.lower().endswith(suffixes):
        raise ValueError(f"{flag} {path} must end in one of {', '.join(suffixes)}")
    if path and not os.path.isdir(os.path.dirname(path) or "."):
        raise FileNotFoundError(f"{flag} {path} is in a directory that does not exist")


def _log_assumed_strides(args: Namespace, model: ModelAnchors | None, strides: list[float]) -> None:
    if len(strides) > 1 and not args.strides and (model is None or model.strides is None):
        logger.info(f"Assuming strides {' '.join(f'{stride:g}' for stride in strides)}: pass --strides if they differ")


def _format_model(args: Namespace, model: ModelAnchors, json_keys: dict[str, Any]) -> str:
    """Return the anchors in the format of `args`, with `json_keys` added to JSON."""
    name = args.format or ("darknet" if model.darknet else "yaml")
    text = format_anchors(model, name, img_size=args.img_size, cells=args.cells, integers=args.integers)
    if args.integers:
        logger.info(round_anchors(model).cost + (". The model file keeps the fractions" if args.write else ""))
    return json.dumps(json.loads(text) | json_keys) if name == "json" else text


def _write_model(path: str, model: ModelAnchors, strides: list[float] | None) -> None:
    write_anchors(path, model, strides=strides)
    logger.info(f"Wrote the anchors to {path}")
    written = read_anchors(path)
    if written.darknet:
        return
    option = format_command(["--cfg", path])
    logger.info(f"Train with `{option}`: with --weights alone, the trainer keeps the checkpoint's anchors")
    written = written if written.strides is not None else written.apply_strides(strides)
    if not written.as_built().anchors.equal(written.anchors):
        logger.warning("trainers will reverse these layers, since the finest has a larger mean area than the coarsest")
    _warn_of_grid_unit_order(written.as_built())


def _warn_of_grid_unit_order(model: ModelAnchors) -> None:
    if model.strides is not None and is_reversed_in_grid_units(model.anchors, model.strides):
        logger.warning(
            "yolov5 v6.0, v6.1 and their forks build these anchors reversed and scaled: use `autoanchor run`"
        )
