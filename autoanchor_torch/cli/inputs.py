"""The model and the problem that a command's options specify."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Iterable

from .._constants import MIN_BPR
from .._logging import logger
from ..datasets.annotations import Annotations
from ..datasets.boxes import load_boxes
from ..fitting.hyperparameters import Hyp, resolve_hyp
from ..fitting.problem import FitProblem, build_problem, log_assumed_strides
from ..models.anchors import ModelAnchors
from ..models.io import read_anchors
from ..ops.device import resolve_device
from ..ops.layers import COCO_STRIDES
from ..ops.validation import ArrayLike, check_above
from .outputs import check_plot

LabelReader = Callable[[], Annotations]

_NOT_FOR_DARKNET = "layers", "strides", "hyp", "thr", "max_aspect", "rect", "plain", "min_bpr"
_DEFAULTS = {"split": "train", "min_bpr": MIN_BPR, "plain": False, "single_cls": False, "rect": False}


def read_optional_model(args: Namespace) -> ModelAnchors | None:
    return None if args.model is None else read_model(args)


def read_model(args: Namespace) -> ModelAnchors:
    path = args.model
    model = read_anchors(path, getattr(args, "layers", None), strides=args.strides)
    if model.placeholders:
        logger.warning(f"{path} has placeholder anchors, which were never fitted")
    if model.stale_yaml:
        logger.warning(f"the yaml embedded in {path} is stale: a converter that reads it will decode wrong boxes")
    if model.loss_disagrees:
        logger.warning(f"the loss of {path} used other anchors than its inference does: these are the inference's")
    return model


def read_problem(
    args: Namespace, read_labels: LabelReader, model: ModelAnchors | None, default_strides: ArrayLike = COCO_STRIDES
) -> FitProblem:
    """Validate the options, which is done before the long scan of the dataset, and then build the problem."""
    darknet = model.darknet if model else None
    is_for_darknet = darknet or (model is None and args.format == "darknet")
    metric = getattr(args, "metric", None) or ("iou" if is_for_darknet else "ratio")
    if darknet:
        names = (*_NOT_FOR_DARKNET, "n") if args.command == "fit" else _NOT_FOR_DARKNET
        rejected = list_options(args, names) if metric == "iou" else ["--metric ratio"]
        if rejected:
            raise ValueError(f"{rejected[0]} is not for {args.model}: darknet matches by IoU, with the cfg's masks")
    elif model:
        model.as_built()  # raises if the strides are unknown
    if args.thr is not None:
        check_above(args.thr, "--thr", 1)
    if args.multi_scale and not 0 < args.multi_scale[0] <= args.multi_scale[1]:
        raise ValueError("--multi-scale must be the minimum and then the maximum long side, such as 320 960")
    hyp = resolve_hyp(args.hyp, None, model.hyp if model else None, max_aspect=args.max_aspect)
    check_plot(args.plot)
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


def list_options(args: Namespace, names: Iterable[str]) -> list[str]:
    """Return the command-line arguments that repeat each option in `names` that is not at its default."""
    arguments = []
    for name in names:
        value = getattr(args, name, None)
        if value is None or value == _DEFAULTS.get(name):
            continue
        dashed = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{dashed}" if value else f"--no-{dashed}")
            continue
        arguments.append("-n" if name == "n" else f"--{dashed}")
        for part in value if isinstance(value, list) else [value]:
            arguments.append(str(part).removesuffix(".0") if isinstance(part, float) else str(part))
    return arguments
