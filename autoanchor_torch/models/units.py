"""Whether a head's `anchors` tensor is in pixels or in grid units."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..ops.layers import get_default_strides

PIXELS = "pixels"
GRID = "grid"

# Limits on the longest side if the values were grid units, in grid cells of the largest stride, or of 32 px.
_MAX_USUAL_CELLS = 40  # the width of a 1280 px input
_MAX_PLAUSIBLE_CELLS = 128  # the width of a 4096 px input


def are_close(first: Tensor, second: Tensor) -> bool:
    """Return whether anchors are equal within 1%, which allows for half precision."""
    return torch.allclose(first, second, rtol=0.01, equal_nan=True)


def get_declared_unit(module: Any) -> str | None:
    """Return the unit that `module.anchor_unit` specifies, if any."""
    unit = getattr(module, "anchor_unit", None)
    if unit not in (None, PIXELS, GRID):
        raise ValueError(f"anchor_unit must be {PIXELS!r} or {GRID!r}, got {str(unit)[:60]!r}")
    return unit


def has_grid_cache(module: Any) -> bool:
    """Return whether `anchor_grid` is a list, which yolov5 fills with `anchors` times the stride."""
    return isinstance(getattr(module, "anchor_grid", None), list)


def match_unit(values: Tensor, strides: Tensor | None, references: Iterable[Tensor]) -> str | None:
    """Return the unit in which `values` (layers, per layer, 2) equal one of `references`, which are in pixels."""
    for pixels in references:
        is_pixels = are_close(values, pixels)
        is_grid = strides is not None and are_close(values * strides.view(-1, 1, 1), pixels)
        if is_pixels != is_grid:  # zeros are equal in both units
            return PIXELS if is_pixels else GRID
    return None


def infer_unit(values: Tensor, strides: Tensor | None) -> str | None:
    """Return the unit that the sizes of `values` (layers, per layer, 2) imply, or None if it is ambiguous."""
    if strides is None:
        strides = get_default_strides(len(values))
    longest_side = float((values.nan_to_num(posinf=0) * strides.view(-1, 1, 1)).max())
    cell_count = longest_side / max(float(strides.max()), 32)
    if cell_count > _MAX_PLAUSIBLE_CELLS:
        return PIXELS
    if cell_count <= _MAX_USUAL_CELLS or values.min() < 1:
        return GRID
    return None
