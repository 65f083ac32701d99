"""The commands that carry out the recommendation of `check`: a refit into a new model file, and the training."""

from __future__ import annotations

import itertools
import json
import logging
import math
import os
import re
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from .._constants import MULTI_SCALE_FACTORS
from .._formatting import format_command
from ..datasets.boxes import as_boxes
from ..datasets.data_yaml import find_missing_root
from ..diagnostics.darknet import DarknetReport
from ..diagnostics.report import FitReport
from ..diagnostics.verdict import describe_dropping, report_loader_problems
from ..fitting.evaluation import Evaluation
from ..fitting.hyperparameters import resolve_hyp
from ..fitting.problem import FitProblem
from ..models.anchors import ModelAnchors
from ..models.io import is_writable
from .inputs import list_options

_FIT_OPTIONS = (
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
_TRAINER_OPTIONS = "hyp", "rect", "single_cls"
_YAML_SUFFIXES = ".yaml", ".yml"
_PRETRAINED_NAME = re.compile(r"yolov5[nsmlx]6?(-seg)?(?![a-z0-9])")
_SEGMENTATION_NAME = re.compile(r"-seg(?![a-z0-9])")


class Plan(NamedTuple):
    title: str = ""  # the next step, which may have no command
    commands: tuple[str, ...] = ()
    prerequisite: str | None = None  # an edit that the commands depend on

    def to_text(self) -> str:
        if not self.commands:
            return self.title and f"{self.title}."
        text = "\n  ".join([f"{self.title}:", *self.commands])
        return f"{self.prerequisite}\n{text}" if self.prerequisite else text


def build_darknet_plan(args: Namespace, report: DarknetReport) -> Plan:
    if report.good:
        return Plan()
    output = _choose_output(args.model)
    return Plan(f"Next, refit the anchors, and train with {output}", (_format_fit_command(args, output),))


def build_plan(args: Namespace, report: FitReport, model: ModelAnchors | None) -> Plan:
    """Return the plan for the `check` with `args`, whose `model` is None without --model."""
    size = report.recommended_img_size
    failed_before_resize = report.fault is not None
    is_resized = size != round(max(report.boxes.input_size))
    if is_resized:
        problem = report.evaluation.problem
        args = _resize_options(args, problem, size)
        problem = replace(problem, boxes=as_boxes(report.boxes, args.img_size))
        report = FitReport(Evaluation(problem, report.evaluation.anchors))
    if not _can_pass(report):
        return Plan("Next, resolve the first error, which no anchors can fix, and check again")

    problem = report.evaluation.problem
    needs_refit = report.fault is not None
    output = None
    if needs_refit and args.model and is_writable(args.model) and not problem.hyp.discards_anchors:
        output = _choose_output(args.model)

    action = f"train at {size} px"
    if failed_before_resize and not needs_refit and not problem.hyp.discards_anchors:
        action += ", where these anchors pass"

    if not _can_build_train_command(args, problem, model):
        if needs_refit:
            title = f"Next, refit the anchors, and {action} with {output or 'them'}"
            return Plan(title, (_format_fit_command(args, output),))
        return Plan(f"Next, {action}") if is_resized else Plan()

    train_command = _build_train_command(args, output or args.model, size)
    own_options = "--epochs and --batch-size" if "--weights" in train_command else "--weights and other options"
    commands: tuple[str, ...] = (format_command(train_command),)
    if output:
        commands = (_format_fit_command(args, output), *commands)
        action = f"refit the anchors for {size} px, and train"
    elif needs_refit or problem.hyp.discards_anchors:
        action += ", which refits the anchors first"
    return Plan(f"Next, {action}. Add your own {own_options}", commands, _describe_missing_root(args.data))


def _describe_missing_root(data_path: str) -> str | None:
    root = find_missing_root(data_path)
    if root is None:
        return None
    entry = f"path: {json.dumps(root, ensure_ascii=False)}"  # a JSON string is valid YAML
    return f"First set `{entry}` in {data_path}: yolov5 resolves relative paths against its own directory."


def _can_pass(report: FitReport) -> bool:
    """Return whether some anchors could pass. If not, the labels must change first, and the plan with them."""
    if any(finding.level == logging.ERROR for finding in report_loader_problems(report.boxes)):
        return False
    return not (describe_dropping(report) or report.evaluation.problem.explain_unreachable_bpr())


def _resize_options(args: Namespace, problem: FitProblem, size: int) -> Namespace:
    """Return a copy of `args` whose sizes are for the long side `size` instead of that of `problem`."""
    long_side = max(problem.boxes.input_size)
    stride = float(problem.strides.max())
    resized = Namespace(**vars(args))
    sides = (math.ceil(side * size / long_side / stride) * stride for side in problem.boxes.input_size)
    resized.img_size = tuple(min(math.ceil(side), size) for side in sides)
    if args.multi_scale:
        resized.multi_scale = [round(side * size / long_side) for side in args.multi_scale]
    return resized


def _choose_output(model_path: str) -> str:
    """Return an unused file name in the working directory, which is writable where a trainer's package may not be."""
    path = Path(model_path)
    stem = re.sub(r"-fitted\d*$", "", path.stem)
    names = (f"{stem}-fitted{number}{path.suffix}" for number in itertools.chain([""], itertools.count(2)))
    return next(name for name in names if not os.path.lexists(name))


def _format_fit_command(args: Namespace, output: str | None) -> str:
    arguments = ["autoanchor", "fit", args.data]
    if args.model:
        arguments += ["--model", args.model]
    if args.img_size:
        width, height = args.img_size
        arguments += ["--img-size", str(width) if width == height else f"{width}x{height}"]
    arguments += list_options(args, _FIT_OPTIONS)
    if output:
        arguments += ["--output", output]
    return format_command(arguments)


def _can_build_train_command(args: Namespace, problem: FitProblem, model: ModelAnchors | None) -> bool:
    """Return whether the options of yolov5's train.py can express the dataset, the model and the matching rule."""
    if not args.data.lower().endswith(_YAML_SUFFIXES) or args.split != "train" or problem.boxes.stretched:
        return False
    width, height = problem.boxes.input_size
    if width != height or problem.hyp.anchor_t != resolve_hyp(args.hyp).anchor_t:
        return False
    if args.multi_scale and not _is_trainer_scale_range(args.multi_scale, problem):
        return False
    if model is None:
        return args.strides is None
    return model.unbuilt or args.model.lower().endswith(".pt")  # an unbuilt model is a file with a `head:`


def _is_trainer_scale_range(sides: list[int], problem: FitProblem) -> bool:
    """Return whether the (min, max) long `sides` in pixels are those of train.py's --multi-scale, within a stride."""
    size = max(problem.boxes.input_size)
    stride = float(problem.strides.max())
    return all(abs(side - size * factor) <= stride for side, factor in zip(sides, MULTI_SCALE_FACTORS))


def _build_train_command(args: Namespace, model_path: str | None, size: int) -> list[str]:
    """Return a command with the launcher, since the trainer's own check may replace anchors that pass this one."""
    script = "train.py"
    if model_path and _SEGMENTATION_NAME.search(Path(model_path).stem):
        script = "segment/train.py"
    model_options = []
    if model_path and is_writable(model_path):
        model_options = ["--cfg", model_path]
        # The trainer's default weights are yolov5s's, of which another model loads few.
        if pretrained := _PRETRAINED_NAME.match(Path(model_path).stem):
            model_options += ["--weights", f"{pretrained[0]}.pt"]
    elif model_path:
        model_options = ["--weights", model_path]

    arguments = ["autoanchor", "run", *list_options(args, ["min_bpr"]), script, "--data", args.data, *model_options]
    arguments += ["--img", str(size), *list_options(args, _TRAINER_OPTIONS)]
    if args.multi_scale:
        arguments.append("--multi-scale")
    return arguments
