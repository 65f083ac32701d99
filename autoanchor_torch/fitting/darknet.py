"""The fit for a darknet cfg. darknet assigns every box to its best anchor, so the metric is mean IoU."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..models.anchors import DarknetHeads, ModelAnchors
from ..models.io import Model, as_model
from ..ops.device import Device, limit_threads, run_on_device
from ..ops.fit import run_search
from ..ops.histogram import MAX_BOX_SIDE, MIN_BOX_SIDE, build_histogram
from ..ops.layers import get_min_resolved_sides, sort_by_area
from ..ops.metrics import MatchRule, iou_metric
from ..ops.objective import SlotConstraints
from ..ops.scoring import compute_scores
from ..ops.search import SearchConfig
from ..ops.validation import ArrayLike, Scales, Sizes
from .export import MAX_DECIMALS, MAX_ROUNDING_LOSS
from .objective import WeightedSizes, build_prior, mix_sizes
from .problem import FitProblem, bin_labels, build_problem

_MIN_SECTION_STRIDES = 2.0  # darknet's maintainer advises over 30 px on stride 16, and over 60 px on stride 32
_PRIOR_WEIGHT = 1e-4  # only decides anchors that no box needs
_LABEL_BINS = 4096
_UNUSED_SIDES = 1.0, 0.01  # pixels; not 0, whose logarithm is infinite if a mask later uses the anchor


@dataclass(frozen=True, eq=False)
class DarknetFit:
    """The result of `fit_darknet`.

    Attributes:
        model: The anchors, rounded for a file, with the cfg's masks. `write_anchors` accepts it.
        before: The `mean_iou` of `DarknetReport` for the cfg's anchors, without weights or scales.
        after: The same for `model`.
        kept: True if the cfg's own anchors are at least as good, and so are the result.
    """

    model: ModelAnchors
    before: float
    after: float
    kept: bool

    def to_dict(self) -> dict[str, Any]:
        """Return the mean IoU, with that of the cfg's anchors under "before"."""
        return {"mean_iou": round(self.after, 6), "before": {"mean_iou": round(self.before, 6)}}


@limit_threads()
def fit_darknet(
    boxes: Sizes,
    model: Model,
    *,
    seed: int = 0,
    device: Device | None = None,
    weights: ArrayLike | str | None = None,
    scales: Scales | None = None,
    effort: int | None = None,
) -> DarknetFit:
    """Fit the anchors that the masks of a darknet cfg use, maximizing mean IoU.

    On all but the finest section, an anchor's long side is at least two strides. An anchor that is in no mask is made
    too small to be any box's best.

    Args:
        boxes: `Boxes`, or (N, 2) pixels of the cfg's input.
        model: The path of a cfg, or the result of `read_anchors` for one.
        seed: As in `fit_anchors`.
        device: As in `fit_anchors`.
        weights: "small", "balanced", or (N,) as in `fit_anchors`.
        scales: As in `fit_anchors`.
        effort: As in `fit_anchors`.

    Returns:
        The new anchors, or the cfg's own if those are at least as good.

    Raises:
        ValueError: If `model` is not a darknet cfg, or an argument has a wrong shape or value.
    """
    heads = read_darknet_heads(model)
    problem = build_problem(boxes, heads.as_model(), metric="iou", weights=weights, scales=scales, device=device)
    return refit_darknet(problem, heads, seed=seed, effort=effort)


