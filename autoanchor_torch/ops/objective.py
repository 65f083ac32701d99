"""The function that the search maximizes, on one cut of the histogram.

The search works on natural logarithms of pixels. A population has shape (2, P, n): the log widths and log heights of P
sets of n anchors. An anchor's index in its set is its slot.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .histogram import Bins
from .metrics import MIN_SIDE, MatchRule

THRESHOLD_MARGIN = 1e-3
"""Log units. A box this close to the threshold counts as unmatched, since trainers round anchors to half precision."""

UNREACHABLE = 50.0
"""A distance at which a bin adds nothing to the objective."""

_RAMP_SPREADS = 5.0  # the width over which a bin goes from matched to unmatched
_MIN_RAMP_WIDTH = 4e-4  # log units, for a bin of one size


class SlotConstraints(NamedTuple):
    """Limits in pixels for each of n slots, which are in order of stride."""

    min_sides: Tensor  # (2, n) of the anchor
    max_sides: Tensor  # (2, n)
    stride_limit: Tensor
    """(n,) For the ratio metric, the short side that a box needs for its match to count. Other metrics assign every
    box to its best anchor, so there it is the minimum long side of the anchor."""


class Objective:
    """Fitness + `recall_weight` * BPR for the ratio metric, and the mean best score for any other.

    A distance is -log(score) for the ratio metric, which is the Chebyshev distance of log sizes, and else 1 - score.
    """

    def __init__(self, bins: Bins, rule: MatchRule, recall_weight: float, constraints: SlotConstraints | None) -> None:
        self.rule, self.sides, self.points, self.spread = rule, bins.sides, bins.sides.log(), bins.spread
        self.max_distance = math.log(rule.thr) - THRESHOLD_MARGIN
        if rule.is_ratio:
            self.score_weight, self.match_weight = bins.fitness_weight, bins.weight * recall_weight
            self.weight = self.score_weight + self.match_weight
            # A bin's boxes cross the threshold one by one. With a step, the search would overfit the cut.
            self._slope = (bins.spread * -_RAMP_SPREADS).clamp_max_(-_MIN_RAMP_WIDTH).reciprocal_()
            self._intercept = torch.rsub(self._slope, 0.5, alpha=self.max_distance)
        else:
            self.weight = self.score_weight = bins.weight
        self.is_constrained = constraints is not None
        self.penalty: Tensor | None = None
        """(n, M) `UNREACHABLE` where a slot's matches do not count for a bin, and 0 elsewhere."""
        self._min_long_side: Tensor | None = None
        if constraints is None:
            self._upper = self.points.amax(1).view(2, 1, 1, 1).clamp_min_(math.log(MIN_SIDE))
            self._lower = torch.full_like(self._upper, math.log(MIN_SIDE))
        else:
            self._lower, self._upper = (sides.log()[:, None, :, None] for sides in constraints[:2])
            if rule.is_ratio:
                short_sides = bins.sides.amin(0) / bins.spread.exp()
                self.penalty = (constraints.stride_limit.unsqueeze(1) - short_sides).gt_(0).mul_(UNREACHABLE)
            else:
                self._min_long_side = constraints.stride_limit.log()

    def compute_distances(self, anchors: Tensor) -> Tensor:
        """Return the distances (..., M) from `anchors` (2, ...) to each bin, whatever their slots."""
        if not self.rule.is_ratio:
            return self.rule.similarity(self.sides, anchors.exp()).neg_().add_(1)
        width, height = (self.points.view(2, *[1] * (anchors.ndim - 1), -1) - anchors.unsqueeze(-1)).abs_()
        return width.clamp_min_(height)

    def apply_penalty(self, distances: Tensor) -> Tensor:
        """Add `penalty` to `distances` (P, n, ..., M) in place."""
        if self.penalty is None:
            return distances
        return distances.add_(self.penalty.view(len(self.penalty), *[1] * (distances.ndim - 3), -1))

    def compute_nearest(self, population: Tensor) -> Tensor:
        """Return each bin's distance (P, M) from the nearest anchor of each set."""
        return self.apply_penalty(self.compute_distances(population)).amin(1)

    def compute_bin_values(self, nearest: Tensor) -> Tensor:
        """Return what each bin adds to the objective at the distances `nearest` (..., M)."""
        if not self.rule.is_ratio:
            return torch.addcmul(self.weight, nearest, self.weight, value=-1)
        matched = torch.addcmul(self._intercept, nearest, self._slope).clamp_(0, 1)
        values = nearest.exp()
        return torch.addcdiv(self.match_weight, self.score_weight, values, out=values).mul_(matched)

    def clamp_options(self, options: Tensor) -> Tensor:
        """Clamp `options` (2, P, n, K) in place to the limits of their slots."""
        if self._min_long_side is not None:
            options += (self._min_long_side.unsqueeze(-1) - options.amax(0)).clamp_min_(0)
        return options.clamp_(self._lower, self._upper)

    def project(self, population: Tensor) -> Tensor:
        """Sort each set into its slots by the side that the strides limit, and clamp it. May modify `population`."""
        if self.is_constrained:
            order = (population.amin(0) if self.rule.is_ratio else population.amax(0)).argsort(stable=True)
            population = population.gather(2, order.expand_as(population))
        return self.clamp_options(population.unsqueeze(-1)).squeeze(-1)

    def __call__(self, population: Tensor) -> Tensor:
        """Return the objective value (P,) of each set."""
        return self.compute_bin_values(self.compute_nearest(population)).sum(-1)
