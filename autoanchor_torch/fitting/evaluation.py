"""The criteria by which anchors pass or fail, and by which one set replaces another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.layers import are_placeholders, get_min_resolved_sides
from ..ops.metrics import MAX_DECODED_RATIO, MIN_SIDE
from ..ops.scoring import AnchorScores, compute_scores, count_matches, iterate_matches
from .objective import RECALL_WEIGHT
from .problem import FitProblem

MIN_CLASS_BOXES = 10
MIN_RESOLVED = 0.99
"""The resolved fraction that a default refit aims for."""
MAX_UNRESOLVED = 0.05
"""A smaller fraction of unresolved boxes is neither reported nor traded against a class."""
MAX_TRAINING_BPR_LOSS = 0.002

_RESOLVED_TOLERANCE = 0.005  # up to this difference in `resolved_deficit`, the objective decides
_MAX_COUNTED_CLASS = 1 << 20
_MAX_NAMED_CLASSES = 3

ClassCounts = dict[int, tuple[int, int]]
"""The matched and total boxes of some classes."""


class _Matches(NamedTuple):
    counts: Tensor  # (N,) the number of anchors that match each box
    resolved: float


@dataclass(frozen=True, eq=False)
class Evaluation:
    """How `anchors` (layers, per layer, 2) in pixels perform on `problem`. Each metric is computed on first access."""

    problem: FitProblem
    anchors: Tensor

    @cached_property
    def _matches(self) -> _Matches:
        """Both are computed in one pass, which is most of the time on a large dataset."""
        wh = self.problem.boxes.wh
        counts = wh.new_empty(len(wh))
        min_sides = get_min_resolved_sides(self.problem.strides)
        resolved_count = trained_count = 0
        for block, sides, scores in iterate_matches(wh, self.anchors, self.problem.ratio_rule):
            layer_counts = scores.sign_().sum(1)
            torch.sum(layer_counts, 0, out=counts[block])
            short_sides = torch.minimum(*sides)
            is_resolved = _reduce_layers(layer_counts, short_sides, min_sides).sign_()
            is_trained = short_sides.gt_(MIN_SIDE)
            trained_count += int(is_trained.sum())
            resolved_count += int(is_resolved.mul_(is_trained).sum())
        return _Matches(counts, resolved_count / trained_count if trained_count else 1.0)

    @property
    def match_counts(self) -> Tensor:
        """(N,) the number of anchors that match each box."""
        return self._matches.counts

    @property
    def resolved(self) -> float:
        """The fraction of the boxes with both sides over 2 px that match on a layer that resolves them."""
        return self._matches.resolved

    @property
    def resolved_deficit(self) -> float:
        """How far `resolved` is below `MIN_RESOLVED`. Only the default objective has that target."""
        return max(0.0, MIN_RESOLVED - self.resolved) if self.problem.is_by_layer else 0.0

    @cached_property
    def unmatched(self) -> Tensor:
        """Indices of the boxes that no anchor matches."""
        return torch.from_numpy((self.match_counts.numpy() == 0).nonzero()[0])  # several times faster than torch

    @property
    def bpr(self) -> float:
        return (len(self.match_counts) - len(self.unmatched)) / len(self.match_counts)

    @cached_property
    def scores(self) -> AnchorScores:
        """The unweighted ratio scores of all layers together."""
        return compute_scores(self.problem.boxes.wh, self.anchors.flatten(0, 1), self.problem.ratio_rule)

    @cached_property
    def weighted_scores(self) -> AnchorScores:
        """The scores under the problem's metric, weights and resize factors."""
        problem = self.problem
        if problem.rule.is_ratio and problem.weights is None and problem.factors == [1]:
            return self.scores
        anchors = self.anchors.flatten(0, 1)
        return compute_scores(problem.boxes.wh, anchors, problem.rule, problem.weights, problem.factors)

    @cached_property
    def low_recall_classes(self) -> ClassCounts:
        """The classes of at least `MIN_CLASS_BOXES` boxes of which more than half are unmatched."""
        if 2 * len(self.unmatched) <= MIN_CLASS_BOXES:
            return {}
        classes, index = index_classes(self.problem.boxes.cls)
        totals = index.bincount()
        misses = index[self.unmatched].bincount(minlength=len(classes))
        has_low_recall = (totals >= MIN_CLASS_BOXES) & (2 * misses > totals)
        columns = (column[has_low_recall].tolist() for column in (classes, totals - misses, totals))
        return {label: (matched, total) for label, matched, total in zip(*columns)}

    @cached_property
    def training_bpr(self) -> float:
        """The fraction of the augmented targets that some anchor matches, or 0 if the filter keeps none."""
        targets = self.problem.targets
        counts = count_matches(targets.get_sizes(-1, targets.kept), self.anchors, self.problem.ratio_rule)
        return int(counts.count_nonzero()) / max(1, len(counts))

    @cached_property
    def value(self) -> float:
        """The objective value at the default recall weight, without the histogram's approximation."""
        problem = self.problem
        if not problem.is_by_layer:
            return float(self.weighted_scores.get_value(problem.rule))
        wh, weights = problem.training_sizes
        total = 0.0
        for factor in problem.factors:
            for block, sides, scores in iterate_matches(wh * factor, self.anchors, problem.rule):
                best = _reduce_layers(scores.amax(1), torch.minimum(*sides), problem.layer_minimums.box_sides)
                total += float(best.add(best.sign(), alpha=RECALL_WEIGHT).mul_(weights[block]).sum())
        return total / float(weights.sum()) / len(problem.factors)

    @cached_property
    def has_placeholders(self) -> bool:
        return are_placeholders(self.anchors)

    @cached_property
    def failure(self) -> str | None:
        """Why the anchors need a refit, or None if they pass."""
        if self.has_placeholders:
            return "Anchors are placeholders"
        if self.bpr <= self.problem.min_bpr:
            return "Anchors are a poor fit to dataset"
        if self.low_recall_classes:
            return f"Anchors are a poor fit to {self._describe_low_recall_classes()}"
        return None

    def list_unmet_criteria(self) -> list[str]:
        """Return a message for each criterion that these refitted anchors do not meet."""
        problem = self.problem
        messages = []
        if self.bpr <= problem.min_bpr:
            cause = problem.explain_unreachable_bpr() or "More anchors would match more labels"
            messages.append(f"BPR is {self.bpr:.4f}, still not above {problem.min_bpr:g}. {cause}")
        if self.low_recall_classes:
            messages.append(
                f"could not cover {self._describe_low_recall_classes()}: there are too few anchors to do so and keep "
                f"BPR, or a side is under {MIN_SIDE / problem.rule.thr:.2g} px. More anchors or a larger image size "
                "may help"
            )
        if problem.is_by_layer and self.resolved < 1 - MAX_UNRESOLVED:
            messages.append(
                f"only {self.resolved:.0%} of the labels over {MIN_SIDE:g} px match on the finest layer or on a stride "
                "up to their short side, because BPR has priority. More anchors or a lower --min-bpr (min_bpr) would "
                "raise that"
            )
        if problem.is_by_layer and (undecodable_count := self._count_undecodable()):
            messages.append(
                f"{undecodable_count:,} labels are at least {MAX_DECODED_RATIO:g} times as wide or as high as each "
                "anchor, so the head cannot decode them. More anchors or a lower --min-bpr (min_bpr) would fix that"
            )
        return messages

    def fixes_failure_of(self, other: Evaluation) -> bool:
        """Return whether `other` fails the check, and these anchors pass it or come closer."""
        if other.has_placeholders:
            return True
        if not other.failure or not self.failure:
            return bool(other.failure)
        if other.bpr <= self.problem.min_bpr and self.bpr > other.bpr:
            return True
        return len(self.low_recall_classes) < len(other.low_recall_classes) and self.bpr >= other.bpr

    def should_replace(self, current: Evaluation, force: bool) -> bool:
        """Return whether these anchors fix a failure of `current` or, with `force`, fit better and add no failure."""
        if self.fixes_failure_of(current):
            return True
        adds_failure = (self.failure and not current.failure) or current.bpr > self.problem.min_bpr >= self.bpr
        if not force or adds_failure or not self._fits_better_than(current):
            return False
        is_guarded = self.problem.is_by_layer and not current.failure
        return not is_guarded or self.training_bpr >= current.training_bpr - MAX_TRAINING_BPR_LOSS

    def has_recall_of(self, other: Evaluation) -> bool:
        return self.bpr >= other.bpr and self.resolved >= other.resolved and self.training_bpr >= other.training_bpr

    def _fits_better_than(self, other: Evaluation) -> bool:
        # For sparse labels `value` also counts unresolved matches, so a strict retry usually lowers it.
        reduction = other.resolved_deficit - self.resolved_deficit
        return reduction > 0 if abs(reduction) > _RESOLVED_TOLERANCE else self.value > other.value

    def _count_undecodable(self) -> int:
        limits = self.anchors.flatten(0, 1) * MAX_DECODED_RATIO
        if (limits > self.problem.max_label).all(1).any():
            return 0
        wh = self.problem.boxes.wh
        for width, height in limits.tolist():
            wh = wh[(wh[:, 0] >= width) | (wh[:, 1] >= height)]
        return len(wh)

    def _describe_low_recall_classes(self) -> str:
        names = self.problem.boxes.names
        return join_classes(
            [
                f"class {names.get(label, label)} ({matched} of {total} boxes matched)"
                for label, (matched, total) in self.low_recall_classes.items()
            ]
        )


def _reduce_layers(values: Tensor, short_sides: Tensor, min_sides: Tensor) -> Tensor:
    """Return the maximum (B,) of `values` (layers, B) where `short_sides` (B,) reach `min_sides` (layers,)."""
    return (short_sides - min_sides.unsqueeze(1)).ge_(0).mul_(values).amax(0)


def join_classes(descriptions: Sequence[str]) -> str:
    """Join the first few `descriptions`, and count the others."""
    text = ", ".join(descriptions[:_MAX_NAMED_CLASSES])
    if len(descriptions) > _MAX_NAMED_CLASSES:
        text += f" and {len(descriptions) - _MAX_NAMED_CLASSES:,} more"
    return text


def index_classes(cls: Tensor) -> tuple[Tensor, Tensor]:
    """Return ascending classes, some of which may have no box, and each box's index (N,) among them."""
    # Counting is ten times faster than sorting, but needs small values.
    minimum, maximum = cls.aminmax()
    if minimum >= 0 and maximum < _MAX_COUNTED_CLASS:
        return torch.arange(int(maximum) + 1, device=cls.device), cls
    return torch.unique(cls, return_inverse=True)
