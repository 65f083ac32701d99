"""The objective of the default refit: a distribution of sizes, and limits for the anchors of each layer."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.device import CPU
from ..ops.histogram import Bins
from ..ops.layers import get_min_resolved_sides
from ..ops.metrics import MAX_DECODED_RATIO, MIN_SIDE
from ..ops.objective import SlotConstraints
from .augmentation import DRAW_COUNT, simulate_targets
from .hyperparameters import Hyp

# These decide mAP more than fitness: change them only with training runs, as in docs/training.md.
MIN_ANCHOR_STRIDES = 2.0
"""On every layer but the finest, an anchor's sides are at least this many strides, at a density of 1."""
SPARSE_STRIDES = 0.5
"""The minimum side of an anchor, and of a box whose match counts, on those layers at a density of 0."""
PRIOR_WEIGHT = 0.02

RECALL_WEIGHT = 4.0
LABEL_WEIGHT = 0.5
LABEL_BINS = 768

# The sizes are a random sample, so a longer or finer search would only fit its noise.
MIN_GAIN = 1.8e-3
RESOLUTION = 2 / 3

_PRIOR_COUNT = 64
_HALF_PRECISION_MARGIN = 1.002


class WeightedSizes(NamedTuple):
    wh: Tensor  # (M, 2) pixels
    weights: Tensor  # (M,) up to 1


class LayerMinimums(NamedTuple):
    anchor_sides: Tensor  # (layers,) pixels
    box_sides: Tensor  # (layers,) the short side that a box needs for its match on the layer to count


def compute_layer_minimums(strides: Tensor, densities: Tensor) -> LayerMinimums:
    """Return the minimums of layers with `strides` and `densities` (layers,). They are 0 on the finest layer."""
    sides = get_min_resolved_sides(strides)
    anchor_sides = torch.lerp(sides * SPARSE_STRIDES, sides * MIN_ANCHOR_STRIDES, densities)
    box_sides = torch.lerp(sides * SPARSE_STRIDES, sides, densities)
    return LayerMinimums(anchor_sides.round_(), box_sides)  # an integer minimum survives the rounding of the anchors


def build_prior(min_side: float, max_size: Tensor, weight: float) -> WeightedSizes:
    """Return squares with log-uniform sides from `min_side` to `max_size` (2,), with a total of `weight`."""
    sides = torch.logspace(
        math.log2(min_side), math.log2(max_size.max()), _PRIOR_COUNT, 2, dtype=torch.float32, device=CPU
    )
    return WeightedSizes(sides.unsqueeze(1).minimum(max_size), torch.full_like(sides, weight / _PRIOR_COUNT))


def mix_sizes(*parts: WeightedSizes) -> WeightedSizes:
    weights = torch.cat([part.weights for part in parts])
    return WeightedSizes(torch.cat([part.wh for part in parts]), weights / weights.max())


def build_training_sizes(
    labels: Bins, input_size: Tensor, finest_stride: float, hyp: Hyp, label_weight: float = LABEL_WEIGHT
) -> WeightedSizes:
    """Return the sizes that the default refit fits, whose number does not depend on the labels' or on `hyp`.

    They are the simulated targets with a weight of 1, the labels as they are with `label_weight`, and a prior over the
    input (2,) that gives a purpose to anchors that the labels do not need.
    """
    # Importance sampling: half of the draws are spread evenly over the bins, so that no rare size is skipped.
    probability = (labels.weight + 1 / len(labels.weight)) / 2
    quantiles = torch.linspace(0.5 / DRAW_COUNT, 1 - 0.5 / DRAW_COUNT, DRAW_COUNT, dtype=torch.float32, device=CPU)
    bins = torch.searchsorted(probability.cumsum(0)[:-1], quantiles)
    width, height = input_size.tolist()
    targets = simulate_targets(labels.sides.index_select(1, bins), (width, height), hyp)
    weights = (labels.weight / probability).take(bins.take(targets.kept))
    return mix_sizes(
        WeightedSizes(targets.get_sizes(-1, targets.kept), weights / weights.sum()),
        WeightedSizes(labels.sides.T, labels.weight * label_weight),
        build_prior(finest_stride, input_size, PRIOR_WEIGHT),
    )


def remove_prior(sizes: WeightedSizes) -> WeightedSizes:
    """Return the result of `build_training_sizes` without its prior."""
    return WeightedSizes(sizes.wh[:-_PRIOR_COUNT], sizes.weights[:-_PRIOR_COUNT])


def build_constraints(minimums: LayerMinimums, n: int, max_label: Tensor, max_size: Tensor) -> SlotConstraints:
    """Return the limits for `n` anchors, in ascending order of stride.

    The layers have their `minimums`, no side exceeds `max_size` (2,), and the last anchor can decode a label of
    `max_label` (2,).
    """
    per_layer = n // len(minimums.anchor_sides)
    min_anchor_side, min_box_side = torch.stack(minimums).sort().values.repeat_interleave(per_layer, 1)
    max_sides = max_size.floor().clamp_min(MIN_SIDE).unsqueeze(1).repeat(1, n)
    min_sides = min_anchor_side.minimum(max_sides // 2).clamp_min_(MIN_SIDE)
    min_sides[:, -1].clamp_min_((max_label * (_HALF_PRECISION_MARGIN / MAX_DECODED_RATIO)).floor() + 1)
    return SlotConstraints(min_sides, max_sides, min_box_side)
