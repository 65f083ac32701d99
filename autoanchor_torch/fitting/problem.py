"""`build_problem`: the one place where the arguments, a dataset and a model become the problem to solve."""

from __future__ import annotations

import numbers
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._constants import MIN_BPR
from .._logging import logger
from ..datasets.boxes import Boxes, InputSize, as_boxes
from ..models.anchors import ModelAnchors
from ..ops.device import CPU, Device, resolve_device, run_on_device, select_search_device, upload_boxes
from ..ops.histogram import Bins, BinTree, build_histogram
from ..ops.layers import COCO_STRIDES
from ..ops.metrics import MIN_SIDE, MatchRule, Metric, class_balanced_weights, compute_ratio, small_object_weights
from ..ops.validation import ArrayLike, Scales, as_scale_factors, as_strides, as_weights, check_above, check_fraction
from .augmentation import DRAW_COUNT, Targets, sample_targets
from .density import compute_densities
from .hyperparameters import Hyp, HypSource, resolve_hyp
from .objective import LABEL_BINS, LayerMinimums, WeightedSizes, build_training_sizes, compute_layer_minimums


@dataclass(frozen=True, eq=False)
class FitProblem:
    """Labels, and what anchors should achieve on them. All tensors are on the CPU.

    Attributes:
        boxes: The labels, at the image size in effect.
        strides: (layers,) pixels.
        are_strides_assumed: Whether neither an argument nor the model specified `strides`.
        rule: The metric that a refit maximizes, and the threshold of every metric.
        hyp: The trainer's augmentation.
        min_bpr: The BPR that anchors must exceed.
        plain: Fit the labels as they are, without strides, and assign the anchors to layers by area.
        weights: (N,) how much each box counts in a refit, up to 1.
        factors: The ascending resize factors of multi-scale training, or [1].
        device: Where the labels are binned and the search runs.
        draw_count: The number of simulated `targets`.
    """

    boxes: Boxes
    strides: Tensor
    are_strides_assumed: bool
    rule: MatchRule
    hyp: Hyp
    min_bpr: float
    plain: bool
    weights: Tensor | None
    factors: list[float]
    device: torch.device
    draw_count: int = DRAW_COUNT

    @property
    def ratio_rule(self) -> MatchRule:
        """Anchors pass or fail by yolov5's rule on the unweighted labels, whatever a refit maximizes."""
        return MatchRule(compute_ratio, self.rule.thr)

    @cached_property
    def uses_strides(self) -> bool:
        """Whether the strides limit a refit. Detectors with another metric need not have yolov5's strides."""
        if self.plain or len(set(self.strides.tolist())) == 1:
            return False
        return self.rule.is_ratio or not self.are_strides_assumed

    @property
    def is_by_layer(self) -> bool:
        """Whether a refit uses the default objective."""
        return self.uses_strides and self.rule.is_ratio

    @cached_property
    def short_sides(self) -> Tensor:
        return torch.minimum(*self.boxes.wh.unbind(1))

    @cached_property
    def max_label(self) -> Tensor:
        """(2,) the largest width and the largest height."""
        return torch.stack([side.max() for side in self.boxes.wh.unbind(1)])

    @cached_property
    def input_size(self) -> Tensor:
        """(2,) pixels. Plain sizes may exceed the default input size."""
        return self.max_label.new_tensor(self.boxes.input_size).maximum(self.max_label)

    @property
    def max_factor(self) -> float:
        """The largest factor by which the network sees the labels enlarged, in training or in inference."""
        return max(1, self.factors[-1])

    @cached_property
    def unmatchable_count(self) -> int:
        """The number of boxes that no anchor of at least 2 px matches."""
        return int((self.short_sides <= MIN_SIDE / self.rule.thr).count_nonzero())

    @property
    def max_bpr(self) -> float:
        return 1 - self.unmatchable_count / len(self.boxes)

    @cached_property
    def targets(self) -> Targets:
        return sample_targets(self.boxes, self.hyp, self.factors, self.draw_count)

    @cached_property
    def label_bins(self) -> Bins:
        return bin_labels(self.boxes.wh, self.weights, LABEL_BINS, self.device)

    @cached_property
    def training_sizes(self) -> WeightedSizes:
        """The sizes that the default objective fits."""
        return build_training_sizes(self.label_bins, self.input_size, float(self.strides.min()), self.hyp)

    @cached_property
    def layer_minimums(self) -> LayerMinimums:
        """The default objective's limits, in the order of `strides`."""
        return compute_layer_minimums(self.strides, compute_densities(self.boxes, self.strides))

    def sample_labels(self, max_count: int) -> FitProblem:
        """Return the unweighted problem on at most `max_count` evenly spaced labels, for quick estimates."""
        boxes = self.boxes.sample_labels(max_count)
        return replace(self, boxes=boxes, weights=None, device=CPU, draw_count=2 * max_count)

    def explain_unreachable_bpr(self) -> str | None:
        """Return why no refit can exceed `min_bpr`, or None if one may."""
        if self.max_bpr > self.min_bpr:
            return None
        if not self.unmatchable_count:
            return f"No anchors can pass, since BPR cannot exceed {self.min_bpr:g}"
        return (
            f"No anchors of at least {MIN_SIDE:g} px can pass, since {self.unmatchable_count:,} of {len(self.boxes):,} "
            f"labels have a side of {MIN_SIDE / self.rule.thr:.2g} px or less. Smaller anchors would not help, as the "
            f"trainer drops boxes of {MIN_SIDE:g} px or less: use a larger image size, or remove those labels"
        )


