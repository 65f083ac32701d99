"""The criteria by which anchors pass or fail, and by which one set replaces another."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from .._constants import MIN_BPR
from ..datasets.boxes import Boxes
from ..ops.device import CPU, upload_boxes
from ..ops.histogram import MIN_BOX_SIDE, Bins, BinTree, build_histogram
from ..ops.layers import are_placeholders, get_min_resolved_sides
from ..ops.metrics import (
    MAX_DECODED_RATIO,
    MIN_SIDE,
    MatchRule,
    class_balanced_weights,
    compute_ratio,
    small_object_weights,
)
from ..ops.scoring import AnchorScores, compute_scores, count_matches, iterate_matches
from ..ops.validation import ArrayLike, Scales, as_scale_factors, as_weights, check_fraction
from .augmentation import Targets, sample_targets
from .hyperparameters import Hyp
from .objective import LABEL_BINS, LABEL_WEIGHT, RECALL_WEIGHT, WeightedSizes, build_training_sizes, scale_labels

MIN_CLASS_BOXES = 10
MAX_UNRESOLVED = 0.05
"""A smaller fraction of unresolved boxes is neither reported nor traded against a class."""
MAX_TRAINING_BPR_LOSS = 0.002

_MAX_COUNTED_CLASS = 1 << 20

ClassCounts = dict[int, tuple[int, int]]
"""The matched and total boxes of some classes."""


@dataclass(frozen=True, eq=False)
class FitProblem:
    """Labels, and what anchors should achieve on them. All tensors are on the CPU: only the search gains from CUDA.

    Attributes:
        boxes: The labels, at least one.
        strides: (layers,) pixels, or None if the model has none.
        rule: The metric that a refit maximizes, and the threshold of every metric.
        hyp: The trainer's augmentation.
        min_bpr: The BPR that anchors must exceed.
        plain: Fit the labels as they are, without strides, and assign the anchors to layers by area.
        weights: One for each box, or for each row of the plain sizes that `boxes` was made from, or the name
            "small" or "balanced".
        scales: The resize factors of multi-scale training.
    """

    boxes: Boxes
    strides: Tensor | None
    rule: MatchRule
    hyp: Hyp = field(default_factory=Hyp)
    min_bpr: float = MIN_BPR
    plain: bool = False
    weights: ArrayLike | str | None = None
    scales: Scales | None = None
    _label_bins: list[Bins] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        check_fraction(self.min_bpr, "min_bpr")
        _ = self.box_weights, self.factors  # raises for an invalid argument even if no refit follows

    @cached_property
    def box_weights(self) -> Tensor | None:
        return select_weights(self.weights, self.boxes)

    @cached_property
    def factors(self) -> list[float]:
        return as_scale_factors(self.scales)

    @property
    def ratio_rule(self) -> MatchRule:
        """Anchors pass or fail by yolov5's rule on the unweighted labels, whatever a refit maximizes."""
        return MatchRule(compute_ratio, self.rule.thr)

    @cached_property
    def is_by_layer(self) -> bool:
        """Whether a refit uses the default objective, which needs layers of different strides."""
        return self.rule.is_ratio and not self.plain and self.strides is not None and len(self.strides.unique()) > 1

    @cached_property
    def short_sides(self) -> Tensor:
        return torch.minimum(*self.boxes.wh.unbind(1))

    @cached_property
    def max_label(self) -> Tensor:
        """(2,) the largest width and the largest height."""
        return torch.stack([side.max() for side in self.boxes.wh.unbind(1)])

    @cached_property
    def input_size(self) -> Tensor:
        """(2,) pixels. Plain sizes may exceed the default input size."""
        return self.max_label.new_tensor(self.boxes.input_size).maximum(self.max_label)

    @property
    def min_anchor_side(self) -> float:
        """Pixels. The floor of 2 px is yolov5's, and detectors with another metric have none."""
        return MIN_SIDE if self.rule.is_ratio or self.plain else MIN_BOX_SIDE

    @cached_property
    def unmatchable_count(self) -> int:
        """The number of boxes that no anchor of at least 2 px matches."""
        return int((self.short_sides <= MIN_SIDE / self.rule.thr).count_nonzero())

    @property
    def max_bpr(self) -> float:
        return 1 - self.unmatchable_count / len(self.boxes)

    @cached_property
    def targets(self) -> Targets:
        return sample_targets(self.boxes, self.hyp)

    def bin_labels(self, device: torch.device, weights: Tensor | None = None) -> Bins:
        """Merge the labels into bins on the CPU, accumulating them on `device`. `weights` (N,) replace the
        problem's."""
        if weights is None and self._label_bins:
            return self._label_bins[0]
        wh = upload_boxes(self.boxes.wh, device)
        bins = BinTree(build_histogram(wh, self.box_weights if weights is None else weights).cpu()).cut(LABEL_BINS)
        if weights is None:
            self._label_bins.append(bins)
        return bins

    def build_sizes(self, labels: Bins, label_weight: float = LABEL_WEIGHT) -> WeightedSizes:
        """Return the sizes that the default objective fits."""
        assert self.strides is not None
        return build_training_sizes(labels, self.input_size, float(self.strides.min()), self.hyp, label_weight)

    @cached_property
    def training_sizes(self) -> WeightedSizes:
        return self.build_sizes(self.bin_labels(CPU))

    def explain_unreachable_bpr(self) -> str | None:
        """Return why no refit can exceed `min_bpr`, or None if one may."""
        if self.max_bpr > self.min_bpr:
            return None
        if not self.unmatchable_count:
            return f"No anchors can pass, since BPR cannot exceed {self.min_bpr:g}"
        return (
            f"No anchors of at least {MIN_SIDE:g} px can pass, since {self.unmatchable_count:,} of {len(self.boxes):,} "
            f"labels have a side of {MIN_SIDE / self.rule.thr:.2g} px or less. Smaller anchors would not help, as the "
            f"trainer drops boxes of {MIN_SIDE:g} px or less: use a larger image size, or remove those labels"
        )


