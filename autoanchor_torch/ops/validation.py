"""Conversion and validation of arguments. Each error names its parameter."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, Protocol, Union

import numpy as np
import torch
from torch import Tensor

MAX_ANCHORS = 512
MAX_STRIDE = 2**16
MAX_SCALE = 16
_SCALE_COUNT = 11

ArrayLike = Union[Tensor, np.ndarray, Sequence[Any]]
"""A tensor, an array, or nested lists of numbers."""

Scales = tuple[float, float]
"""The minimum and maximum factor by which multi-scale training resizes the boxes."""


class HasSizes(Protocol):
    @property
    def wh(self) -> Tensor: ...


Sizes = Union[ArrayLike, HasSizes]
"""Widths and heights (N, 2), or the `Boxes` that contain them."""


def as_sizes(value: Sizes, name: str = "wh") -> Tensor:
    """Convert `value` to an (N, 2) tensor of widths and heights. Errors call it `name`."""
    sizes = _as_tensor(getattr(value, "wh", value), name)
    if sizes.shape[1:] != (2,):
        raise ValueError(f"{name} must have shape (N, 2), got {tuple(sizes.shape)}")
    return sizes


def as_pixel_sizes(value: Sizes, name: str = "wh") -> Tensor:
    """Like `as_sizes`, but reject empty input and normalized sizes."""
    sizes = as_sizes(value, name)
    if not len(sizes):
        raise ValueError(f"{name} contains no boxes")
    if not any(part.float().nan_to_num(posinf=0.0).max() > 1 for part in (sizes[:1000], sizes)):
        raise ValueError(
            f"{name} must be in pixels, but no side is above 1: multiply normalized sizes by the image's size in the "
            "network's input"
        )
    return sizes


def as_anchors(value: ArrayLike) -> Tensor:
    """Convert `value` to a (..., n, 2) tensor with at least one anchor."""
    anchors = _as_tensor(value, "anchors")
    if anchors.shape[-1:] != (2,) or anchors.ndim < 2 or not anchors.numel():
        raise ValueError(f"anchors must have shape (..., n, 2) and not be empty, got {tuple(anchors.shape)}")
    return anchors


def as_layers(value: ArrayLike) -> Tensor:
    """Convert `value` to (layers, per layer, 2). A set of (n, 2) anchors is one layer."""
    anchors = as_anchors(value)
    return anchors.reshape(-1, *anchors.shape[-2:])


def as_strides(value: ArrayLike) -> Tensor:
    """Convert `value` to (layers,) float32 pixels on the CPU."""
    strides = _as_tensor(value, "strides").float().cpu()
    if strides.ndim != 1 or not len(strides) or not ((strides > 0) & (strides <= MAX_STRIDE)).all():
        raise ValueError(f"strides must be a number above 0 and up to {MAX_STRIDE} for each layer, got {value!r}")
    return strides


def as_weights(value: ArrayLike | None, box_count: int) -> Tensor | None:
    """Convert `value` to (box_count,) float32 weights with a maximum of 1."""
    if value is None:
        return None
    weights = _as_tensor(value, "weights")
    if weights.shape != (box_count,):
        raise ValueError(f"weights must have shape ({box_count},), one for each box, got {tuple(weights.shape)}")
    minimum, maximum = torch.stack(weights.aminmax()).tolist()
    if not (minimum >= 0 and 0 < maximum < math.inf):
        raise ValueError(f"weights must be finite, non-negative and not all zero, got {minimum} to {maximum}")
    return (weights.to(torch.promote_types(weights.dtype, torch.float32)) / maximum).float()


def as_scale_factors(scales: Scales | None) -> list[float]:
    """Return evenly spaced factors over the range `scales`, or [1] for None."""
    if scales is None:
        return [1.0]
    if np.shape(scales) != (2,) or not 0 < scales[0] <= scales[1] <= MAX_SCALE:
        raise ValueError(
            f"scales must be (min, max) resize factors above 0 and up to {MAX_SCALE}, such as (0.5, 1.5), got "
            f"{scales!r}. Divide sizes in pixels by the image size"
        )
    return np.linspace(float(scales[0]), float(scales[1]), _SCALE_COUNT).tolist()


def check_above(value: float, name: str, bound: float) -> None:
    if not isinstance(value, (numbers.Real, Tensor)) or not bound < value < math.inf:
        raise ValueError(f"{name} must be a finite number above {bound}, got {value!r}")


def check_fraction(value: float, name: str) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, got {value!r}")


def check_seed(seed: int) -> None:
    check_count(seed, "seed", -(2**63), 2**64 - 1)


def check_count(value: int, name: str, minimum: int = 1, maximum: float = math.inf) -> None:
    if not isinstance(value, numbers.Integral) or not minimum <= value <= maximum:
        allowed = f"of {minimum} or more" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise ValueError(f"{name} must be an integer {allowed}, got {value!r}")


def _as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, np.ndarray):  # torch takes neither reversed nor read-only arrays
        value = np.require(value, requirements=["C", "W"])
    try:
        tensor = torch.as_tensor(value, device="cpu")
        if tensor.is_floating_point() and not isinstance(value, np.ndarray):  # a list would get torch's default dtype
            return torch.as_tensor(value, dtype=torch.float32, device="cpu")
        return tensor
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"{name} must be a Tensor, an ndarray or a rectangular nested list of numbers, got {type(value).__name__}"
        ) from error