def build_problem(
    data: Any,
    model: ModelAnchors | None = None,
    *,
    name: str = "boxes",
    allow_empty: bool = False,
    img_size: InputSize | None = None,
    strides: ArrayLike | None = None,
    default_strides: ArrayLike = COCO_STRIDES,
    hyp: HypSource | None = None,
    thr: float | None = None,
    max_aspect: float | None = None,
    rect: bool | None = None,
    metric: Metric = "ratio",
    min_bpr: float = MIN_BPR,
    plain: bool = False,
    weights: ArrayLike | str | None = None,
    scales: Scales | None = None,
    device: Device | None = None,
    model_device: torch.device = CPU,
) -> FitProblem:
    """Take each setting from the first that specifies it: an argument, the dataset, the model, or the default.

    Args:
        data: Anything that `as_boxes` takes. `name` is its parameter in error messages.
        model: The model, whose layers are in the order of `strides` if those are given.
        allow_empty: Accept a dataset without labels.
        default_strides: (layers,) pixels, if there is no model.
        model_device: The GPU to prefer if only the number of boxes selects CUDA.

    The other arguments are those of `fit_model`.
    """
    # These raise before a long scan of the dataset.
    check_fraction(min_bpr, "min_bpr")
    factors = as_scale_factors(scales)
    similarity = MatchRule.from_metric(metric).similarity
    if thr is not None:
        check_above(thr, "thr", 1)
    if device is not None:
        device = resolve_device(device)

    are_strides_assumed = strides is None and (model is None or model.strides is None)
    if strides is None and model is not None:
        strides = model.as_built().strides
    layer_strides = as_strides(default_strides if strides is None else strides)

    boxes = resolve_boxes(data, model, img_size, name=name, allow_empty=allow_empty)
    hyperparameters = resolve_hyp(
        hyp,
        boxes.source_dataset,
        model.hyp if model else None,
        anchor_t=thr,
        max_aspect=max_aspect,
        rect=rect,
        has_polygons=boxes.has_polygons,
    )
    data_device = data.device if isinstance(data, Tensor) else CPU
    return FitProblem(
        boxes=boxes,
        strides=layer_strides,
        are_strides_assumed=are_strides_assumed,
        rule=MatchRule(similarity, hyperparameters.anchor_t),
        hyp=hyperparameters,
        min_bpr=min_bpr,
        plain=plain,
        weights=select_weights(weights, boxes) if len(boxes) else None,
        factors=factors,
        device=select_search_device(device, data_device, len(boxes), model_device),
    )


def resolve_boxes(
    data: Any, model: ModelAnchors | None, img_size: InputSize | None, name: str = "boxes", allow_empty: bool = False
) -> Boxes:
    """Return the boxes of `data` at `img_size`, or else at the dataset's size, the model's, or 640 px."""
    model_size = model.img_size if model else None
    if img_size is not None or isinstance(data, Boxes):
        boxes = as_boxes(data, img_size, allow_empty=allow_empty, name=name)
        if img_size is None and model_size and max(model_size) != max(boxes.input_size):
            logger.warning(
                f"the boxes were loaded at {max(boxes.input_size):g} px and are used at that size, although the "
                f"model's is {max(model_size)} px"
            )
        return boxes
    # Only reading a composed dataset, such as a `Subset`, reveals the trainer's dataset inside it.
    boxes = as_boxes(data, model_size, allow_empty=allow_empty, name=name)
    dataset_size: Any = getattr(boxes.source_dataset, "img_size", None)
    if isinstance(dataset_size, numbers.Integral):
        return as_boxes(boxes, (int(dataset_size), int(dataset_size)), allow_empty=allow_empty, name=name)
    return boxes


def log_assumed_strides(problem: FitProblem) -> None:
    if problem.are_strides_assumed and len(problem.strides) > 1:
        strides = " ".join(f"{stride:g}" for stride in problem.strides.tolist())
        logger.info(f"Assuming strides {strides}: if they differ, pass --strides or set the head's `stride`")


def bin_labels(wh: Tensor, weights: Tensor | None, bin_count: int, device: torch.device) -> Bins:
    """Merge the boxes `wh` (N, 2) into bins on the CPU, accumulating them on `device`."""
    histogram = run_on_device(device, lambda used: build_histogram(upload_boxes(wh, used), weights).cpu())
    return BinTree(histogram).cut(bin_count)


def select_weights(weights: ArrayLike | str | None, boxes: Boxes) -> Tensor | None:
    """Validate `weights`, and return those (N,) of `boxes` on the CPU, without the rows skipped as invalid."""
    if weights is None:
        return None
    if isinstance(weights, str):
        if weights == "small":
            return as_weights(small_object_weights(boxes.wh), len(boxes))
        if weights == "balanced":
            return as_weights(class_balanced_weights(boxes.cls), len(boxes))
        raise ValueError(f"weights must be 'small', 'balanced' or one number for each box, got {weights!r}")
    validated = as_weights(weights, boxes.input_row_count or len(boxes))
    assert validated is not None
    if boxes.input_row_count:
        return validated.cpu()[boxes.row - 1]
    return validated.cpu()
