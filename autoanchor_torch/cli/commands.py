"""One function for each command. Results go to stdout, and log messages to stderr."""

from __future__ import annotations

import json
import os
import time
from argparse import Namespace
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .._constants import MIN_BPR
from .._formatting import format_command, format_comparison
from .._logging import logger
from ..datasets.annotations import Annotations
from ..datasets.boxes import load_boxes
from ..diagnostics.advice import list_findings, warn_of_few_sizes, warn_of_small_labels
from ..diagnostics.anchor_figure import create_figure
from ..diagnostics.darknet import DarknetReport, build_darknet_report
from ..diagnostics.input_size import recommend_input
from ..diagnostics.label_selection import select_flagged_labels
from ..diagnostics.plot import plot_anchors, plot_sweep
from ..diagnostics.report import FitReport
from ..diagnostics.sweep import sweep_problem
from ..fitting.darknet import refit_darknet
from ..fitting.evaluation import Evaluation
from ..fitting.hyperparameters import Hyp, resolve_hyp
from ..fitting.model import compare_refit, fit_model, get_coco_model, get_layout, refit_model
from ..fitting.problem import FitProblem, build_problem, log_assumed_strides
from ..models.anchors import DarknetHeads, ModelAnchors
from ..models.formats import FORMATS_WITH_STRIDES, format_anchors, round_anchors
from ..models.io import is_writable, read_anchors, write_anchors
from ..ops.device import limit_threads, resolve_device
from ..ops.layers import COCO_STRIDES, is_order_reversed, is_reversed_in_grid_units
from ..ops.scoring import score_anchors
from ..ops.validation import ArrayLike, check_above, check_count

LabelReader = Callable[[], Annotations]

NEEDS_REFIT = 1

_REPEATED_OPTIONS = (
    "split",
    "data_format",
    "single_cls",
    "stretch",
    "hyp",
    "thr",
    "max_aspect",
    "rect",
    "multi_scale",
    "strides",
    "min_bpr",
)
_NOT_FOR_DARKNET = "layers", "strides", "hyp", "thr", "max_aspect", "rect", "plain", "min_bpr"
_DEFAULTS = {"split": "train", "min_bpr": MIN_BPR, "plain": False, "single_cls": False, "rect": False}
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


class _Fitted(NamedTuple):
    model: ModelAnchors
    old_anchors: Tensor
    scores: dict[str, Any]
    is_kept: bool
    evaluation: Evaluation | None = None  # for a darknet cfg there is none


def run_check(args: Namespace, read_labels: LabelReader) -> int:
    check_count(args.limit or 0, "--limit", 0)
    _check_output_path(args.crops, "--crops", _BITMAP_SUFFIXES)
    if args.model is None and len(args.strides or COCO_STRIDES) != len(COCO_STRIDES):
        raise ValueError("--strides needs --model, or 3 numbers for yolov5's default COCO anchors")
    model = _read_optional_model(args)
    if model is None:
        logger.info("No --model: checking yolov5's default COCO anchors")
        model = ModelAnchors(get_coco_model().anchors).as_built(args.strides)
    problem = _read_problem(args, read_labels, model)
    boxes = problem.boxes
    report: FitReport | DarknetReport
    if model.darknet:
        report = build_darknet_report(problem, model.darknet)
    else:
        warn_of_small_labels(boxes.wh)
        report = FitReport(Evaluation(problem, model.as_built().anchors))
    command = _get_fit_command(args)
    print(json.dumps(report.to_dict(command)) if args.format == "json" else report.to_text(args.limit, command))
    if args.plot:
        plot_anchors(boxes, model.as_built(), thr=problem.rule.thr, path=args.plot)
    if args.crops:
        from ..diagnostics.contact_sheet import save_crops  # importing Pillow would slow down every command

        count = _DEFAULT_CROPS if args.limit is None else min(args.limit or _MAX_CROPS, _MAX_CROPS)
        save_crops(boxes, select_flagged_labels(boxes, report.get_flagged_labels(), count), args.crops)
    return 0 if report.good else NEEDS_REFIT


