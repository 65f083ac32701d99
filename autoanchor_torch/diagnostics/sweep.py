"""How the fit depends on the number of anchors, the image size and a finer layer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._constants import MIN_BPR
from .._formatting import as_numbers, format_table
from .._logging import track_progress
from ..datasets.boxes import InputSize, as_boxes
from ..fitting.augmentation import measure_dropped
from ..fitting.evaluation import MIN_RESOLVED
from ..fitting.hyperparameters import HypSource
from ..fitting.problem import FitProblem, build_problem
from ..fitting.refit import refit_anchors
from ..ops.device import Device, limit_threads
from ..ops.metrics import Metric
from ..ops.validation import MAX_ANCHORS, ArrayLike, Scales, Sizes, as_strides, check_above, check_count
from .input_size import Recommendation, recommend_input
from .metrics import scores_to_dict

_MAX_DEFAULT_PER_LAYER = 6
_P2_STRIDE = 4
_MAX_PER_LAYER = 64
_IOU_TOLERANCE = 0.05

_Head = tuple[int, list[float]]  # the total anchor count, and the strides


class SweepRow(NamedTuple):
    """One candidate, as plain numbers, so that a list of rows is input for a DataFrame.

    The scores are under the sweep's metric, weights and scales.
    """

    n: int
    img_size: float
    dropped: float
    resolved: float
    bpr: float
    aat: float
    fitness: float
    mean_iou: float | None
    recommended: bool
    anchors: list[list[list[float]]]  # one layer of all the (width, height) pairs, in pixels
    strides: list[float]
    relative_pixels: float  # of the input, relative to the current setting
    relative_predictions: float  # grid cells times anchors over all layers, relative to the current setting

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that are not None."""
        return {key: value for key, value in self._asdict().items() if value is not None}


class Sweep(list[SweepRow]):
    """The rows of a sweep. `reasons` has the lines that explain the recommended one."""

    reasons: Sequence[str] = ()

    def to_text(self) -> str:
        """Return what `autoanchor sweep` prints."""
        if not self:
            return "[]"
        header, *lines = format_table("size", [(f"{row.img_size:g}", _get_columns(row)) for row in self]).splitlines()
        lines = [f"{line}  <- recommended" if row.recommended else line for line, row in zip(lines, self)]
        note = "Pixels and predictions are relative to the current setting. A better fit does not imply a higher mAP."
        if self[0].mean_iou is None:
            note += (
                "\n`dropped` labels fail the trainer's box filter. Of the labels over 2 px, `resolved` match on "
                "a suitable stride."
            )
        return "\n".join(["\n- ".join(self.reasons), "", header, *lines, "", note])

    def __repr__(self) -> str:
        return self.to_text()


@limit_threads()
def sweep_anchors(
    wh: Sizes,
    counts: Iterable[int] | None = None,
    img_sizes: Sequence[float] | None = None,
    *,
    img_size: InputSize | None = None,
    strides: ArrayLike | None = None,
    per_layer: int = 3,
    plain: bool = False,
    hyp: HypSource | None = None,
    max_aspect: float | None = None,
    rect: bool | None = None,
    thr: float | None = None,
    metric: Metric = "ratio",
    weights: ArrayLike | str | None = None,
    scales: Scales | None = None,
    device: Device | None = None,
    seed: int = 0,
    gen: int = 1000,
    recall_weight: float | None = None,
    effort: int | None = None,
) -> Sweep:
    """Refit anchors for each anchor count and image size, and mark the row that is nearest to the recommendation.

    Args:
        wh: `Boxes`, a dataset, or (N, 2) pixels at `img_size`.
        counts: Total numbers of anchors. One that is not a multiple of the layer count is fitted as one layer. By
            default 1 to 6 per layer, and a head with an added layer of half the finest stride.
        img_sizes: Long sides in pixels. By default `img_size`. If `counts` is None too, there are at most six rows,
            which vary the count, the head and the size around the recommended setting.
        img_size: The current input, as in `fit_model`.
        strides: (layers,) pixels of the current model, by default 8, 16 and 32.
        per_layer: The current model's number of anchors per layer.
        plain: As in `fit_model`.
        hyp: As in `fit_model`.
        max_aspect: As in `fit_model`.
        rect: As in `fit_model`.
        thr: As in `fit_model`.
        metric: As in `fit_model`.
        weights: "small", "balanced", or (N,) as in `fit_anchors`.
        scales: As in `fit_anchors`.
        device: As in `fit_anchors`.
        seed: As in `fit_anchors`.
        gen: As in `fit_anchors`.
        recall_weight: As in `fit_by_layer`.
        effort: As in `fit_anchors`.

    Returns:
        A list of `SweepRow`, ordered by image size and then by count, which prints as a table.

    Raises:
        ValueError: If an argument has a wrong shape or value.
    """
    check_count(per_layer, "per_layer", 1, _MAX_PER_LAYER)
    problem = build_problem(
        wh,
        name="wh",
        img_size=img_size,
        strides=strides,
        hyp=hyp,
        thr=thr,
        max_aspect=max_aspect,
        rect=rect,
        metric=metric,
        plain=plain,
        weights=weights,
        scales=scales,
        device=device,
    )
    settings = {"seed": seed, "gen": gen, "recall_weight": recall_weight, "effort": effort}
    return sweep_problem(problem, per_layer, counts, img_sizes, **settings)