@dataclass(frozen=True, eq=False)
class Evaluation:
    """How `anchors` (layers, per layer, 2) in pixels perform on `problem`. Each metric is computed on first access."""

    problem: FitProblem
    anchors: Tensor
    strides: Tensor | None = None
    """(layers,) if they are not the problem's."""

    @cached_property
    def match_counts(self) -> Tensor:
        """(N,) the number of anchors that match each box."""
        return count_matches(self.problem.boxes.wh, self.anchors, self.problem.ratio_rule)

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
    def starved(self) -> ClassCounts:
        """The classes of at least `MIN_CLASS_BOXES` boxes of which more than half are unmatched."""
        if 2 * len(self.unmatched) <= MIN_CLASS_BOXES:
            return {}
        classes, index = index_classes(self.problem.boxes.cls)
        totals, misses = index.bincount(), index[self.unmatched].bincount(minlength=len(classes))
        is_starved = (totals >= MIN_CLASS_BOXES) & (2 * misses > totals)
        columns = (column[is_starved].tolist() for column in (classes, totals - misses, totals))
        return {label: (matched, total) for label, matched, total in zip(*columns)}

    @cached_property
    def resolved(self) -> float:
        """The fraction of the boxes with both sides over 2 px that match on a layer that resolves them."""
        resolved_count = box_count = 0
        counts = self.problem.boxes.wh.new_empty(len(self.problem.boxes))
        for block, sides, scores in iterate_matches(self.problem.boxes.wh, self.anchors, self.problem.ratio_rule):
            is_trained = sides.amin(0).gt_(MIN_SIDE)
            box_count += int(is_trained.sum())
            resolved_count += int(self._get_resolved_scores(sides, scores).sign_().mul_(is_trained).sum())
            torch.sum(scores.sign_().flatten(0, 1), 0, out=counts[block])
        vars(self).setdefault("match_counts", counts)  # saves that property a pass over the boxes
        return resolved_count / box_count if box_count else 1.0

    @cached_property
    def training_bpr(self) -> float:
        """The fraction of the augmented targets that some anchor matches, or 0 if the filter keeps none."""
        targets = self.problem.targets
        counts = count_matches(targets.get_sizes(-1, targets.kept), self.anchors, self.problem.ratio_rule)
        return int(counts.count_nonzero()) / max(1, len(counts))

    @cached_property
    def scaled_miss_rate(self) -> float:
        """The fraction of the labels that no anchor matches, over the scales at which the trainer keeps them."""
        problem = self.problem
        wh, weights = scale_labels(problem.bin_labels(CPU), problem.input_size, problem.hyp)
        return float((count_matches(wh, self.anchors, problem.ratio_rule).eq_(0) * weights).sum())

    @cached_property
    def value(self) -> float:
        """The objective value at the default recall weight, without the histogram's approximation."""
        problem = self.problem
        wh, weights = problem.boxes.wh, problem.box_weights
        if not problem.is_by_layer:
            if problem.rule.is_ratio and weights is None and problem.scales is None:
                return float(self.scores.get_value(problem.rule))
            scores = compute_scores(wh, self.anchors.flatten(0, 1), problem.rule, weights, problem.factors)
            return float(scores.get_value(problem.rule))
        (wh, weights), total = problem.training_sizes, 0.0
        for factor in problem.factors:
            for block, sides, pair_scores in iterate_matches(wh * factor, self.anchors, problem.rule):
                best = self._get_resolved_scores(sides, pair_scores)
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
        return f"Anchors are a poor fit to {self._describe_starved()}" if self.starved else None

    def list_shortfalls(self) -> list[str]:
        """Return a message for each criterion that these refitted anchors do not meet."""
        problem, messages = self.problem, []
        if self.bpr <= problem.min_bpr:
            cause = problem.explain_unreachable_bpr() or "More anchors would match more labels"
            messages.append(f"BPR is {self.bpr:.4f}, still not above {problem.min_bpr:g}. {cause}")
        if self.starved:
            messages.append(
                f"could not cover {self._describe_starved()}: there are too few anchors to do so and keep BPR, or a "
                f"side is under {MIN_SIDE / problem.rule.thr:.2g} px. More anchors or a larger image size may help"
            )
        if problem.is_by_layer and self.resolved < 1 - MAX_UNRESOLVED:
            messages.append(
                f"only {self.resolved:.0%} of the labels match on a layer whose stride suits their size, because BPR "
                "has priority. More anchors, a finer layer or a lower --min-bpr (min_bpr) would raise that"
            )
        if problem.is_by_layer and (undecodable_count := self._count_undecodable()):
            messages.append(
                f"{undecodable_count:,} labels are at least {MAX_DECODED_RATIO:g} times as wide or as high as each "
                "anchor, so the head cannot decode them. More anchors or a lower --min-bpr (min_bpr) would fix that"
            )
        return messages

    def should_replace(self, current: Evaluation, force: bool) -> bool:
        """Return whether these anchors fix a failure of `current` or, with `force`, fit better."""
        min_bpr = self.problem.min_bpr
        if current.has_placeholders:
            return True
        if bool(current.failure) != bool(self.failure):
            return not self.failure
        if current.bpr > min_bpr >= self.bpr:
            return False
        raises_bpr = current.bpr <= min_bpr and self.bpr > current.bpr
        if raises_bpr or (len(self.starved) < len(current.starved) and self.bpr >= current.bpr):
            return True
        if not (force and self.value > current.value):
            return False
        is_guarded = self.problem.is_by_layer and not current.failure
        return not is_guarded or self.training_bpr >= current.training_bpr - MAX_TRAINING_BPR_LOSS

    def _get_resolved_scores(self, sides: Tensor, scores: Tensor) -> Tensor:
        """Reduce `scores` (layers, per layer, B) to the best (B,) on the layers that resolve the boxes `sides`."""
        best, strides = scores.amax(1), self.problem.strides if self.strides is None else self.strides
        if strides is not None:
            best *= (sides.amin(0) - get_min_resolved_sides(strides).unsqueeze(1)).ge_(0)
        return best.amax(0)

    def _count_undecodable(self) -> int:
        limits = self.anchors.flatten(0, 1) * MAX_DECODED_RATIO
        if (limits > self.problem.max_label).all(1).any():
            return 0
        wh = self.problem.boxes.wh
        for width, height in limits.tolist():
            wh = wh[(wh[:, 0] >= width) | (wh[:, 1] >= height)]
        return len(wh)

    def _describe_starved(self) -> str:
        return ", ".join(
            f"class {self.problem.boxes.names.get(label, label)} ({matched} of {total} boxes matched)"
            for label, (matched, total) in self.starved.items()
        )


def select_weights(weights: ArrayLike | str | None, boxes: Boxes) -> Tensor | None:
    """Validate `weights`, and return those (N,) of `boxes` on the CPU, without the rows that were skipped as
    invalid."""
    if weights is None:
        return None
    if isinstance(weights, str):
        if weights not in ("small", "balanced"):
            raise ValueError(f"weights must be 'small', 'balanced' or one number for each box, got {weights!r}")
        named = small_object_weights(boxes.wh) if weights == "small" else class_balanced_weights(boxes.cls)
        return as_weights(named, len(boxes))
    validated = as_weights(weights, boxes.input_row_count or len(boxes))
    assert validated is not None
    return validated.cpu()[boxes.row - 1] if boxes.input_row_count else validated.cpu()


def index_classes(cls: Tensor) -> tuple[Tensor, Tensor]:
    """Return ascending classes, some of which may have no box, and each box's index (N,) among them."""
    # Counting is ten times faster than sorting, but needs small values.
    minimum, maximum = cls.aminmax()
    if minimum >= 0 and maximum < _MAX_COUNTED_CLASS:
        return torch.arange(int(maximum) + 1), cls
    return torch.unique(cls, return_inverse=True)
