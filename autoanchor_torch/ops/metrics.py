"""Similarity of boxes and anchors, the rule for a match, and weights for boxes.

Inside the package sizes are "sides", with widths and heights on the first axis, because a last axis of 2 is slow.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Union

import torch
from torch import Tensor

from .device import is_out_of_memory
from .validation import ArrayLike, Sizes, as_anchors, as_sizes, check_above

MIN_SIDE = 2.0
"""Pixels. yolov5's minimum side of an anchor. Its fitness skips boxes with both sides shorter."""

TINY_SIDE = 3.0
"""Pixels. yolov5 warns of labels with a shorter side."""

MAX_DECODED_RATIO = 4.0
"""yolov5's head decodes a side as at most this many times its anchor's."""

Metric = Union[str, Callable[[Tensor, Tensor], Tensor]]
"""A name, or a function from boxes (N, 2) and anchors (n, 2) to scores (N, n) from 0 to 1."""

Similarity = Callable[[Tensor, Tensor], Tensor]
"""A metric on sides: from boxes (2, N) and anchors (2, ...) to a new tensor of scores (..., N)."""


class MatchRule(NamedTuple):
    """A box and an anchor match if their similarity is above 1 / `thr`."""

    similarity: Similarity
    thr: float

    @classmethod
    def from_metric(cls, metric: Metric = "ratio", thr: float = 4.0) -> MatchRule:
        check_above(thr, "thr", 1)
        return cls(_get_similarity(metric), float(thr))

    @property
    def cutoff(self) -> float:
        return 1 / self.thr

    @property
    def is_ratio(self) -> bool:
        """Whether this is yolov5's rule. Detectors with another metric assign every box to its best anchor."""
        return self.similarity is compute_ratio

    @property
    def is_iou(self) -> bool:
        return self.similarity is compute_iou


def ratio_metric(wh: Sizes, anchors: ArrayLike) -> Tensor:
    """Compute yolov5's score: the smaller of the width and height ratios, each taken as smaller over larger.

    Args:
        wh: (N, 2) widths and heights.
        anchors: (..., n, 2) in the same unit.

    Returns:
        (..., N, n) scores from 0 to 1, on the device of `wh`.

    Raises:
        ValueError: If a shape is wrong.
    """
    return _score_pairs(compute_ratio, wh, anchors)


def iou_metric(wh: Sizes, anchors: ArrayLike) -> Tensor:
    """Compute the intersection over union of boxes and anchors that have the same center.

    Args:
        wh: (N, 2) widths and heights.
        anchors: (..., n, 2) in the same unit.

    Returns:
        (..., N, n) scores from 0 to 1, on the device of `wh`.

    Raises:
        ValueError: If a shape is wrong.
    """
    return _score_pairs(compute_iou, wh, anchors)


def small_object_weights(wh: Sizes) -> Tensor:
    """Weight each box by the inverse square root of its area.

    Args:
        wh: (N, 2) pixels.

    Returns:
        (N,) weights for `fit_anchors` and `score_anchors`.

    Raises:
        ValueError: If `wh` has another shape.
    """
    return torch.mul(*as_sizes(wh).float().clamp_min(MIN_SIDE).unbind(1)).rsqrt().nan_to_num(0.0)


def class_balanced_weights(cls: ArrayLike) -> Tensor:
    """Weight the boxes so that every class has the same total.

    Args:
        cls: (N,) class indices.

    Returns:
        (N,) weights for `fit_anchors` and `score_anchors`.
    """
    classes = cls if isinstance(cls, Tensor) else torch.as_tensor(cls, device="cpu")
    _, index, counts = classes.unique(return_inverse=True, return_counts=True)
    return counts.float().reciprocal()[index]


def compute_ratio(boxes: Tensor, anchors: Tensor) -> Tensor:
    width_ratio, height_ratio = boxes.view(2, *[1] * (anchors.ndim - 1), -1) / anchors.unsqueeze(-1)
    # Rounding is monotonic, so one reciprocal gives bit for bit what yolov5 gets from two.
    return torch.maximum(width_ratio, height_ratio).reciprocal_().clamp_max_(width_ratio.clamp_max_(height_ratio))


def compute_iou(boxes: Tensor, anchors: Tensor) -> Tensor:
    (width, height), (anchor_width, anchor_height) = boxes, anchors.unsqueeze(-1)
    overlap = torch.minimum(width, anchor_width).mul_(torch.minimum(height, anchor_height))
    return overlap / (width * height + anchor_width * anchor_height).sub_(overlap)


def as_box_sides(wh: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert boxes (N, 2) to new, contiguous sides (2, N). A NaN or infinite side becomes negative."""
    return torch.stack(wh.unbind(1)).to(dtype).nan_to_num_(-1.0, -1.0, -1.0)


def as_anchor_sides(anchors: Tensor, wh: Tensor) -> Tensor:
    """Convert anchors (..., n, 2) to sides (2, ..., n) with the device and score dtype of the boxes `wh`."""
    # A placeholder anchor has zero width, and 0 / 0 would be NaN.
    return anchors.to(wh.device, get_score_dtype(wh)).movedim(-1, 0).clamp_min(1e-15).contiguous()


def get_score_dtype(wh: Tensor) -> torch.dtype:
    return torch.promote_types(wh.dtype, torch.float32)


def _score_pairs(similarity: Similarity, wh: Sizes, anchors: ArrayLike) -> Tensor:
    sizes = as_sizes(wh)
    sides = as_box_sides(sizes, get_score_dtype(sizes)).clamp_min_(0)
    return similarity(sides, as_anchor_sides(as_anchors(anchors), sizes)).mT.contiguous()


def _get_similarity(metric: Metric) -> Similarity:
    if metric in ("ratio", ratio_metric):
        return compute_ratio
    if metric in ("iou", iou_metric):
        return compute_iou
    if not callable(metric):
        raise ValueError(f"metric must be 'ratio', 'iou' or a function, got {metric!r}")

    def compute_custom(boxes: Tensor, anchors: Tensor) -> Tensor:
        expected = (boxes.shape[1], anchors[0].numel())
        try:
            scores = metric(boxes.T, anchors.flatten(1).T)
        except (RuntimeError, IndexError) as error:
            if is_out_of_memory(error):
                raise
            raise ValueError(
                f"metric failed on {expected[0]} boxes and {expected[1]} anchors ({error}). It is called on merged "
                "boxes, so it must depend only on its arguments: pass per-box values as weights"
            ) from error
        if scores.shape != expected:
            raise ValueError(f"metric must return shape (boxes, anchors) = {expected}, got {tuple(scores.shape)}")
        scores = scores.T.to(boxes.dtype, copy=True)
        if not (scores.amin() > -1e-4 and scores.amax() < 1 + 1e-4):
            raise ValueError(
                f"metric must return scores from 0 to 1, got {scores.amin():.4g} to {scores.amax():.4g}: rescale it"
            )
        return scores.reshape(*anchors.shape[1:], -1)

    return compute_custom