@limit_threads()
def sweep_problem(
    problem: FitProblem,
    per_layer: int,
    counts: Iterable[int] | None,
    img_sizes: Sequence[float] | None,
    **settings: Any,
) -> Sweep:
    """`sweep_anchors` on a built problem. `settings` are those of `refit_anchors`."""
    model_strides = as_numbers(problem.strides)
    (current,) = as_numbers(problem.strides.new_tensor([max(problem.boxes.input_size)]))
    advised = Recommendation(round(current))
    if problem.rule.is_ratio:  # detectors with another metric do not have yolov5's filter and layers
        advised = recommend_input(problem.boxes, problem.hyp, model_strides)
    advised_size = advised.img_size if advised.reasons else current
    if counts is None and img_sizes is None:
        variants = _list_default_variants(problem, per_layer, current, advised_size)
    else:
        if np.ndim(img_sizes) > 1:  # type: ignore[arg-type]
            raise ValueError(f"img_sizes must be a list of long sides, got {img_sizes!r}")
        sizes = [current] if img_sizes is None else np.ravel(img_sizes).tolist()
        for size in sizes:
            check_above(size, "img_sizes", 0)
        heads = _list_heads(counts, model_strides, per_layer, problem.rule.is_ratio)
        variants = [(size, head) for size in sizes for head in heads]

    @lru_cache(1)  # consecutive rows share the problem's cached sizes
    def build_variant(size: float, strides: tuple[float, ...]) -> FitProblem:
        boxes = as_boxes(problem.boxes, [side * size / current for side in problem.boxes.input_size])
        return replace(problem, boxes=boxes, strides=as_strides(strides))

    rows = []
    current_predictions = _count_predictions(per_layer * len(model_strides), model_strides)
    for size, (n, head) in track_progress(variants, "Sweeping", " fits"):
        variant = build_variant(size, tuple(head))
        result = refit_anchors(variant, n // len(head), **settings).evaluation
        scores = result.weighted_scores
        pixels = (size / current) ** 2
        rows.append(
            SweepRow(
                n=n,
                img_size=size,
                dropped=round(measure_dropped(variant.boxes.wh, variant.hyp).total, 6),
                resolved=round(result.resolved, 6),
                **scores_to_dict(scores),
                mean_iou=round(float(scores.mean_best), 6) if problem.rule.is_iou else None,
                recommended=False,
                anchors=as_numbers(result.anchors.reshape(1, -1, 2)),
                strides=head,
                relative_pixels=round(pixels, 6),
                relative_predictions=round(pixels * _count_predictions(n, head) / current_predictions, 6),
            )
        )
    if not rows:
        return Sweep()

    size = min((row.img_size for row in rows), key=lambda size: _rank_upward(size, advised_size))
    candidates = [row for row in rows if row.img_size == size]
    candidates = [row for row in candidates if len(row.strides) == len(model_strides)] or candidates
    selected, criterion = _select_count(candidates, per_layer)
    sweep = Sweep(row._replace(recommended=row is selected) for row in rows)
    nearest = "" if size == advised_size else f" (the nearest in this table to the recommended {advised_size:g})"
    sweep.reasons = [
        f"Recommended: --img-size {size:g}{nearest}, strides {' '.join(map(str, selected.strides))}, and {selected.n} "
        f"anchors, {criterion}.",
        *advised.reasons,
    ]
    return sweep


def _count_predictions(n: int, strides: list[float]) -> float:
    return n / len(strides) * sum(stride**-2 for stride in strides)


def _list_default_variants(
    problem: FitProblem, per_layer: int, current_size: float, advised_size: float
) -> list[tuple[float, _Head]]:
    """Return at most six image sizes and heads, each of which changes one setting of the recommended one."""
    strides = as_numbers(problem.strides)
    heads = _list_heads(None, strides, per_layer, problem.rule.is_ratio)
    if not problem.rule.is_ratio:  # only the count is selected
        return [(current_size, head) for head in heads[-_MAX_DEFAULT_PER_LAYER:]]

    first_count = max(per_layer - 1, 1)
    nearby_heads = [(len(strides) * count, strides) for count in range(first_count, first_count + 3)]
    nearby_heads += [head for head in heads if head[1] != strides]
    if problem.factors != [1]:  # the range of multi-scale training is for the current size
        return [(current_size, head) for head in nearby_heads]
    other_sizes = sorted({current_size // 2, current_size, current_size * 2} - {advised_size})[-2:]
    variants = [(advised_size, head) for head in nearby_heads]
    variants += [(size, (len(strides) * per_layer, strides)) for size in other_sizes]
    return sorted(variants, key=lambda variant: variant[0])


def _list_heads(counts: Iterable[int] | None, strides: list[float], per_layer: int, can_add_layer: bool) -> list[_Head]:
    if counts is None:
        heads = [(len(strides) * count, strides) for count in range(1, max(_MAX_DEFAULT_PER_LAYER, per_layer) + 1)]
        if can_add_layer and min(strides) > _P2_STRIDE:
            heads.append((per_layer * (len(strides) + 1), as_numbers(as_strides([min(strides) / 2, *sorted(strides)]))))
        return heads
    if not isinstance(counts, Iterable):
        raise ValueError(f"counts must be a list of anchor counts, got {counts!r}")
    counts = list(counts)
    for n in counts:
        check_count(n, "counts", 1, MAX_ANCHORS)
    return [(int(n), [min(strides)] if n % len(strides) else strides) for n in counts]


def _select_count(rows: list[SweepRow], per_layer: int) -> tuple[SweepRow, str]:
    """Return a row and the criterion that selected it. More anchors fit better, but have not trained better."""
    if rows[0].mean_iou is not None:
        min_iou = max(row.mean_iou or 0 for row in rows) - _IOU_TOLERANCE
        selected = min((row for row in rows if (row.mean_iou or 0) >= min_iou), key=lambda row: row.n)
        return selected, f"the fewest within {_IOU_TOLERANCE} of the best mean IoU"
    criterion = f"a BPR above {MIN_BPR:g} and a `resolved` of at least {MIN_RESOLVED:g}"
    passing = [row for row in rows if row.bpr > MIN_BPR and row.resolved >= MIN_RESOLVED]
    if not passing:
        return max(rows, key=lambda row: (row.bpr + row.resolved, -row.n)), f"which come nearest to {criterion}"
    return min(passing, key=lambda row: _rank_upward(row.n / len(row.strides), per_layer)), f"which reach {criterion}"


def _rank_upward(value: float, start: float) -> tuple[bool, float]:
    """Return a key that sorts upward from `start`, and then downward from it."""
    return value < start, abs(value - start)


def _get_columns(row: SweepRow) -> dict[str, float | str]:
    setting: dict[str, float | str] = {"strides": ",".join(map(str, row.strides)), "anchors": row.n}
    setting |= {"pixels": f"{row.relative_pixels:.2f}x", "predictions": f"{row.relative_predictions:.2f}x"}
    if row.mean_iou is not None:
        return {**setting, "mean_iou": row.mean_iou}
    return {**setting, "dropped": row.dropped, "resolved": row.resolved, **scores_to_dict(row)}
