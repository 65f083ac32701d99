"""One function for each command. Results go to stdout, and log messages to stderr."""

from __future__ import annotations

import json
from argparse import Namespace
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from .._formatting import format_comparison
from .._logging import logger
from ..diagnostics.advice import list_findings, warn_of_few_sizes, warn_of_small_labels
from ..diagnostics.anchor_notes import format_annotated_block
from ..diagnostics.darknet import DarknetReport, build_darknet_report
from ..diagnostics.input_size import recommend_input
from ..diagnostics.label_selection import select_flagged_labels
from ..diagnostics.plot import plot_anchors, plot_sweep
from ..diagnostics.report import FitReport
from ..diagnostics.sweep import sweep_problem
from ..diagnostics.verdict import describe_dropping, report_loader_problems
from ..fitting.darknet import refit_darknet
from ..fitting.evaluation import Evaluation
from ..fitting.model import compare_refit, get_coco_model, get_layout, refit_model
from ..fitting.problem import FitProblem
from ..models.anchors import DarknetHeads, ModelAnchors
from ..models.formats import FORMATS_WITH_STRIDES
from ..models.io import check_output, is_writable
from ..ops.device import limit_threads
from ..ops.layers import COCO_STRIDES
from ..ops.scoring import score_anchors
from ..ops.validation import check_count
from .inputs import LabelReader, read_model, read_optional_model, read_problem
from .outputs import BITMAP_SUFFIXES, check_output_path, format_model, warn_of_grid_unit_order, write_model
from .plan import build_darknet_plan, build_plan

CHECK_FAILED = 1

_DEFAULT_CROPS = 36
_MAX_CROPS = 600


class _Fitted(NamedTuple):
    model: ModelAnchors
    old_anchors: Tensor
    scores: dict[str, Any]
    is_kept: bool
    evaluation: Evaluation | None = None  # for a darknet cfg there is none


@limit_threads()
def run_check(args: Namespace, read_labels: LabelReader) -> int:
    check_count(args.limit or 0, "--limit", 0)
    check_output_path(args.crops, "--crops", BITMAP_SUFFIXES)
    if args.model is None and len(args.strides or COCO_STRIDES) != len(COCO_STRIDES):
        raise ValueError("--strides needs --model, or 3 numbers for yolov5's default COCO anchors")
    given_model = read_optional_model(args)
    model = given_model
    if model is None:
        logger.info("No --model: checking yolov5's default COCO anchors")
        model = ModelAnchors(get_coco_model().anchors).as_built(args.strides)
    problem = read_problem(args, read_labels, model)
    boxes = problem.boxes
    report: FitReport | DarknetReport
    if model.darknet:
        report = build_darknet_report(problem, model.darknet)
        plan = build_darknet_plan(args, report)
    else:
        warn_of_small_labels(boxes.wh)
        report = FitReport(Evaluation(problem, model.as_built().anchors))
        plan = build_plan(args, report, given_model)
    if args.format == "json":
        print(json.dumps({**report.to_dict(), "commands": plan.commands, "prerequisite": plan.prerequisite}))
    else:
        print(report.to_text(args.limit, plan.to_text()))
    if args.plot:
        plot_anchors(boxes, model.as_built(), thr=problem.rule.thr, path=args.plot)
    if args.crops:
        from ..diagnostics.contact_sheet import save_crops  # importing Pillow would slow down every command

        count = _DEFAULT_CROPS if args.limit is None else min(args.limit or _MAX_CROPS, _MAX_CROPS)
        save_crops(boxes, select_flagged_labels(boxes, report.get_flagged_labels(), count), args.crops)
    return 0 if report.good else CHECK_FAILED


@limit_threads()
def run_fit(args: Namespace, read_labels: LabelReader) -> int:
    if (args.write or args.output) and not (args.model and is_writable(args.model)):
        raise ValueError(
            f"{'--write' if args.write else '--output'} needs --model with a model file (.yaml or .cfg): a "
            "checkpoint's weights depend on its anchors"
        )
    if args.output:
        check_output(args.model, args.output)
    model = read_optional_model(args)
    if model and model.darknet:
        problem = read_problem(args, read_labels, model)
        result = _fit_darknet(args, problem, model.darknet)
    else:
        strides, per_layer = get_layout(model, args.n, args.layers, args.strides)
        problem = read_problem(args, read_labels, model, strides)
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
    text = format_model(args, fitted if has_strides else replace(fitted, strides=None), scores | {"boxes": len(boxes)})
    if evaluation and problem.rule.is_ratio and (has_strides or problem.uses_strides) and _is_pixel_yaml(args):
        printed = replace(evaluation, anchors=fitted.round_to_integers().anchors) if args.integers else evaluation
        text = format_annotated_block(printed)
    if args.output or (args.write and (args.integers or not is_kept)):
        write_model(args, args.model, fitted, args.output)
    elif args.format in (None, "yaml") and not fitted.darknet:
        warn_of_grid_unit_order(fitted)
    print(text)
    if evaluation and problem.rule.is_ratio:
        _log_findings(FitReport(evaluation))
    if args.plot:
        plot_anchors(boxes, fitted, old_anchors, problem.rule.thr, path=args.plot)
    return 0


def run_show(args: Namespace) -> int:
    model = read_model(args)
    if args.strides:
        model = model.as_built()
    flags = {name: getattr(model, name) for name in ("placeholders", "stale_yaml", "loss_disagrees")}
    text = format_model(args, model, flags)
    if args.write:
        write_model(args, args.write, model)
    print(text)
    return 0


def run_sweep(args: Namespace, read_labels: LabelReader) -> int:
    model = read_optional_model(args)
    problem = read_problem(args, read_labels, model)
    sizes = args.sizes
    if args.n and not sizes and not args.multi_scale:
        size = round(max(problem.boxes.input_size))
        sizes = {size // 2, size, size * 2}
        if problem.rule.is_ratio:
            sizes.add(recommend_input(problem.boxes, problem.hyp, problem.strides.tolist()).img_size)
        sizes = sorted(sizes)
    per_layer = (model or get_coco_model()).anchors.shape[1]
    rows = sweep_problem(problem, per_layer, args.n, sizes, seed=args.seed, effort=args.effort)
    print(json.dumps([row.to_dict() for row in rows]) if args.format == "json" else rows)
    if args.plot:
        plot_sweep(rows, path=args.plot)
    return 0


def _is_pixel_yaml(args: Namespace) -> bool:
    return args.format in (None, "yaml") and args.cells is None


def _log_findings(report: FitReport) -> None:
    for finding in report_loader_problems(report.boxes):
        logger.warning(finding.message)
    if warning := describe_dropping(report):
        logger.warning(warning)
    for finding in list_findings(report, is_refitted=True):
        logger.log(finding.level, finding.message)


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
