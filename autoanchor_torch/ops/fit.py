"""The search on tensors: validated arguments in, anchors and their exact scores out."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._formatting import format_comparison, format_yaml_block
from .device import Device, resolve_device, run_on_device, select_search_device, upload_boxes
from .histogram import BinTree, build_histogram, scale_histogram
from .kmeans import seed_population, update_centers
from .layers import sort_by_area
from .metrics import MatchRule, Metric
from .objective import Objective, SlotConstraints
from .scoring import AnchorScores, compute_scores
from .search import SearchConfig, get_schedule, search_anchors
from .validation import ArrayLike, Scales, Sizes, as_pixel_sizes, as_scale_factors, as_weights, check_count

_KMEANS_BINS = 1024
_MAX_INITIAL_SETS = 64


@dataclass(frozen=True, eq=False, repr=False)
class AnchorFit(AnchorScores):
    """Fitted anchors with their exact scores. `fit_model` also compares them with the model's.

    Attributes:
        anchors: float32 pixels: (n, 2) ascending by area, or (layers, per layer, 2) for a model.
        generations: How many generations the search ran.
        strides: (layers,) the strides that the fit used.
        old_anchors: The model's anchors, or COCO's if there was no model.
        before: The scores of `old_anchors`.
        resolved_before: Under `old_anchors`, the fraction of the boxes over 2 px that match at a compatible stride.
        resolved_after: The same under `anchors`.
        training_bpr_before: Under `old_anchors`, the fraction of the augmented targets that match.
        training_bpr_after: The same under `anchors`.
        kept: True if the model's own anchors are at least as good, and so are the result.
        starved: The matched and total boxes of each class that is mostly unmatched.
        shortfalls: A message for each criterion that the anchors do not meet, with the cause.
    """

    anchors: Tensor
    generations: int
    strides: Tensor | None = None
    old_anchors: Tensor | None = None
    before: AnchorScores | None = None
    resolved_before: float | None = None
    resolved_after: float | None = None
    training_bpr_before: float | None = None
    training_bpr_after: float | None = None
    kept: bool = False
    starved: dict[int, tuple[int, int]] = field(default_factory=dict)
    shortfalls: list[str] = field(default_factory=list)

    @property
    def after(self) -> AnchorScores:
        """The scores of `anchors`."""
        return self

    def to_dict(self) -> dict[str, Any]:
        """Return the scores as numbers, with those of `old_anchors` under "before"."""

        def convert_scores(scores: AnchorScores, resolved: float | None, training_bpr: float | None) -> dict[str, Any]:
            values = {"resolved": resolved, "bpr": scores.bpr, "training_bpr": training_bpr}
            values |= {"aat": scores.aat, "fitness": scores.fitness}
            return {name: round(float(value), 6) for name, value in values.items() if value is not None}

        before = (
            {"before": convert_scores(self.before, self.resolved_before, self.training_bpr_before)}
            if self.before
            else {}
        )
        return convert_scores(self, self.resolved_after, self.training_bpr_after) | before

    def __repr__(self) -> str:
        block = format_yaml_block(self.anchors.view(-1, *self.anchors.shape[-2:]), self.strides)
        return "\n".join([*format_comparison(self.to_dict()), *self.shortfalls, block])


def fit_anchors(
    wh: Sizes,
    n: int = 9,
    *,
    thr: float = 4.0,
    seed: int = 0,
    device: Device | None = None,
    gen: int = 1000,
    metric: Metric = "ratio",
    weights: ArrayLike | None = None,
    scales: Scales | None = None,
    recall_weight: float = 1.0,
    effort: int | None = None,
) -> AnchorFit:
    """Fit anchors of at least 2 px to boxes, by batched k-means and then genetic evolution.

    Args:
        wh: (N, 2) pixels. Boxes without two positive, finite sides are skipped.
        n: The number of anchors, up to 512.
        thr: A pair matches if its score is above 1 / `thr`.
        seed: The same seed and device give the same anchors.
        device: Where to search, by default where `wh` is.
        gen: The maximum number of generations. 0 runs only k-means.
        metric: "ratio" maximizes fitness + `recall_weight` * BPR. "iou", or a function from (N, 2) and (n, 2) to
            (N, n) scores from 0 to 1, maximizes the mean best score.
        weights: (N,) how much each box counts.
        scales: (min, max) factors by which multi-scale training resizes the boxes.
        recall_weight: The weight of BPR relative to fitness.
        effort: Scales the population, up to 64. By default 1 to 4 on the CPU, and up to 8 on CUDA.

    Returns:
        The anchors (n, 2), ascending by area, and their scores under `metric`, `weights` and `scales`.

    Raises:
        ValueError: If an argument has a wrong shape or value, or no box is valid.
    """
    config = SearchConfig(MatchRule.from_metric(metric, thr), n, seed, gen, recall_weight, effort)
    return fit_sizes(wh, config, weights, scales, device)


def batched_kmeans(
    wh: Sizes,
    n: int = 9,
    *,
    restarts: int = 32,
    steps: int = 20,
    weights: ArrayLike | None = None,
    seed: int = 0,
    device: Device | None = None,
) -> Tensor:
    """Cluster boxes by the ratio metric, from many k-means++ initializations at once.

    Args:
        wh: (N, 2) pixels.
        n: The number of clusters. With fewer different sizes, some centers repeat.
        restarts: The number of initializations.
        steps: The number of updates.
        weights: (N,) how much each box counts.
        seed: The same seed and device give the same centers.
        device: Where to compute, by default where `wh` is.

    Returns:
        (restarts, n, 2) centers of at least 2 px, each set ascending by area.

    Raises:
        ValueError: If an argument has a wrong shape or value, or no box is valid.
    """
    sizes = as_pixel_sizes(wh)
    # No box reaches this threshold, and the small recall weight leaves every box some weight.
    config = SearchConfig(MatchRule.from_metric("ratio", 1e30), n, seed, recall_weight=1e-6)
    check_count(restarts, "restarts")
    check_count(steps, "steps", 0)
    box_weights = as_weights(weights, len(sizes))

    def cluster_on_device(search_device: torch.device) -> Tensor:
        histogram = build_histogram(upload_boxes(sizes, search_device), box_weights)
        _count_sizes(histogram)
        objective = Objective(BinTree(histogram).cut(_KMEANS_BINS), config.rule, config.recall_weight, None)
        uniform = _draw_uniform((restarts, len(objective.weight)), seed, search_device)
        centers = update_centers(objective, seed_population(objective, n, uniform), steps, blur=1)
        return sort_by_area(centers.exp().movedim(0, -1)).to(_get_result_device(device, sizes, search_device))

    return run_on_device(select_search_device(device, sizes.device, len(sizes)), cluster_on_device)


def fit_sizes(
    wh: Sizes,
    config: SearchConfig,
    weights: ArrayLike | None,
    scales: Scales | None,
    device: Device | None,
    initial: Tensor | None = None,
) -> AnchorFit:
    """`fit_anchors` or, from the `initial` sets (P, n, 2), `evolve_anchors`."""
    sizes = as_pixel_sizes(wh)
    size_weights, factors = as_weights(weights, len(sizes)), as_scale_factors(scales)

    def fit_on_device(search_device: torch.device) -> AnchorFit:
        boxes = upload_boxes(sizes, search_device)
        box_weights = None if size_weights is None else size_weights.to(search_device)

        def evaluate_sets(sets: Tensor) -> Tensor:
            scores = compute_scores(boxes, sets, config.rule, box_weights, factors)
            return scores.get_value(config.rule, config.recall_weight)

        histogram = build_histogram(boxes, box_weights)
        if initial is None:
            anchors, generations = run_search(histogram, config, factors)
        else:
            sets = initial.to(search_device)
            sets = sets[evaluate_sets(sets).argsort(descending=True, stable=True)[:_MAX_INITIAL_SETS]]
            anchors, generations = run_search(histogram, config, factors, initial=sets)
            candidates = torch.stack([sets[0], anchors])
            anchors = candidates[evaluate_sets(candidates).argmax() if config.gen else 0]
        anchors = sort_by_area(anchors)
        results = {**vars(compute_scores(boxes, anchors, config.rule, box_weights, factors)), "anchors": anchors}
        result_device = _get_result_device(device, sizes, search_device)
        tensors: dict[str, Any] = {name: tensor.to(result_device) for name, tensor in results.items()}
        return AnchorFit(**tensors, generations=generations)

    return run_on_device(select_search_device(device, sizes.device, len(sizes)), fit_on_device)


def run_search(
    histogram: Tensor,
    config: SearchConfig,
    factors: list[float],
    *,
    constraints: SlotConstraints | None = None,
    initial: Tensor | None = None,
) -> tuple[Tensor, int]:
    """Run `search_anchors` on the histogram resized by `factors`, with the schedule of its device."""
    with torch.inference_mode():
        size_count = _count_sizes(histogram) * len(factors)
        schedule = get_schedule(config, uses_static_schedule(histogram.device), size_count, initial is not None)
        uniform = _draw_uniform((schedule.random_count,), config.seed, histogram.device)
        if constraints:
            constraints = SlotConstraints(*(limit.to(histogram.device, non_blocking=True) for limit in constraints))
        return search_anchors(scale_histogram(histogram, factors), uniform, config, schedule, constraints, initial)


def uses_static_schedule(device: torch.device) -> bool:
    return device.type == "cuda"


def _count_sizes(histogram: Tensor) -> int:
    count = int(histogram[0].count_nonzero())
    if not count:
        raise ValueError("wh contains no box to fit: each needs two positive, finite sides and a weight above 0")
    return count


def _draw_uniform(shape: tuple[int, ...], seed: int, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(int(seed))
    return torch.rand(shape, generator=generator, dtype=torch.float32, device=device).clamp_min_(1e-7)


def _get_result_device(requested: Device | None, wh: Tensor, used: torch.device) -> torch.device:
    """Results stay where they were computed, unless only the number of boxes selected CUDA."""
    return resolve_device(wh.device) if requested is None and not wh.is_cuda else used
