"""Exact scores and matches of anchors against every box, in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._logging import logger, track_progress
from .device import Device, get_block_size, is_out_of_memory, run_on_device
from .metrics import MIN_SIDE, MatchRule, Metric, as_anchor_sides, as_box_sides, compute_ratio, get_score_dtype
from .validation import ArrayLike, Scales, Sizes, as_anchors, as_scale_factors, as_sizes, as_weights

BLOCK_PAIRS = {"cpu": 1 << 19, "cuda": 1 << 21}
# On an H100 torch scores this many in about a second, and building the kernel takes 1.7 s.
MIN_PAIRS_FOR_KERNEL = 20 * 10**9

_Kernel = Callable[[Tensor, Tensor, Tensor, float], Tensor]
_KERNEL_BOXES, _KERNEL_SETS = 1 << 20, 1024  # in one launch, which bounds the partial sums that it writes
_scored_pairs: dict[torch.device, int] = {}
_kernels: dict[torch.device, _Kernel | None] = {}


@dataclass(frozen=True, eq=False)
class AnchorScores:
    """The metrics that yolov5 prints. Each is a tensor with the leading shape of the anchors: a scalar for one set.

    Attributes:
        fitness: Mean best score, with 0 for an unmatched box, over the boxes with a side of 2 px or more.
        bpr: Best possible recall: the fraction of boxes that some anchor matches.
        aat: Anchors above the threshold: the mean number that match a box.
        mean_score: Mean score of all pairs, the first half of yolov5's `metric_all`.
        mean_best: Mean best score of a box, matched or not, the second half of `metric_all`.
        past_thr: Mean score of the pairs that match.
    """

    fitness: Tensor
    bpr: Tensor
    aat: Tensor
    mean_score: Tensor
    mean_best: Tensor
    past_thr: Tensor

    def get_value(self, rule: MatchRule, recall_weight: float = 1.0) -> Tensor:
        """Return the exact value of what a search under `rule` maximizes."""
        return self.fitness + recall_weight * self.bpr if rule.is_ratio else self.mean_best


def score_anchors(
    wh: Sizes,
    anchors: ArrayLike,
    thr: float = 4.0,
    *,
    metric: Metric = "ratio",
    weights: ArrayLike | None = None,
    scales: Scales | None = None,
    device: Device | None = None,
) -> AnchorScores:
    """Score anchors against every box.

    Args:
        wh: (N, 2) pixels. A box with a zero side is unmatched, as in yolov5. One with a NaN, infinite or negative side
            is skipped.
        anchors: (..., n, 2) pixels. Leading axes are a population.
        thr: A pair matches if its score is above 1 / `thr`.
        metric: "ratio", "iou", or a function from (N, 2) and (n, 2) to (N, n) scores from 0 to 1.
        weights: (N,) makes every mean a weighted one.
        scales: (min, max) resize factors to average over.
        device: Where to compute, by default where `wh` is.

    Returns:
        The scores, on that device. A mean of no boxes is 0.

    Raises:
        ValueError: If an argument has a wrong shape or value.
    """
    sizes, population, rule = as_sizes(wh), as_anchors(anchors), MatchRule.from_metric(metric, thr)
    if not len(sizes):
        raise ValueError("wh contains no boxes")
    box_weights, factors = as_weights(weights, len(sizes)), as_scale_factors(scales)
    return run_on_device(
        sizes.device if device is None else device,
        lambda device: compute_scores(sizes, population, rule, box_weights, factors, device),
    )


def compute_scores(
    wh: Tensor,
    anchors: Tensor,
    rule: MatchRule,
    weights: Tensor | None = None,
    factors: Sequence[float] = (1,),
    device: torch.device | None = None,
) -> AnchorScores:
    """`score_anchors` on validated arguments. The boxes are moved to `device` one block at a time."""
    n, device = anchors.shape[-2], device or wh.device
    sets = as_anchor_sides(anchors.reshape(-1, n, 2), wh.new_empty(0, device=device))
    pair_count = len(wh) * sets[0].numel()
    can_fuse = device.type == "cuda" and rule.is_ratio and sets.dtype == torch.float32
    kernel = get_kernel(pair_count * len(factors), sets.device) if can_fuse else None
    block_size = get_block_size(device, pair_count, **BLOCK_PAIRS)
    box_step = _KERNEL_BOXES if kernel else max(1, min(len(wh), block_size // n))
    set_step = _KERNEL_SETS if kernel else max(1, block_size // (n * box_step))

    sums, totals = sets.new_zeros(6, sets.shape[1], dtype=torch.float64), sets.new_zeros(2, dtype=torch.float64)
    for start in track_progress(range(0, len(wh), box_step), "Scoring", " blocks"):
        block = wh[start : start + box_step].to(device)
        block_weights = None if weights is None else weights[start : start + box_step].to(device)
        for factor in factors:
            sides, box_weights = _prepare_block(block if factor == 1 else block * factor, block_weights)
            totals += box_weights.sum(1)
            for total, part in zip(sums.split(set_step, 1), sets.split(set_step, 1)):
                if kernel:
                    total += kernel(sides, box_weights, part, rule.cutoff)
                else:
                    total += compute_block_sums(sides, box_weights, part, rule)
    return _compute_means(sums.view(6, *anchors.shape[:-2]), totals, n, sets.dtype)


def compute_group_scores(wh: Tensor, anchors: Tensor, rule: MatchRule, group: Tensor, group_count: int) -> AnchorScores:
    """Score `anchors` (n, 2) separately on each group of boxes. `group` (N,) has their indices from 0.

    Each score has shape (group_count + 1,), and its last element is that of all boxes.
    """
    sets, step = as_anchor_sides(anchors[None], wh), max(1, BLOCK_PAIRS["cpu"] // len(anchors))
    sums = wh.new_zeros(8, group_count, dtype=torch.float64)
    for block, index in zip(wh.split(step), group.split(step)):
        sides, weights = _prepare_block(block, None)
        sums.index_add_(1, index, torch.cat([_compute_terms(sides, weights, sets, rule)[:, 0], weights]).double())
    sums = torch.cat([sums, sums.sum(1, keepdim=True)], 1)
    return _compute_means(sums[:6], sums[6:], len(anchors), sets.dtype)


def compute_block_sums(sides: Tensor, weights: Tensor, sets: Tensor, rule: MatchRule) -> Tensor:
    """Return the weighted sums (6, P) behind `AnchorScores`, in its order. The Triton kernel computes the same.

    `sides` is (2, N), `sets` (2, P, n), and `weights` (2, N) has each box's weight in BPR and in fitness.
    """
    return _compute_terms(sides, weights, sets, rule).sum(-1)


def count_matches(wh: Tensor, layers: Tensor, rule: MatchRule) -> Tensor:
    """Return how many anchors of `layers` (..., 2) match each box of `wh` (N, 2), as floats (N,)."""
    counts = wh.new_empty(len(wh), dtype=get_score_dtype(wh))  # small tensors kept between blocks fragment memory
    for block, _, scores in iterate_matches(wh, layers.reshape(-1, 2), rule):
        torch.sum(scores.sign_(), 0, out=counts[block])
    return counts


def iterate_matches(wh: Tensor, anchors: Tensor, rule: MatchRule) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each block of B boxes, yield its slice, its sides (2, B), and its scores (..., B) against `anchors`
    (..., 2), with 0 for a pair that does not match."""
    anchor_sides, n = as_anchor_sides(anchors, wh), anchors[..., 0].numel()
    step = max(1, get_block_size(wh.device, len(wh) * n, **BLOCK_PAIRS) // n)
    for start in range(0, len(wh), step):
        sides = as_box_sides(wh[start : start + step], anchor_sides.dtype)
        yield slice(start, start + step), sides, torch.threshold_(rule.similarity(sides, anchor_sides), rule.cutoff, 0)


def get_kernel(pair_count: int, device: torch.device) -> _Kernel | None:
    """Return the Triton kernel once this process has scored enough pairs on `device`, if it works there."""
    _scored_pairs[device] = _scored_pairs.get(device, 0) + pair_count
    if device not in _kernels and _scored_pairs[device] >= MIN_PAIRS_FOR_KERNEL:
        _kernels[device] = _load_kernel(device)
    return _kernels.get(device)


def _load_kernel(device: torch.device) -> _Kernel | None:
    # Integer sizes put pairs exactly on the threshold, so the first set takes the exact branch and the rest the fast
    # one.
    sizes = (torch.arange(6002, device=device) * 7 % 97).float()
    sets = sizes[:54].view(2, 3, 9) + 1 + 0.37 * torch.arange(3, device=device).view(3, 1).float()
    sample = sizes.view(2, -1), sizes.view(2, -1) % 3, sets
    expected = compute_block_sums(*sample, MatchRule(compute_ratio, 4.0))
    try:
        from .triton_kernel import compute_ratio_sums

        if torch.allclose(compute_ratio_sums(*sample, 0.25), expected, rtol=2e-5, atol=0):
            return compute_ratio_sums
        reason = "it disagrees with torch"
    except Exception as error:  # a missing Triton, C compiler or GPU feature each raise a different type
        if is_out_of_memory(error):
            raise
        reason = f"{type(error).__name__}: {error}"
    logger.info(f"Scoring without the Triton kernel ({reason})")
    return None


def _prepare_block(wh: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the sides (2, B), and each box's weight in BPR and in fitness (2, B), which is 0 for an invalid box."""
    sides = as_box_sides(wh, get_score_dtype(wh))
    weight = sides.amin(0).ge_(0) if weights is None else sides.amin(0).ge_(0).mul_(weights)
    return sides.clamp_min_(0), torch.stack([weight, sides.amax(0).ge_(MIN_SIDE).mul_(weight)])


def _compute_terms(sides: Tensor, weights: Tensor, sets: Tensor, rule: MatchRule) -> Tensor:
    scores = rule.similarity(sides, sets)
    best, total = scores.amax(1), scores.sum(1)
    matched_total = torch.threshold_(scores, rule.cutoff, 0).sum(1)
    is_matched = matched_total.sign()  # a float mask: bool is ten times slower on the CPU
    terms = torch.stack([best, is_matched, scores.sign_().sum(1), total, best, matched_total])
    terms[0].mul_(is_matched).mul_(weights[1])
    terms[1:].mul_(weights[0])
    return terms


def _compute_means(sums: Tensor, totals: Tensor, n: int, dtype: torch.dtype) -> AnchorScores:
    weight, fitness_weight = (total.expand_as(sums[0]) for total in totals)
    divisors = torch.stack([fitness_weight, weight, weight, weight * n, weight, sums[2]])
    return AnchorScores(*(sums / divisors).nan_to_num_(0.0).to(dtype))
