"""Anchors by output layer: (layers, per layer, 2) in pixels."""

from __future__ import annotations

import torch
from torch import Tensor

from .validation import MAX_STRIDE

COCO_STRIDES = 8.0, 16.0, 32.0
COCO_ANCHORS = (
    ((10, 13), (16, 30), (33, 23)),
    ((30, 61), (62, 45), (59, 119)),
    ((116, 90), (156, 198), (373, 326)),
)
"""The anchors of yolov5's three-layer models."""


def sort_by_area(anchors: Tensor) -> Tensor:
    """Sort each set of `anchors` (..., n, 2) by ascending area."""
    return anchors.take_along_dim(torch.mul(*anchors.unbind(-1)).argsort(stable=True).unsqueeze(-1), -2).contiguous()


def assign_to_layers(anchors: Tensor, strides: Tensor) -> Tensor:
    """Split `anchors` (n, 2) among layers of `strides` (layers,), the first going to the smallest stride.

    Old trainers compare the first anchor with the last, so the order within a layer follows the strides too.
    """
    rank = strides.argsort(stable=True).argsort()
    layers = anchors.reshape(len(strides), -1, 2)[rank.to(anchors.device)]
    return layers.flip(1) if strides[0] > strides[-1] else layers


def get_default_strides(layer_count: int) -> Tensor:
    """Return 8, 16, 32 and so on."""
    return (8 * torch.arange(layer_count, dtype=torch.float32, device="cpu").exp2()).clamp_max(MAX_STRIDE)


def get_min_resolved_sides(strides: Tensor) -> Tensor:
    """Return the short side that a box needs for each layer to resolve it: the stride, or 0 on the finest layer."""
    return strides * (strides > strides.min())


def is_order_reversed(anchors: Tensor, strides: Tensor) -> bool:
    """Return whether mean area and stride change in opposite directions from the first layer to the last."""
    areas = anchors.prod(2).mean(1)
    return float(areas[-1] - areas[0]) * float(strides[-1] - strides[0]) < 0


def is_reversed_in_grid_units(anchors: Tensor, strides: Tensor) -> bool:
    """Return whether v6.0 and v6.1 would reverse the layers: they compare the first and last anchor in grid units."""
    return is_order_reversed((anchors / strides.view(-1, 1, 1)).view(-1, 1, 2), strides)


def are_misplaced(anchors: Tensor, strides: Tensor) -> bool:
    """Return whether a layer's anchors are over 10% larger and thicker than those of a coarser layer."""
    sizes = torch.stack([anchors.prod(2).sqrt(), anchors.amin(2)]).mean(2)[:, strides.argsort()]
    return bool((sizes[:, :-1] > 1.1 * sizes[:, 1:]).all(0).any())


def are_placeholders(anchors: Tensor) -> bool:
    """Return whether a side is not positive and finite. `anchors: 3` gives every layer (0, 1), (2, 3), (4, 5)."""
    return not bool(((anchors > 0) & anchors.isfinite()).all())


def make_placeholders(layer_count: int, per_layer: int) -> Tensor:
    return torch.arange(2 * per_layer, dtype=torch.float32, device="cpu").view(1, -1, 2).repeat(layer_count, 1, 1)
