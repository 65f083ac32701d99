"""k-means on log sizes, for many sets of anchors at once.

The ratio score is exp(-d) for the Chebyshev distance d between log sizes, and IoU is close to exp(-d) for the Manhattan
distance. A cluster's best center therefore minimizes a sum of distances, not of squares, and each step is one of
iteratively reweighted least squares (Weiszfeld's algorithm) with momentum.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .objective import Objective

_SMOOTHING = 0.025  # log units; keeps a bin that coincides with an anchor from pinning it
_STEP_SIZE, _MOMENTUM, _DAMPING = 1.6, 0.5, 2.0
_MANHATTAN_STEP_SIZE = 3.0
_MAX_DISTANCE = 2.0  # log units; a bin's distance before any anchor is seeded


def seed_population(objective: Objective, n: int, uniform: Tensor) -> Tensor:
    """k-means++: draw sets (2, P, n) of bins, each by its weight and its distance from those drawn before.

    `uniform` (P, M) contains random numbers in (0, 1). The draws are an exponential race, since `multinomial`
    synchronizes with the host.
    """
    pairwise = (objective.points.unsqueeze(1) - objective.points.unsqueeze(2)).abs_().amax(0).add_(1e-9)
    rates = objective.weight / uniform.log().neg_()
    distances, chosen = torch.full_like(rates, _MAX_DISTANCE), []
    for slot in reversed(range(n)):  # coarse layers first, since they have the fewest bins to choose from
        if objective.penalty is None:
            chosen.append((rates * distances).argmax(1))
            distances.clamp_max_(pairwise.index_select(0, chosen[-1]))
        else:
            chosen.append((rates * distances).div_(objective.penalty[slot].exp()).argmax(1))
            distances.clamp_max_(pairwise.index_select(0, chosen[-1]).add_(objective.penalty[slot]))
    return objective.project(objective.points[:, torch.stack(chosen, 1)])


def update_centers(objective: Objective, population: Tensor, step_count: int, blur: float) -> Tensor:
    """Move each anchor of `population` (2, P, n) towards the center of its nearest bins. One with no bins stays.

    The objective's step at the threshold is spread over `blur` times the threshold's distance on either side.
    """
    is_ratio, threshold = objective.rule.is_ratio, objective.max_distance
    points, centers = objective.points[:, None, None], population.unsqueeze(-1).clone()
    smoothing = objective.spread + _SMOOTHING
    step_size: Tensor | float = _MANHATTAN_STEP_SIZE
    if is_ratio:
        width = blur * min(threshold, _MAX_DISTANCE)
        step_height = torch.add(objective.match_weight, objective.score_weight, alpha=1 / objective.rule.thr)
        step_height /= -(width**2)
    for step in range(step_count):
        offsets = points - centers
        lengths = offsets.abs()
        distances = objective.apply_penalty(torch.maximum(*lengths) if is_ratio else torch.add(*lengths))
        nearest = distances.amin(1, keepdim=True)
        if not is_ratio:
            gradient = objective.weight / nearest.exp()
            weights = torch.div(distances.eq_(nearest).mul_(gradient), lengths.add_(smoothing), out=lengths)
        else:
            if step % 2 == 0:  # the derivative of a bin's value changes slowly
                at_threshold = (nearest - threshold).abs_().sub_(width).clamp_max_(0).mul_(step_height)
                gradient = torch.addcdiv(at_threshold, objective.score_weight, nearest.exp())
            if step == 0:  # bins at the threshold add curvature, at which long steps would oscillate
                curvature = at_threshold.sum(-1, keepdim=True) / gradient.sum(-1, keepdim=True).add_(1e-20)
                step_size = curvature.mul_(_DAMPING / _STEP_SIZE).add_(1 / _STEP_SIZE).reciprocal_()
            # A bin acts only on its nearest anchor, and only on the axis that sets their distance.
            weights = lengths.eq_(nearest).mul_(gradient / (nearest + smoothing))
        shift = offsets.mul_(weights).sum(-1, keepdim=True).div_(weights.sum(-1, keepdim=True).add_(1e-20))
        if step == step_count - 1:  # no momentum, so that an anchor settles on a tight cluster
            velocity = shift
        else:
            velocity = shift.mul_(step_size).add_(velocity, alpha=_MOMENTUM) if step else shift.mul_(step_size)
        objective.clamp_options(centers.add_(velocity))
    return objective.project(centers.squeeze(-1)) if objective.is_constrained else centers.squeeze(-1)