@limit_threads()
def run_fit(args: Namespace, read_labels: LabelReader) -> int:
    if args.write and not (args.model and is_writable(args.model)):
        raise ValueError(
            "--write needs --model with a model file (.yaml or .cfg): a checkpoint's weights depend on its anchors"
        )
    model = _read_optional_model(args)
    if model and model.darknet:
        problem = _read_problem(args, read_labels, model)
        result = _fit_darknet(args, problem, model.darknet)
    else:
        strides, per_layer = get_layout(model, args.n, args.layers, args.strides)
        problem = _read_problem(args, read_labels, model, strides)
        result = _fit_layers(args, problem, model, per_layer)
    fitted, old_anchors, scores, is_kept, evaluation = result
    boxes = problem.boxes
    for line in format_comparison(scores, "before" if model else "before (COCO anchors)"):
        logger.info(line)
    if is_kept:
        logger.info("The model's anchors are at least as good as the new fit, so they are the result")

    width, height = map(round, boxes.input_size)
    fitted = replace(fitted, img_size=(width, height))
    # Assumed strides appear only in the formats that require strides.
    has_strides = not problem.are_strides_assumed or args.format in FORMATS_WITH_STRIDES
    text = _format_model(args, fitted if has_strides else replace(fitted, strides=None), scores | {"boxes": len(boxes)})
    if args.write and (args.integers or not is_kept):
        _write_model(args, args.model, fitted)
    elif args.format in (None, "yaml") and not fitted.darknet:
        _warn_of_grid_unit_order(fitted)
    print(text)
    if evaluation and problem.rule.is_ratio:
        for finding in list_findings(FitReport(evaluation), remedy=None):
            logger.log(finding.level, finding.message)
    if args.plot:
        plot_anchors(boxes, fitted, old_anchors, problem.rule.thr, path=args.plot)
    return 0


def run_show(args: Namespace) -> int:
    model = _read_model(args)
    if args.strides:
        model = model.as_built()
    flags = {name: getattr(model, name) for name in ("placeholders", "stale_yaml", "loss_disagrees")}
    text = _format_model(args, model, flags)
    if args.write:
        _write_model(args, args.write, model)
    print(text)
    return 0


