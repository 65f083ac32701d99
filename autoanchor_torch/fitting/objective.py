"""The objective of the default refit: a distribution of sizes, and limits for the anchors of each layer."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.histogram import Bins
from ..ops.layers import get_min_resolved_sides, sort_by_area
from ..ops.metrics import MAX_DECODED_RATIO, MIN_SIDE
from ..ops.objective import SlotConstraints
from .augmentation import DRAW_COUNT, passes_filter, simulate_targets
from .hyperparameters import Hyp

# These two decide mAP more than fitness: change them only with training runs, as in docs/training.md.
MIN_ANCHOR_STRIDES = 2.0
"""On every layer but the finest, an anchor's sides are at least this many strides."""
PRIOR_WEIGHT = 0.02

RECALL_WEIGHT = 4.0
LABEL_WEIGHT = 0.25
LABEL_BINS = 768

_PRIOR_COUNT, _AUGMENTATION_SCALE_COUNT = 64, 7
_DUPLICATE_GROWTH = 1.1
_HALF_PRECISION_MARGIN = 1.002
_ORDER_MARGIN = 1.03  # in area
_MIN_INTEGER_SIDE = 32  # pixels; shorter sides keep one decimal


class WeightedSizes(NamedTuple):
    wh: Tensor  # (M, 2) pixels
    weights: Tensor  # (M,) up to 1


def build_prior(min_side: float, max_size: Tensor, weight: float) -> WeightedSizes:
    """Return squares with log-uniform sides from `min_side` to `max_size` (2,), with a total of `weight`."""
    sides = torch.logspace(math.log2(min_side), math.log2(max_size.max()), _PRIOR_COUNT, 2, **_get_options(max_size))
    return WeightedSizes(sides.unsqueeze(1).minimum(max_size), torch.full_like(sides, weight / _PRIOR_COUNT))


def mix_sizes(*parts: WeightedSizes) -> WeightedSizes:
    weights = torch.cat([part.weights for part in parts])
    return WeightedSizes(torch.cat([part.wh for part in parts]), weights / weights.max())


def scale_labels(labels: Bins, input_size: Tensor, hyp: Hyp) -> WeightedSizes:
    """Return the labels that pass the trainer's filter at evenly spaced augmentation scales, with a total weight of
    1."""
    factors = torch.linspace(*hyp.scales, _AUGMENTATION_SCALE_COUNT, **_get_options(input_size)).abs_().unsqueeze(1)
    sides = (labels.sides.unsqueeze(1) * factors).flatten(1).clamp_max_(input_size.unsqueeze(1))
    weights = labels.weight.repeat(_AUGMENTATION_SCALE_COUNT) * passes_filter(sides, hyp)
    return WeightedSizes(sides.T, weights / weights.sum().clamp_min(1e-20))


def build_training_sizes(
    labels: Bins, input_size: Tensor, finest_stride: float, hyp: Hyp, label_weight: float
) -> WeightedSizes:
    """Return the sizes that the default refit fits, whose number does not depend on the labels' or on `hyp`.

    They are the simulated targets with a weight of 1, the labels as they are and as `scale_labels` returns them with
    `label_weight` each, and a prior over the input (2,) that gives a purpose to anchors that the labels do not need.
    """
    # Importance sampling: half of the draws are spread evenly over the bins, so that no rare size is skipped.
    probability = (labels.weight + 1 / len(labels.weight)) / 2
    quantiles = torch.linspace(0.5 / DRAW_COUNT, 1 - 0.5 / DRAW_COUNT, DRAW_COUNT, **_get_options(probability))
    bins = torch.searchsorted(probability.cumsum(0)[:-1], quantiles)
    width, height = input_size.tolist()
    targets = simulate_targets(labels.sides.index_select(1, bins), (width, height), hyp)
    weights = (labels.weight / probability).take(bins.take(targets.kept))
    scaled = scale_labels(labels, input_size, hyp)
    return mix_sizes(
        WeightedSizes(targets.get_sizes(-1, targets.kept), weights / weights.sum()),
        WeightedSizes(labels.sides.T, labels.weight * label_weight),
        WeightedSizes(scaled.wh, scaled.weights * label_weight),
        build_prior(finest_stride, input_size, PRIOR_WEIGHT),
    )


def build_constraints(strides: Tensor, n: int, max_label: Tensor, max_size: Tensor, by_stride: bool) -> SlotConstraints:
    """Return the limits for `n` anchors on layers of `strides` (layers,).

    No side exceeds `max_size` (2,), and the last anchor can decode a label of `max_label` (2,). With `by_stride`, a
    coarse layer has no small anchor and gets no credit for a box that it does not resolve.
    """
    min_box_side = get_min_resolved_sides(strides.sort().values).repeat_interleave(n // len(strides)) * by_stride
    max_sides = max_size.floor().clamp_min(MIN_SIDE).unsqueeze(1).repeat(1, n)
    min_sides = (MIN_ANCHOR_STRIDES * min_box_side).minimum(max_sides // 2).clamp_min_(MIN_SIDE)
    min_sides[:, -1].clamp_min_((max_label * (_HALF_PRECISION_MARGIN / MAX_DECODED_RATIO)).floor() + 1)
    return SlotConstraints(min_sides, max_sides, min_box_side)


def finalize_anchors(anchors: Tensor, strides: Tensor, max_size: Tensor) -> Tensor:
    """Sort and round the search's `anchors` (n, 2), and enforce the order that trainers check when they build a model.

    v6.0 and v6.1 reverse the layers unless the last anchor is larger than the first in grid units, and later trainers
    unless the last layer's mean area is larger than the first's. The prior nearly always satisfies both.
    """
    layers = sort_by_area(_separate_duplicates(_round_sides(anchors), max_size).view(len(strides), -1, 2))
    first, last, area_ratio = layers[0, 0], layers[-1, -1], float(strides.max() / strides.min()) ** 2 * _ORDER_MARGIN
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
    for index in range(len(sizes)) if len(seen) < len(sizes) else ():
        if sizes[index] in sizes[:index]:
            factors = _DUPLICATE_GROWTH ** anchors.new_tensor([*range(1, 40), *range(-1, -40, -1)]).unsqueeze(1)
            options = _round_sides(anchors[index] * factors).minimum(max_size.floor()).clamp_min(MIN_SIDE).tolist()
            sizes[index] = next((size for size in map(tuple, options) if size not in seen), sizes[index])
            seen.add(sizes[index])
    return anchors.new_tensor(sizes)


def _round_sides(sides: Tensor) -> Tensor:
    return torch.where(sides < _MIN_INTEGER_SIDE, sides.round(decimals=1).clamp_min(0.1), sides.round())


def _get_options(tensor: Tensor) -> dict:
    return {"dtype": tensor.dtype, "device": tensor.device}