def refit_darknet(problem: FitProblem, heads: DarknetHeads, **settings: Any) -> DarknetFit:
    """`fit_darknet` on a built problem. `settings` are `seed` and `effort`."""
    width, height = map(round, problem.boxes.input_size)
    if max(width, height) != max(heads.img_size):  # so that writing the result to the cfg raises
        heads = replace(heads, img_size=(width, height))

    def get_stride_range(index: int) -> tuple[float, float]:
        strides = [stride for stride, mask in zip(heads.strides, heads.masks) if index in mask]
        return min(strides), max(strides)

    indices = sorted(heads.used, key=get_stride_range)
    anchor_strides = problem.strides.new_tensor([get_stride_range(index)[0] for index in indices])
    anchors, _ = search_by_best_anchor(problem, SearchConfig(problem.rule, len(indices), **settings), anchor_strides)
    rule = MatchRule.from_metric(partial(compute_assigned_iou, heads.used))

    def build_table(used_anchors: Tensor, unused_side: float) -> Tensor:
        table = torch.full_like(heads.table, unused_side)
        table[indices] = used_anchors
        return table

    def compute_value(table: Tensor) -> float:
        return float(compute_scores(problem.boxes.wh, table, rule, problem.weights, problem.factors).mean_best)

    unused_side = _UNUSED_SIDES[0]
    if len(indices) < len(heads.table):
        unused_side = max(_UNUSED_SIDES, key=lambda side: compute_value(build_table(anchors, side)))
    tables = [build_table(anchors.round(decimals=decimals), unused_side) for decimals in range(MAX_DECIMALS + 1)]
    required = compute_value(tables[-1]) - MAX_ROUNDING_LOSS
    table = next(table for table in tables if table.all() and compute_value(table) >= required)
    kept = compute_value(heads.table) >= compute_value(table) - MAX_ROUNDING_LOSS
    result = heads if kept else replace(heads, table=table)
    before = float(compute_scores(problem.boxes.wh, heads.table, rule).mean_best)
    after = float(compute_scores(problem.boxes.wh, result.table, rule).mean_best)
    return DarknetFit(result.as_model(), before, after, kept)


def search_by_best_anchor(problem: FitProblem, config: SearchConfig, anchor_strides: Tensor) -> tuple[Tensor, int]:
    """Maximize the mean best score, with a long side of at least two strides on all but the finest stride.

    `anchor_strides` (n,) ascend. Returns anchors (n, 2), by stride and then by area, and the number of generations.
    """
    input_size = anchor_strides.new_tensor(problem.boxes.input_size)
    min_long_sides = _MIN_SECTION_STRIDES * get_min_resolved_sides(anchor_strides)
    min_long_sides.clamp_(MIN_BOX_SIDE, min(problem.boxes.input_size))
    min_sides = anchor_strides.new_full((2, config.n), MIN_BOX_SIDE)
    constraints = SlotConstraints(min_sides, torch.full_like(min_sides, MAX_BOX_SIDE), min_long_sides)

    bins = bin_labels(problem.boxes.wh, problem.weights, _LABEL_BINS, problem.device)
    prior = build_prior(float(anchor_strides[0]), input_size, _PRIOR_WEIGHT)
    histogram = build_histogram(*mix_sizes(WeightedSizes(bins.sides.T, bins.weight), prior))
    anchors, generations = run_on_device(
        problem.device,
        lambda device: run_search(histogram.to(device), config, problem.factors, constraints=constraints),
    )
    anchors = anchors.cpu()

    # The search may leave an anchor that no box needs at any shape, so its short side gets the limit too.
    best = [problem.rule.similarity(bins.sides * factor, anchors.T).argmax(0) for factor in problem.factors]
    is_unused = torch.cat(best).bincount(minlength=len(anchors)) == 0
    anchors = torch.where(is_unused.unsqueeze(1), anchors.maximum(min_long_sides.unsqueeze(1)), anchors)
    layers = [sort_by_area(anchors[anchor_strides == stride]) for stride in anchor_strides.unique()]
    return torch.cat(layers), generations


def compute_assigned_iou(used: list[int], wh: Tensor, table: Tensor) -> Tensor:
    """Return the IoU (N, num) of each box with its best anchor, if that is `used`, and 0 for every other pair."""
    ious = iou_metric(wh, table)
    best = ious.argmax(1, keepdim=True)  # the first of a tie, as in darknet
    is_used = torch.isin(best, best.new_tensor(used))
    return torch.zeros_like(ious).scatter_(1, best, ious.gather(1, best) * is_used)


def read_darknet_heads(model: Model) -> DarknetHeads:
    heads = as_model(model).darknet
    if heads is None:
        raise ValueError("model must be a darknet .cfg, or the result of `read_anchors` for one")
    return heads