def run_sweep(args: Namespace, read_labels: LabelReader) -> int:
    model = _read_optional_model(args)
    problem = _read_problem(args, read_labels, model)
    size = round(max(problem.boxes.input_size))
    sizes = {size} if args.multi_scale else {size // 2, size, size * 2}
    if problem.rule.is_ratio and not args.multi_scale:
        sizes.add(recommend_input(problem.boxes, problem.hyp, problem.strides.tolist()).img_size)
    per_layer = (model or get_coco_model()).anchors.shape[1]
    rows = sweep_problem(problem, per_layer, args.n, args.sizes or sorted(sizes), seed=args.seed, effort=args.effort)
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
        plot_anchors(boxes, ModelAnchors(result.anchors, result.strides), result.old_anchors, path=args.plot)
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


def _fit_darknet(args: Namespace, problem: FitProblem, heads: DarknetHeads) -> _Fitted:
    result = refit_darknet(problem, heads, seed=args.seed, effort=args.effort)
    return _Fitted(result.model, heads.as_model().anchors, result.to_dict(), result.kept)


def _fit_layers(args: Namespace, problem: FitProblem, model: ModelAnchors | None, per_layer: int) -> _Fitted:
    wh = problem.boxes.wh
    warn_of_small_labels(wh)
    warn_of_few_sizes(wh, per_layer * len(problem.strides))
    refit, previous = refit_model(problem, model, per_layer, seed=args.seed, effort=args.effort)
    result = compare_refit(refit, previous)
    scores = result.to_dict()
    if problem.rule.is_iou:
        for metrics, anchors in (scores["before"], previous.anchors), (scores, result.anchors):
            metrics["mean_iou"] = round(float(score_anchors(wh, anchors.flatten(0, 1), metric="iou").mean_best), 6)
    for message in result.shortfalls:
        logger.warning(message)
    fitted = ModelAnchors(result.anchors, result.strides)
    return _Fitted(fitted, previous.anchors, scores, result.kept, refit.evaluation)


def _read_optional_model(args: Namespace) -> ModelAnchors | None:
    return None if args.model is None else _read_model(args)


def _read_model(args: Namespace) -> ModelAnchors:
    path = args.model
    model = read_anchors(path, getattr(args, "layers", None), strides=args.strides)
    if model.placeholders:
        logger.warning(f"{path} has placeholder anchors, which were never fitted")
    if model.stale_yaml:
        logger.warning(f"the yaml embedded in {path} is stale: a converter that reads it will decode wrong boxes")
    if model.loss_disagrees:
        logger.warning(f"the loss of {path} used other anchors than its inference does: these are the inference's")
    return model


def _read_problem(
    args: Namespace, read_labels: LabelReader, model: ModelAnchors | None, default_strides: ArrayLike = COCO_STRIDES
) -> FitProblem:
    """Validate the options, which is done before the long scan of the dataset, and then build the problem."""
    darknet = model.darknet if model else None
    is_for_darknet = darknet or (model is None and args.format == "darknet")
    metric = getattr(args, "metric", None) or ("iou" if is_for_darknet else "ratio")
    if darknet:
        names = (*_NOT_FOR_DARKNET, "n") if args.command == "fit" else _NOT_FOR_DARKNET
        rejected = "--metric ratio" if metric != "iou" else next(iter(_get_options(args, names)), None)
        if rejected:
            raise ValueError(f"{rejected} is not for {args.model}: darknet matches by IoU, with the cfg's masks")
    elif model:
        model.as_built()  # raises if the strides are unknown
    if args.thr is not None:
        check_above(args.thr, "--thr", 1)
    if args.multi_scale and not 0 < args.multi_scale[0] <= args.multi_scale[1]:
        raise ValueError("--multi-scale must be the minimum and then the maximum long side, such as 320 960")
    hyp = resolve_hyp(args.hyp, None, model.hyp if model else None, max_aspect=args.max_aspect)
    _check_plot(args.plot)
    device = resolve_device(args.device) if args.device else None

    size = args.img_size or (model and model.img_size) or (640, 640)
    stretch = bool(darknet and darknet.stretch) if args.stretch is None else args.stretch
    problem = build_problem(
        load_boxes(read_labels(), size, stretch=stretch, single_cls=args.single_cls),
        model,
        img_size=None if darknet else size,  # a cfg's anchors are for its own size, so another gets a warning
        strides=None if model else args.strides,
        default_strides=default_strides,
        hyp=hyp,
        thr=args.thr,
        rect=args.rect,
        metric=metric,
        min_bpr=getattr(args, "min_bpr", MIN_BPR),
        plain=getattr(args, "plain", False),
        weights=args.weights,
        scales=args.multi_scale and tuple(side / max(size) for side in args.multi_scale),
        device=device,
    )
    _log_problem(args, problem, model)
    return problem


def _log_problem(args: Namespace, problem: FitProblem, model: ModelAnchors | None) -> None:
    boxes = problem.boxes
    hyp = problem.hyp
    if model and model.hyp and args.hyp is None:
        logger.info(f"Using the hyperparameters of {args.model}: anchor_t {hyp.anchor_t:g}, scale {hyp.scale:g}")
    if args.max_aspect is None and hyp.max_aspect != Hyp.max_aspect:
        logger.info(f"These are yolov7's or v5.0's hyperparameters, so --max-aspect defaults to {hyp.max_aspect:g}")
    size = "{} {:g}x{:g} px".format("stretched to" if boxes.stretched else "at", *boxes.input_size)
    origin = f", as in {args.model}" if model and model.img_size and not args.img_size else ""
    logger.info(f"{len(boxes):,} boxes {size}{origin}, on {problem.device}")
    if problem.rule.is_ratio:
        log_assumed_strides(problem)


def _get_fit_command(args: Namespace) -> str:
    """Return the `fit` command with the dataset, model and settings of this `check`."""
    arguments = ["autoanchor", "fit", args.data]
    if args.model:
        arguments += ["--model", args.model, "--write"] if is_writable(args.model) else ["--model", args.model]
    if args.img_size:
        width, height = args.img_size
        arguments += ["--img-size", f"{width}x{height}" if width != height else str(width)]
    for flag, values in _get_options(args, _REPEATED_OPTIONS).items():
        arguments += [flag, *values]
    return format_command(arguments)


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


def _format_model(args: Namespace, model: ModelAnchors, json_keys: dict[str, Any]) -> str:
    """Return the anchors in the format of `args`, with `json_keys` added to JSON."""
    name = args.format or ("darknet" if model.darknet else "yaml")
    text = format_anchors(model, name, img_size=args.img_size, cells=args.cells, integers=args.integers)
    if args.integers:
        logger.info(round_anchors(model).cost)
    return json.dumps(json.loads(text) | json_keys) if name == "json" else text


def _write_model(args: Namespace, path: str, model: ModelAnchors) -> None:
    write_anchors(path, model.round_to_integers() if args.integers else model, strides=args.strides)
    logger.info(f"Wrote the anchors to {path}")
    written = read_anchors(path)
    if written.darknet:
        return
    option = format_command(["--cfg", path])
    logger.info(f"Train with `{option}`: with --weights alone, the trainer keeps the checkpoint's anchors")
    written = written if written.strides is not None else written.apply_strides(args.strides)
    if not written.as_built().anchors.equal(written.anchors):
        logger.warning("trainers will reverse these layers, since the finest has a larger mean area than the coarsest")
    _warn_of_grid_unit_order(written.as_built())


def _warn_of_grid_unit_order(model: ModelAnchors) -> None:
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
