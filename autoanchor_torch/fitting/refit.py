"""`refit_anchors`: search, retry with more weight on what was missed, and accept or reject the result."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._logging import logger
from ..ops.device import CPU, limit_threads, run_on_device, upload_boxes
from ..ops.fit import AnchorFit, run_search
from ..ops.histogram import MAX_BOX_SIDE, build_histogram
from ..ops.layers import (
    assign_to_layers,
    get_default_strides,
    is_order_reversed,
    is_reversed_in_grid_units,
    sort_by_area,
)
from ..ops.metrics import TINY_SIDE
from ..ops.objective import SlotConstraints
from ..ops.search import SearchConfig
from .evaluation import MAX_UNRESOLVED, ClassCounts, Evaluation, FitProblem
from .objective import LABEL_WEIGHT, RECALL_WEIGHT, build_constraints, finalize_anchors

MAX_DECIMALS = 3
MAX_ROUNDING_LOSS = 2e-4
"""How much of the objective value rounding for a file may cost."""

_MIN_CLASS_WEIGHT = 3.0
_RETRY_RECALL_WEIGHT = 30.0
_MAX_SCALED_MISS_RATE = 0.004
_BPR_RESOLUTION = 0.01  # attempts that fail by about as much are ranked by the other criteria
_SAMPLED_LABELS = 4000


class _Attempt(NamedTuple):
    class_fraction: float  # the weight of a starved class, as a fraction of all boxes
    recall_weight: float  # a minimum
    by_stride: bool = True


_ATTEMPTS: tuple[_Attempt, ...] = (
    _Attempt(0, 0),
    _Attempt(0.01, 0),
    _Attempt(0.01, _RETRY_RECALL_WEIGHT),
    _Attempt(0.1, _RETRY_RECALL_WEIGHT),
    _Attempt(0.001, 1000),
)
_RELAXED_ATTEMPTS = _Attempt(0.01, _RETRY_RECALL_WEIGHT, by_stride=False), _Attempt(0.001, 1000, by_stride=False)


class Refit(NamedTuple):
    evaluation: Evaluation
    """Of the new anchors or, if they were rejected, the `current` one itself."""
    generations: int

    def to_fit(self, previous: Evaluation) -> AnchorFit:
        """Return the public result, in comparison with the `previous` anchors."""
        result = self.evaluation
        return AnchorFit(
            **vars(result.scores),
            anchors=result.anchors,
            generations=self.generations,
            strides=result.problem.strides,
            old_anchors=previous.anchors,
            before=previous.scores,
            resolved_before=previous.resolved,
            resolved_after=result.resolved,
            training_bpr_before=previous.training_bpr,
            training_bpr_after=result.training_bpr,
            kept=result is previous,
            starved=result.starved,
            shortfalls=result.list_shortfalls(),
        )


@limit_threads()
def refit_anchors(
    problem: FitProblem,
    shape: tuple[int, int],
    current: Evaluation | None = None,
    *,
    force: bool = True,
    device: torch.device = CPU,
    quantize: Callable[[Tensor], Tensor] | None = None,
    recall_weight: float | None = None,
    **settings: Any,
) -> Refit:
    """Fit anchors to `problem`. The fit does not depend on `current`, only the decision to keep it does.

    Args:
        problem: The labels and the criteria.
        shape: The number of layers, and of anchors per layer.
        current: The anchors to keep unless the new ones should replace them.
        force: Replace anchors that pass with ones that fit better.
        device: Where to search.
        quantize: Converts anchors (layers, per layer, 2) to the values that the model would store, which are the ones
            evaluated. By default they are rounded for a file.
        recall_weight: By default 4 for the default objective, and 1 for the plain one.
        settings: `seed`, `gen` and `effort`, as in `fit_anchors`.
    """
    if recall_weight is None:
        recall_weight = RECALL_WEIGHT if problem.is_by_layer else 1.0
    config = SearchConfig(problem.rule, math.prod(shape), recall_weight=recall_weight, **settings)
    strides = get_default_strides(shape[0]) if problem.strides is None else problem.strides

    def run_attempts(problem: FitProblem, config: SearchConfig, device: torch.device) -> Refit:
        results: list[Refit] = []
        starved: ClassCounts = {}
        cache: dict[_Attempt, Refit] = {}

        def get_result(attempt: _Attempt) -> Refit:
            attempt = attempt._replace(
                class_fraction=attempt.class_fraction * bool(starved),
                recall_weight=max(attempt.recall_weight, config.recall_weight),
            )
            if attempt not in cache:
                anchors, generations = _run_attempt(problem, config, attempt, starved, device)
                layers = assign_to_layers(anchors, strides)
                cache[attempt] = Refit(Evaluation(problem, quantize(layers) if quantize else layers), generations)
            return cache[attempt]

        for attempt in _list_attempts(problem):
            result = get_result(attempt)
            if problem.is_by_layer and result.evaluation.scaled_miss_rate > _MAX_SCALED_MISS_RATE:
                retry = get_result(attempt._replace(recall_weight=max(attempt.recall_weight, _RETRY_RECALL_WEIGHT)))
                result = min(result, retry, key=lambda result: result.evaluation.scaled_miss_rate)
            results.append(result)
            if problem.is_by_layer:
                _ = result.evaluation.resolved  # every caller needs it, and its pass also counts the matches
            starved.update(result.evaluation.starved)
            if not any(_rank_attempt(result.evaluation)):
                break
        if len(results) == 1:
            return results[0]
        return min(results, key=lambda result: _rank_attempt(result.evaluation, results[0].evaluation))

    def fit_on_device(device: torch.device) -> Refit:
        best = run_attempts(problem, config, device)
        if problem.is_by_layer and best.evaluation.failure and problem.max_bpr > problem.min_bpr:
            # A plain fit has no prior and no limits, so it is used only if it meets a criterion that `best` does not.
            plain = run_attempts(replace(problem, plain=True), replace(config, recall_weight=1.0), device)
            ranks = [_rank_attempt(result.evaluation, best.evaluation) for result in (plain, best)]
            if not any(ranks[0]) or (ranks[1][0] and not ranks[0][0]):
                best = plain._replace(evaluation=_enforce_order(plain.evaluation, strides, quantize))
        if quantize is None and not best.evaluation.problem.is_by_layer:
            best = best._replace(evaluation=_round_for_export(best.evaluation, strides))
        if best.evaluation.problem is not problem:
            best = best._replace(evaluation=Evaluation(problem, best.evaluation.anchors))
        return best

    result = run_on_device(device, fit_on_device)
    if current is None or result.evaluation.should_replace(current, force):
        return result
    return result._replace(evaluation=current)


def suggest_refit(current: Evaluation) -> str | None:
    """Return a message if a quick refit of a sample resolves many more boxes than the passing anchors `current`.

    A closer fit alone gets no message, since it has not trained better.
    """
    problem = replace(current.problem, boxes=current.problem.boxes.sample_labels(_SAMPLED_LABELS), weights=None)
    before = Evaluation(problem, current.anchors)
    if not problem.is_by_layer or before.resolved > 1 - MAX_UNRESOLVED:
        return None
    after = refit_anchors(problem, (len(current.anchors), current.anchors.shape[1]), before, gen=0, effort=1).evaluation
    if after.resolved - before.resolved < MAX_UNRESOLVED:
        return None
    return (
        f"Only {before.resolved:.0%} of the labels match on a layer whose stride suits their size, and a refit would "
        f"raise that to about {after.resolved:.0%}."
    )


def warn_of_small_labels(wh: Tensor) -> None:
    count = np.count_nonzero(np.minimum(*wh.numpy().T) < TINY_SIDE)
    if count:
        logger.warning(f"Extremely small objects found: {count} of {len(wh)} labels are <{TINY_SIDE:g} pixels in size")


def warn_of_few_sizes(wh: Tensor, n: int) -> None:
    """Warn if there are fewer different sizes, to a tenth of a pixel, than `n` anchors."""
    for sizes in wh[: 200 + n], wh:  # nearly every dataset has enough among its first boxes
        width, height = (sizes * 10).round().long().unbind(1)
        count = len((width << 32 | height).unique())
        if count >= n:
            return
    logger.warning(f"the labels have {'one size' if count == 1 else f'only {count} sizes'}, fewer than {n} anchors")


def _list_attempts(problem: FitProblem) -> tuple[_Attempt, ...]:
    if problem.is_by_layer:
        return _ATTEMPTS + _RELAXED_ATTEMPTS
    return _ATTEMPTS if problem.rule.is_ratio else _ATTEMPTS[:1]


def _run_attempt(
    problem: FitProblem, config: SearchConfig, attempt: _Attempt, starved: ClassCounts, device: torch.device
) -> tuple[Tensor, int]:
    """Return anchors (n, 2) on the CPU, ordered by stride and then by area, and the number of generations."""
    weights = _weight_classes(problem, starved, attempt)
    label_weight = LABEL_WEIGHT * attempt.recall_weight / config.recall_weight  # BPR is measured on the labels
    config = replace(config, recall_weight=attempt.recall_weight, is_sampled=problem.is_by_layer)
    if problem.is_by_layer:
        assert problem.strides is not None
        labels, is_first = problem.bin_labels(device, weights), weights is None and label_weight == LABEL_WEIGHT
        sizes = problem.training_sizes if is_first else problem.build_sizes(labels, label_weight)
        max_label, max_size = (size * max(1, problem.factors[-1]) for size in (problem.max_label, problem.input_size))
        constraints = build_constraints(problem.strides, config.n, max_label, max_size, attempt.by_stride)
        anchors, generations = run_search(
            build_histogram(*sizes).to(device), config, problem.factors, constraints=constraints
        )
        return finalize_anchors(anchors.cpu(), problem.strides, max_size), generations
    histogram = build_histogram(
        upload_boxes(problem.boxes.wh, device), problem.box_weights if weights is None else weights
    )
    limits = None
    if not problem.rule.is_ratio and not problem.plain:
        min_sides = problem.max_label.new_full((2, config.n), problem.min_anchor_side)
        limits = SlotConstraints(min_sides, torch.full_like(min_sides, MAX_BOX_SIDE), min_sides[0])
    anchors, generations = run_search(histogram, config, problem.factors, constraints=limits)
    return sort_by_area(anchors.cpu()), generations


def _weight_classes(problem: FitProblem, starved: ClassCounts, attempt: _Attempt) -> Tensor | None:
    """Return the problem's weights (N,), raised for the boxes of the `starved` classes, or None if there are none."""
    if not starved:
        return None
    weights = torch.ones_like(problem.short_sides) if problem.box_weights is None else problem.box_weights
    weights = weights / weights.double().mean()
    for label, (_, total) in starved.items():
        min_weight = max(_MIN_CLASS_WEIGHT, attempt.class_fraction * len(weights) / total)
        weights = weights.maximum((problem.boxes.cls == label) * min_weight)
    return weights / weights.max()


