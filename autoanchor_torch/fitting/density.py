"""How densely the labels fill their images, in units of each layer's stride."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..datasets.boxes import Boxes

WINDOW_STRIDES = 8
"""The side of the square in which a label's neighbors are counted."""


def compute_densities(boxes: Boxes, strides: Tensor) -> Tensor:
    """Return a density (layers,) from 0 to 1 for each of `strides` (layers,), or 1 if the boxes' images are unknown.

    A label's density is the expected number of other labels in a window around it, up to 1, if the labels of its image
    were spread evenly over the input. The result is the mean over the labels, and does not depend on their order.
    """
    box_counts = boxes.count_boxes_per_image()
    if box_counts is None or not len(boxes):
        return torch.ones_like(strides)
    image_counts = np.bincount(box_counts)
    (distinct_counts,) = image_counts.nonzero()
    label_counts = distinct_counts * image_counts[distinct_counts]
    width, height = boxes.input_size
    window_fractions = (WINDOW_STRIDES * strides.numpy()) ** 2 / (width * height)
    neighbor_counts = np.minimum(window_fractions[:, None] * (distinct_counts - 1), 1)
    return strides.new_tensor((neighbor_counts * label_counts).sum(1) / label_counts.sum())
