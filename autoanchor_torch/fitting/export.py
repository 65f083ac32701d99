"""Anchors as a file or a trainer needs them: rounded, distinct, and in an order that trainers do not reverse."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ..ops.layers import is_order_reversed, is_reversed_in_grid_units, sort_by_area
from ..ops.metrics import MIN_SIDE
from .evaluation import Evaluation

MAX_DECIMALS = 3
MAX_ROUNDING_LOSS = 2e-4
"""How much of the objective value rounding for a file may cost."""

_DUPLICATE_GROWTH = 1.1
_ORDER_MARGIN = 1.03  # in area
_MIN_INTEGER_SIDE = 32  # pixels; shorter sides keep one decimal


def finalize_anchors(anchors: Tensor, strides: Tensor, max_size: Tensor) -> Tensor:
    """Sort and round the search's `anchors` (n, 2), and enforce the order that trainers check when they build a model.

    v6.0 and v6.1 reverse the layers unless the last anchor is larger than the first in grid units, and later trainers
    unless the last layer's mean area is larger than the first's. The prior nearly always satisfies both.
    """
    layers = sort_by_area(_separate_duplicates(_round_sides(anchors), max_size).view(len(strides), -1, 2))
    first, last = layers[0, 0], layers[-1, -1]
    area_ratio = float(strides.max() / strides.min()) ** 2 * _ORDER_MARGIN
    areas = layers.prod(2)
    mean_deficit = areas[0].sum() * _ORDER_MARGIN - areas[-1].sum()
    required_area = max(areas[0, 0] * area_ratio, areas[-1, -1] + mean_deficit)
    if required_area > areas[-1, -1]:
        last.mul_((required_area / areas[-1, -1]).sqrt()).ceil_().clamp_max_(max_size.floor())
        layers[0] *= (layers[-1].prod(1).sum() / _ORDER_MARGIN / areas[0].sum()).clamp_max(1).sqrt()
        first *= (last.prod() / area_ratio / first.prod()).clamp_max(1).sqrt()
        layers[0] = _round_sides(layers[0])
    return layers.flatten(0, 1)


def _separate_duplicates(anchors: Tensor, max_size: Tensor) -> Tensor:
    """Resize each repeat of an earlier anchor. Anchors that no size needs can end up together on a layer's minimum."""
    sizes = list(map(tuple, anchors.tolist()))
    seen = set(sizes)
    if len(seen) == len(sizes):
        return anchors
    factors = _DUPLICATE_GROWTH ** anchors.new_tensor([*range(1, 40), *range(-1, -40, -1)]).unsqueeze(1)
    for index in range(len(sizes)):
        if sizes[index] in sizes[:index]:
            options = _round_sides(anchors[index] * factors).minimum(max_size.floor()).clamp_min(MIN_SIDE).tolist()
            sizes[index] = next((size for size in map(tuple, options) if size not in seen), sizes[index])
            seen.add(sizes[index])
    return anchors.new_tensor(sizes)


def _round_sides(sides: Tensor) -> Tensor:
    return torch.where(sides < _MIN_INTEGER_SIDE, sides.round(decimals=1).clamp_min(0.1), sides.round())


def enlarge_to_keep_order(anchors: Tensor, strides: Tensor, max_size: Tensor) -> Tensor | None:
    """Enlarge the last of `anchors` (n, 2), which are ordered by stride, for forks that compare mean grid-unit areas.

    Returns None if those forks keep the order already, or if the anchor would exceed `max_size` (2,).
    """
    areas = anchors.view(len(strides), -1, 2).prod(2)
    required_total = areas[0].sum() * (strides.max() / strides.min()) ** 2
    if areas[-1].sum() > required_total:
        return None
    required_area = areas[-1, -1] + required_total * _ORDER_MARGIN - areas[-1].sum()
    last = (anchors[-1] * (required_area / areas[-1, -1]).sqrt()).minimum(max_size)
    last = last.maximum(required_area / last.flip(0))  # if one side is at its limit, the other grows further
    last = last.ceil().minimum(max_size.floor())
    if areas[-1, :-1].sum() + last.prod() <= required_total:
        return None
    return torch.cat([anchors[:-1], last.unsqueeze(0)])


def round_for_export(exact: Evaluation) -> Evaluation:
    """Round to the fewest decimals that cost almost nothing: integers would degrade anchors of 2 to 4 px."""
    strides = exact.problem.strides
    for decimals in range(MAX_DECIMALS + 1):
        rounded = replace(exact, anchors=exact.anchors.round(decimals=decimals))
        is_close = rounded.value >= exact.value - MAX_ROUNDING_LOSS and rounded.bpr >= exact.bpr - 1e-5
        is_newly_reversed = any(
            is_reversed(rounded.anchors, strides) and not is_reversed(exact.anchors, strides)
            for is_reversed in (is_order_reversed, is_reversed_in_grid_units)
        )
        is_valid = not rounded.has_placeholders and not is_newly_reversed
        if is_close and is_valid and not exact.fixes_failure_of(rounded):
            break
    return rounded
