"""The recommended image size, from the labels and the images' native size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._formatting import format_percent
from ..datasets.boxes import Boxes
from ..fitting.augmentation import MAX_DROPPED, Dropped, find_min_img_size, measure_dropped
from ..fitting.hyperparameters import Hyp

# Fractions of the labels.
_MIN_SMALL_FRACTION = 0.001  # dropped as too small, for the image size to be the cause
_MAX_SUBCELL_FRACTION = 0.25

MAX_RECOMMENDED_SIZE = 1280  # pixels; the largest input of yolov5's pretrained models
_SAMPLED_SHAPES = 200
_ROUNDING_MARGIN = 1 - 1e-5  # a side of exactly one stride may be slightly shorter in float32


class Recommendation(NamedTuple):
    img_size: int  # the long side in pixels
    add_layer: bool = False  # never, since a finer layer gains too little mAP: see docs/training.md
    reasons: Sequence[str] = ()  # why `img_size` differs from the current size


def drops_small_labels(dropped: Dropped) -> bool:
    """Return whether the trainer's filter drops over 1% of the labels, and a larger image size would keep more."""
    return dropped.total > MAX_DROPPED and dropped.too_small > _MIN_SMALL_FRACTION


def recommend_input(boxes: Boxes, hyp: Hyp, strides: Sequence[float], dropped: Dropped | None = None) -> Recommendation:
    """Recommend the current image size or, if the images are downscaled, a larger one up to their native size.

    At that size 75% of the labels span a grid cell, and 99% pass the trainer's filter, as far as the limit allows.
    """
    current = round(max(boxes.input_size))
    finest = min(strides)
    coarsest = max(strides)

    def round_up(size: float) -> int:
        return math.ceil(math.ceil(size / coarsest) * coarsest)

    shapes = boxes.sample_labels(_SAMPLED_SHAPES).shapes
    native = current if shapes is None else round(_get_quantile(np.maximum(*shapes.numpy().T), 0.5))
    if min(native, MAX_RECOMMENDED_SIZE) <= current:
        return Recommendation(current)

    # The size that each criterion requires, and what the current size does to the labels.
    requirements = []
    short_sides = np.minimum(*boxes.wh.numpy().T)
    cell_size = current * finest * _ROUNDING_MARGIN / max(_get_quantile(short_sides, _MAX_SUBCELL_FRACTION), 1e-6)
    if cell_size > current:
        fraction = format_percent(np.count_nonzero(short_sides < finest) / len(boxes))
        effect = f"{fraction} of the labels with a side shorter than the finest stride, {finest:g} px"
        requirements.append((round_up(cell_size), effect))
    if dropped is None:
        dropped = measure_dropped(boxes.wh, hyp)
    if drops_small_labels(dropped):
        effect = f"{format_percent(dropped.too_small)} of the labels too small for the trainer's augmentation"
        requirements.append((find_min_img_size(boxes, hyp, coarsest), effect))

    required_size, effect = max(requirements, key=lambda requirement: requirement[0], default=(current, ""))
    size = min(required_size, round_up(min(native, MAX_RECOMMENDED_SIZE)))
    if size <= current:
        return Recommendation(current)
    reason = (
        f"Downscaling the {native} px images to {current} leaves {effect}: train at --img-size {size} "
        f"({(size / current) ** 2:.2g}x the input pixels)"
    )
    return Recommendation(size, reasons=[reason])


def _get_quantile(values: np.ndarray, fraction: float) -> float:
    index = int(fraction * len(values))
    return float(np.partition(values, index)[index])
