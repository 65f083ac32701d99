"""Anchors that the labels do not need. Only the weak prior constrains them, so they would vary with the seed."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..ops.layers import get_min_resolved_sides
from ..ops.metrics import MatchRule
from ..ops.objective import SlotConstraints
from .objective import WeightedSizes, remove_prior

# Fractions of the sizes' weight. The loss trains every anchor that matches, so one that is never the best may be used.
_MAX_UNUSED_MATCHES = 0.04
_MAX_UNUSED_BEST_MATCHES = 0.001


def get_trained_sizes(sizes: WeightedSizes, factors: list[float]) -> WeightedSizes:
    """Return those of the objective's `sizes` that training has, under the resize `factors` of multi-scale training."""
    wh, weights = remove_prior(sizes)
    if factors == [1]:
        return WeightedSizes(wh, weights)
    # The extreme factors decide which anchors have a match.
    return WeightedSizes(torch.cat([wh * factors[0], wh, wh * factors[-1]]), weights.repeat(3))


def reset_unused_anchors(
    anchors: Tensor, sizes: WeightedSizes, rule: MatchRule, strides: Tensor, constraints: SlotConstraints
) -> Tensor:
    """Replace each unused one of `anchors` (n, 2) with a fixed square, unless one of `sizes` would lose its match.

    The squares are evenly spaced on a log scale, from the finest of `strides` (layers,) to half the largest input.
    """
    is_unused = find_unused_anchors(anchors, sizes, rule)
    if not is_unused.any():
        return anchors
    exponents = math.log2(strides.min()), math.log2(constraints.max_sides.max() / 2)
    sides = torch.logspace(*exponents, len(anchors), base=2, dtype=anchors.dtype, device=anchors.device)
    defaults = sides.clamp(constraints.min_sides, constraints.max_sides).T

    # Only the few sizes that an unused anchor matches can lose their match.
    affected = sizes.wh[rule.similarity(sizes.wh.T, anchors[is_unused].T).amax(0) > rule.cutoff].T
    min_box_sides = get_min_resolved_sides(strides.sort().values).repeat_interleave(len(anchors) // len(strides))
    is_resolving = affected.amin(0) >= min_box_sides.unsqueeze(1)
    matched_before = rule.similarity(affected, anchors.T) > rule.cutoff
    while True:
        result = torch.where(is_unused.unsqueeze(1), defaults, anchors)
        matched = rule.similarity(affected, result.T) > rule.cutoff
        is_lost = ~matched.any(0) | ((matched_before & is_resolving).any(0) & ~(matched & is_resolving).any(0))
        is_needed = matched_before[:, is_lost].any(1) & is_unused
        if not is_needed.any():
            return result
        is_unused &= ~is_needed


def find_unused_anchors(anchors: Tensor, sizes: WeightedSizes, rule: MatchRule) -> Tensor:
    """Return a mask (n,) of the `anchors` (n, 2) that match under 4% of `sizes`, and are best for under 0.1%."""
    scores = torch.threshold_(rule.similarity(sizes.wh.T.contiguous(), anchors.T), rule.cutoff, 0)
    matched_weights = scores.sign().mul_(sizes.weights)
    best_weights = scores.eq_(scores.amax(0)).mul_(matched_weights)
    total = sizes.weights.sum()
    is_rarely_matched = matched_weights.sum(1) < _MAX_UNUSED_MATCHES * total
    return is_rarely_matched & (best_weights.sum(1) < _MAX_UNUSED_BEST_MATCHES * total)
