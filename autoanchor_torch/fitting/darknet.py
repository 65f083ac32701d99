"""The fit for a darknet cfg. darknet assigns every box to its best anchor, so the metric is mean IoU."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..datasets.boxes import as_boxes
from ..models.anchors import DarknetHeads, ModelAnchors
from ..models.io import Model, as_model
from ..ops.device import Device, limit_threads, run_on_device, select_search_device, upload_boxes
from ..ops.fit import run_search
from ..ops.histogram import MAX_BOX_SIDE, MIN_BOX_SIDE, BinTree, build_histogram
from ..ops.layers import get_min_resolved_sides, sort_by_area
from ..ops.metrics import MatchRule, iou_metric
from ..ops.objective import SlotConstraints
from ..ops.scoring import score_anchors
from ..ops.search import SearchConfig
from ..ops.validation import ArrayLike, Scales, Sizes, as_scale_factors
from .evaluation import select_weights
from .objective import WeightedSizes, build_prior, mix_sizes
from .refit import MAX_DECIMALS, MAX_ROUNDING_LOSS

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
    labels, used = as_boxes(boxes, heads.img_size), heads.used
    if max(labels.input_size) != max(heads.img_size):  # so that writing the result to the cfg raises
        heads = replace(heads, img_size=(round(labels.input_size[0]), round(labels.input_size[1])))
    box_weights, factors = select_weights(weights, labels), as_scale_factors(scales)
    config = SearchConfig(MatchRule.from_metric("iou"), len(used), seed, effort=effort)

    def compute_mean_iou(table: Tensor, weights: Tensor | None = box_weights, scales: Scales | None = scales) -> float:
        metric = partial(compute_assigned_iou, used)
        return float(score_anchors(labels.wh, table, metric=metric, weights=weights, scales=scales).mean_best)

    def get_stride_range(index: int) -> tuple[float, float]:
        strides = [stride for stride, mask in zip(heads.strides, heads.masks) if index in mask]
        return min(strides), max(strides)

    slots = sorted(used, key=get_stride_range)
    slot_strides = torch.tensor([get_stride_range(index)[0] for index in slots], dtype=torch.float32)
    input_size = slot_strides.new_tensor(heads.img_size)
    min_long_sides = (_MIN_SECTION_STRIDES * get_min_resolved_sides(slot_strides)).clamp_(
        MIN_BOX_SIDE, min(heads.img_size)
    )

    def search_on_device(device: torch.device) -> Tensor:
        bins = BinTree(build_histogram(upload_boxes(labels.wh, device), box_weights).cpu()).cut(_LABEL_BINS)
        prior = build_prior(float(slot_strides[0]), input_size, _PRIOR_WEIGHT)
        wh, size_weights = mix_sizes(WeightedSizes(bins.sides.T, bins.weight), prior)
        min_sides = slot_strides.new_full((2, len(slots)), MIN_BOX_SIDE)
        constraints = SlotConstraints(min_sides, torch.full_like(min_sides, MAX_BOX_SIDE), min_long_sides)
        histogram = build_histogram(wh.to(device), size_weights)
        anchors = run_search(histogram, config, factors, constraints=constraints)[0].cpu()
        # The search may leave an anchor that no box needs at any shape, so its short side gets the limit too.
        best = torch.cat([iou_metric(bins.sides.T * factor, anchors).argmax(1) for factor in factors])
        is_unused = best.bincount(minlength=len(anchors)) == 0
        return anchors.maximum((min_long_sides * is_unused).unsqueeze(1))

    def build_table(anchors: Tensor, unused_side: float) -> Tensor:
        table = torch.full_like(heads.table, unused_side)
        table[slots] = torch.cat([sort_by_area(anchors[slot_strides == stride]) for stride in slot_strides.unique()])
        return table

    anchors = run_on_device(
        select_search_device(device, boxes.device if isinstance(boxes, Tensor) else labels.wh.device, len(labels)),
        search_on_device,
    )
    side = _UNUSED_SIDES[0]
    if len(used) < len(heads.table):
        side = max(_UNUSED_SIDES, key=lambda side: compute_mean_iou(build_table(anchors, side)))
    tables = [build_table(anchors.round(decimals=decimals), side) for decimals in range(MAX_DECIMALS + 1)]
    required = compute_mean_iou(tables[-1]) - MAX_ROUNDING_LOSS
    table = next(table for table in tables if table.all() and compute_mean_iou(table) >= required)
    kept = compute_mean_iou(heads.table) >= compute_mean_iou(table) - MAX_ROUNDING_LOSS
    new = heads if kept else replace(heads, table=table)
    before, after = (compute_mean_iou(table, None, None) for table in (heads.table, new.table))
    return DarknetFit(new.as_model(), before, after, kept)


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
