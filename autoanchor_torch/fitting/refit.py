"""`refit_anchors`: search, retry with more weight on what was missed, and accept or reject the result."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.device import limit_threads, run_on_device, upload_boxes
from ..ops.fit import run_search
from ..ops.histogram import MAX_BOX_SIDE, MIN_BOX_SIDE, build_histogram
from ..ops.layers import assign_to_layers, get_min_resolved_sides, sort_by_area
from ..ops.objective import SlotConstraints
from ..ops.search import SearchConfig
from .darknet import search_by_best_anchor
from .evaluation import MAX_UNRESOLVED, ClassCounts, Evaluation, index_classes
from .export import enlarge_to_keep_order, finalize_anchors, round_for_export
from .objective import (
    LABEL_WEIGHT,
    MIN_GAIN,
    RECALL_WEIGHT,
    RESOLUTION,
    LayerMinimums,
    build_constraints,
    build_training_sizes,
)
from .problem import FitProblem
from .unused import get_trained_sizes, reset_unused_anchors

Quantizer = Callable[[Tensor], Tensor]
"""Converts anchors (layers, per layer, 2) to the values that a model would store."""

# In a retry, a low-recall class weighs as much as this fraction of all boxes, and each of its boxes at least this much.
_CLASS_FRACTION = 0.01
_MIN_CLASS_WEIGHT = 3.0
_DEFICIT_STEP = 0.01  # attempts that fail by about as much are ranked by the other criteria


class _Mode(Enum):
    """The objective of an attempt."""

    TOLERANT = auto()  # the default one: for sparse labels, a match counts even if its layer does not resolve the box
    STRICT = auto()  # only resolved matches count
    WITHOUT_MINIMUMS = auto()  # every match counts, and the strides do not limit the anchors
    PLAIN = auto()


class _Attempt(NamedTuple):
    mode: _Mode
    min_recall_weight: float  # the weight of the labels as they are rises by the same factor


_ATTEMPTS = (
    _Attempt(_Mode.TOLERANT, 0),
    _Attempt(_Mode.STRICT, 30),
    _Attempt(_Mode.WITHOUT_MINIMUMS, 1000),
    _Attempt(_Mode.PLAIN, 30),
)


class _Rank(NamedTuple):
    """The criteria that an attempt misses, most important first. Lower is better."""

    bpr_deficit: int
    loses_resolved: bool
    low_recall_class_count: int
    resolved_deficit: float


class Refit(NamedTuple):
    evaluation: Evaluation
    generations: int
    is_kept: bool = False  # the new anchors were rejected, so `evaluation` is of the current ones


@limit_threads()
def refit_anchors(
    problem: FitProblem,
    per_layer: int,
    current: Evaluation | None = None,
    *,
    force: bool = True,
    quantize: Quantizer | None = None,
    recall_weight: float | None = None,
    **settings: Any,
) -> Refit:
    """Fit anchors to `problem`. The fit does not depend on `current`, only the decision to keep it does.

    Args:
        problem: The labels and the criteria.
        per_layer: The number of anchors on each layer.
        current: The anchors to keep unless the new ones should replace them.
        force: Replace anchors that pass with ones that fit better.
        quantize: The rounding of the model that will store the anchors. By default they are rounded for a file.
        recall_weight: By default 4 for the default objective, and 1 for the plain one.
        settings: `seed`, `gen` and `effort`, as in `fit_anchors`.
    """
    if recall_weight is None:
        recall_weight = RECALL_WEIGHT if problem.is_by_layer else 1.0
    config = SearchConfig(problem.rule, per_layer * len(problem.strides), recall_weight=recall_weight, **settings)

    results: list[Refit] = []
    low_recall_classes: ClassCounts = {}
    for attempt in _list_attempts(problem):
        weighted = _weight_classes(problem, low_recall_classes)
        anchors, generations = _run_attempt(weighted, config, attempt)
        evaluation = _evaluate_attempt(problem, anchors, attempt.mode, quantize)
        results.append(Refit(evaluation, generations))
        needs_strict_retry = attempt.mode is _Mode.TOLERANT and evaluation.resolved_deficit > 0
        if not (_get_bpr_deficit(evaluation) or evaluation.low_recall_classes or needs_strict_retry):
            break
        low_recall_classes.update(evaluation.low_recall_classes)
    best = min(results, key=lambda result: _rank_attempt(result.evaluation, first=results[0].evaluation))

    if current is None or best.evaluation.should_replace(current, force):
        return best
    return Refit(current, best.generations, is_kept=True)


def _list_attempts(problem: FitProblem) -> tuple[_Attempt, ...]:
    if problem.is_by_layer:
        return _ATTEMPTS
    if problem.rule.is_ratio:  # the objective is the plain one already
        return tuple(attempt for attempt in _ATTEMPTS if attempt.mode is not _Mode.PLAIN)
    return _ATTEMPTS[:1]  # another metric has no recall to weight


def _weight_classes(problem: FitProblem, low_recall_classes: ClassCounts) -> FitProblem:
    """Return `problem` with more weight on the boxes of `low_recall_classes`."""
    if not low_recall_classes:
        return problem
    classes, index = index_classes(problem.boxes.cls)
    class_weights = (_CLASS_FRACTION * len(index) / index.bincount().float()).clamp_min_(_MIN_CLASS_WEIGHT)
    class_weights.masked_fill_(~torch.isin(classes, classes.new_tensor(list(low_recall_classes))), 0)
    weights = torch.ones_like(problem.short_sides) if problem.weights is None else problem.weights
    weights = (weights / weights.double().mean()).maximum(class_weights[index])
    return replace(problem, weights=weights / weights.max())


def _run_attempt(problem: FitProblem, config: SearchConfig, attempt: _Attempt) -> tuple[Tensor, int]:
    """Return anchors (n, 2) on the CPU, ordered by stride and then by area, and the number of generations."""
    recall_factor = max(1, attempt.min_recall_weight / config.recall_weight)
    config = replace(config, recall_weight=config.recall_weight * recall_factor)
    if attempt.mode is _Mode.PLAIN or not problem.uses_strides:
        return _search_plain(problem, config)
    if problem.is_by_layer:
        return _search_by_layer(problem, config, recall_factor, attempt.mode)
    anchor_strides = problem.strides.sort().values.repeat_interleave(config.n // len(problem.strides))
    return search_by_best_anchor(problem, config, anchor_strides)


def _search_by_layer(problem: FitProblem, config: SearchConfig, label_factor: float, mode: _Mode) -> tuple[Tensor, int]:
    """Maximize the default objective, with `label_factor` times its weight on the labels, which BPR is measured on."""
    if label_factor == 1:
        sizes = problem.training_sizes
    else:
        finest_stride = float(problem.strides.min())
        label_weight = LABEL_WEIGHT * label_factor
        sizes = build_training_sizes(problem.label_bins, problem.input_size, finest_stride, problem.hyp, label_weight)
    histogram = build_histogram(*sizes)
    constraints = build_search_constraints(problem, config.n, mode)
    config = replace(config, min_gain=MIN_GAIN, resolution=RESOLUTION)
    anchors, generations = run_on_device(
        problem.device,
        lambda device: run_search(histogram.to(device), config, problem.factors, constraints=constraints),
    )
    trained_sizes = get_trained_sizes(sizes, problem.factors)
    anchors = reset_unused_anchors(anchors.cpu(), trained_sizes, problem.rule, problem.strides, constraints)
    return finalize_anchors(anchors, problem.strides, problem.input_size * problem.max_factor), generations


def build_search_constraints(problem: FitProblem, n: int, mode: _Mode = _Mode.TOLERANT) -> SlotConstraints:
    """Return the limits of the default objective for `n` anchors, which are ordered by stride."""
    minimums = problem.layer_minimums
    if mode is _Mode.WITHOUT_MINIMUMS:
        minimums = LayerMinimums(*map(torch.zeros_like, minimums))
    elif mode is _Mode.STRICT:
        minimums = minimums._replace(box_sides=get_min_resolved_sides(problem.strides))
    max_label = problem.max_label * problem.max_factor
    max_size = problem.input_size * problem.max_factor
    return build_constraints(minimums, n, max_label, max_size)


def _search_plain(problem: FitProblem, config: SearchConfig) -> tuple[Tensor, int]:
    constraints = None
    if not problem.rule.is_ratio and not problem.plain:  # the default floor of 2 px is yolov5's alone
        min_sides = problem.max_label.new_full((2, config.n), MIN_BOX_SIDE)
        constraints = SlotConstraints(min_sides, torch.full_like(min_sides, MAX_BOX_SIDE), min_sides[0])

    def search_on_device(device: torch.device) -> tuple[Tensor, int]:
        histogram = build_histogram(upload_boxes(problem.boxes.wh, device), problem.weights)
        return run_search(histogram, config, problem.factors, constraints=constraints)

    anchors, generations = run_on_device(problem.device, search_on_device)
    return sort_by_area(anchors.cpu()), generations


def _evaluate_attempt(problem: FitProblem, anchors: Tensor, mode: _Mode, quantize: Quantizer | None) -> Evaluation:
    """Evaluate `anchors` (n, 2) as they would be stored: on layers, rounded, and in an order that trainers keep."""

    def evaluate_as_stored(candidate: Tensor) -> Evaluation:
        layers = assign_to_layers(candidate, problem.strides)
        return Evaluation(problem, quantize(layers) if quantize else layers)

    evaluation = evaluate_as_stored(anchors)
    if problem.is_by_layer and mode is not _Mode.PLAIN:
        enlarged = enlarge_to_keep_order(anchors, problem.strides, problem.input_size * problem.max_factor)
        if enlarged is None:
            return evaluation
        ordered = evaluate_as_stored(enlarged)
        return ordered if ordered.has_recall_of(evaluation) else evaluation
    if mode is _Mode.PLAIN:
        ordered = evaluate_as_stored(finalize_anchors(anchors, problem.strides, problem.input_size))
        if not evaluation.fixes_failure_of(ordered):
            return ordered
    return evaluation if quantize else round_for_export(evaluation)


def _get_bpr_deficit(evaluation: Evaluation) -> int:
    """Return 0 if BPR is high enough, or else the deficit in steps of `_DEFICIT_STEP`."""
    problem = evaluation.problem
    if evaluation.bpr > problem.min_bpr:
        return 0
    required = problem.min_bpr
    if problem.max_bpr <= problem.min_bpr:  # it is out of reach, so it applies to the boxes that can be matched
        required *= problem.max_bpr
    return max(0, math.floor((required - evaluation.bpr) / _DEFICIT_STEP) + 1)


def _rank_attempt(evaluation: Evaluation, first: Evaluation) -> _Rank:
    # A rare class does not justify many more unresolved boxes.
    loses_resolved = evaluation.problem.is_by_layer and first.resolved - evaluation.resolved >= MAX_UNRESOLVED
    class_count = len(evaluation.low_recall_classes)
    return _Rank(_get_bpr_deficit(evaluation), loses_resolved, class_count, evaluation.resolved_deficit)
