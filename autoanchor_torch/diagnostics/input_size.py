"""The recommended image size and finest layer, from the labels alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._formatting import format_percent
from ..datasets.boxes import Boxes
from ..fitting.augmentation import (
    MAX_DROPPED,
    Dropped,
    find_min_img_size,
    measure_dropped,
)
from ..fitting.hyperparameters import Hyp
from ..ops.metrics import MIN_SIDE

# Fractions of the labels.
_MIN_SMALL_FRACTION = 0.001  # dropped as too small, for a larger size to be the remedy
_MAX_SUBCELL_FRACTION = 0.25

_MAX_RECOMMENDED_SIZE = 1280  # pixels; the largest input of yolov5's pretrained models
_SAMPLED_SHAPES = 200


class Recommendation(NamedTuple):
    img_size: int  # the long side in pixels
    add_layer: bool  # a layer of half the finest stride, which is P2 in yolov5
    reasons: list[str]  # lines of advice; none if the current setting is recommended and drops few labels


def recommend_input(boxes: Boxes, hyp: Hyp, strides: Sequence[float], dropped: Dropped | None = None) -> Recommendation:
    """Recommend an image size, and whether to add a finer layer, from the labels alone.

    The size lets 99% of the labels pass the trainer's filter. It also makes 75% of them span a grid cell, as far as the
    images' native size allows. If it cannot, a finer layer is recommended. docs/labels.md has the complete rule.
    """
    current = round(max(boxes.input_size))
    finest, coarsest = min(strides), max(strides)
    dropped = measure_dropped(boxes.wh, hyp) if dropped is None else dropped
    shapes = boxes.sample_labels(_SAMPLED_SHAPES).shapes
    native = current if shapes is None else round(_get_quantile(np.maximum(*shapes.numpy().T), 0.5))
    short_sides = np.minimum(*boxes.wh.numpy().T)

    def get_fraction_under(side: float, size: float) -> float:
        return np.count_nonzero(short_sides < side * current / size) / len(boxes)

    def get_cell_size() -> float:
        return current * finest / max(_get_quantile(short_sides, _MAX_SUBCELL_FRACTION), 1e-6)

    def round_up(size: float) -> int:
        return math.ceil(math.ceil(size / coarsest) * coarsest)

    size = current
    max_size = max(current, round_up(_MAX_RECOMMENDED_SIZE))
    reasons = []
    is_dropping = dropped.total > MAX_DROPPED and dropped.too_small > _MIN_SMALL_FRACTION
    filter_size = find_min_img_size(boxes, hyp, coarsest) if is_dropping or 2 * native <= current else 0
    is_dropping = is_dropping and filter_size > current
    subcell_fraction = get_fraction_under(finest, current)
    if subcell_fraction > _MAX_SUBCELL_FRACTION and native > current:
        size = min(round_up(min(get_cell_size(), native)), max_size)
    elif 2 * native <= current:
        smaller = max(round_up(max(native, get_cell_size())), filter_size)
        size = smaller if 2 * smaller <= current else current
    if is_dropping:
        size = min(max(size, filter_size), max_size)

    change = f"--img-size {size} ({(size / current) ** 2:.2g}x the input pixels)"
    if is_dropping:
        remedy = f"use {change} to keep them"
        if filter_size > size:
            remedy = f"keeping them takes {filter_size} px, so cut the images into tiles"
            remedy += f", or use {change} to keep more" if size > current else ""
        elif size > round_up(native) and shapes is not None:
            remedy += f", although enlarging {native} px images adds no detail"
        reasons.append(
            f"{format_percent(dropped.too_small)} of the labels have a side of {MIN_SIDE:g} px or less at --img-size "
            f"{current}, so the trainer's augmentation drops them: {remedy}"
        )
    elif size > current:
        reasons.append(
            f"{format_percent(subcell_fraction)} of the labels have a side shorter than the finest stride, "
            f"{finest:g} px, because the {native} px images are downscaled to {current}: try {change}, and compare mAP"
        )
    elif size < current:
        reasons.append(
            f"The images are {native} px, so --img-size {current} enlarges them without adding detail, and the labels "
            f"are large enough without that: for faster training, try {change}, and compare mAP"
        )
    return Recommendation(size, False, reasons)


def _get_quantile(values: np.ndarray, fraction: float) -> float:
    index = int(fraction * len(values))
    return float(np.partition(values, index)[index])