def _get_bpr_deficit(evaluation: Evaluation) -> int:
    """Return 0 if BPR is high enough, or else the deficit in steps of `_BPR_RESOLUTION`."""
    problem = evaluation.problem
    if evaluation.bpr > problem.min_bpr:
        return 0
    # If the threshold is out of reach, it applies to the boxes that can be matched.
    required = problem.min_bpr * (1 if problem.max_bpr > problem.min_bpr else problem.max_bpr)
    return max(0, math.floor((required - evaluation.bpr) / _BPR_RESOLUTION) + 1)


def _rank_attempt(evaluation: Evaluation, first: Evaluation | None = None) -> tuple[int, bool, int]:
    """Return the unmet criteria as a sort key. A rare class does not justify many more unresolved boxes than
    `first`."""
    loses_resolved = first and first.problem.is_by_layer and first.resolved - evaluation.resolved >= MAX_UNRESOLVED
    return _get_bpr_deficit(evaluation), bool(loses_resolved), len(evaluation.starved)


def _enforce_order(plain: Evaluation, strides: Tensor, quantize: Callable[[Tensor], Tensor] | None) -> Evaluation:
    """Return the plain fit in an order that every trainer builds as written, unless that makes it fail."""
    ordered = finalize_anchors(sort_by_area(plain.anchors.flatten(0, 1)), strides, plain.problem.input_size)
    layers = assign_to_layers(ordered, strides)
    candidate = Evaluation(plain.problem, quantize(layers) if quantize else layers)
    return plain if plain.should_replace(candidate, force=False) else candidate


def _round_for_export(exact: Evaluation, strides: Tensor) -> Evaluation:
    """Round to the fewest decimals that cost almost nothing: integers would degrade anchors of 2 to 4 px."""
    for decimals in range(MAX_DECIMALS + 1):
        rounded = Evaluation(exact.problem, exact.anchors.round(decimals=decimals))
        is_close = rounded.value >= exact.value - MAX_ROUNDING_LOSS and rounded.bpr >= exact.bpr - 1e-5
        is_valid = not rounded.has_placeholders and all(
            is_reversed(rounded.anchors, strides) <= is_reversed(exact.anchors, strides)
            for is_reversed in (is_order_reversed, is_reversed_in_grid_units)
        )
        if is_close and is_valid and not exact.should_replace(rounded, force=False):
            break
    return rounded
