"""Finding the modules of a built model that have anchors, and their strides."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.layers import is_order_reversed


def iter_modules(model: Any) -> Iterator[Any]:
    """Yield every module inside `model`, through any wrappers, with the head last."""
    if isinstance(model, nn.Module):
        yield from model.modules()
    else:
        yield model
    if isinstance(model, (list, tuple)):
        if model:
            yield from iter_modules(model[-1])
        return
    for name in "module", "model":
        if name in getattr(model, "__dict__", {}):
            yield from iter_modules(getattr(model, name))


def _may_have_anchors(module: Any) -> bool:
    """Return False if `module` has neither `anchors` nor `anchor_grid`, faster than a failing `nn.Module` lookup."""
    module_type: type = type(module)
    if not _has_plain_attributes(module_type):
        return True
    return any(
        "anchors" in attributes or "anchor_grid" in attributes
        for attributes in (module.__dict__, module._buffers, module._parameters)
    )


@lru_cache
def _has_plain_attributes(module_type: type) -> bool:
    """Return whether instances are modules whose anchors can only be instance attributes, buffers or parameters."""
    if getattr(module_type, "__getattr__", None) is not nn.Module.__getattr__:
        return False
    return not hasattr(module_type, "anchors") and not hasattr(module_type, "anchor_grid")


def find_dict(modules: Iterable[Any], name: str) -> dict[str, Any]:
    """Return the attribute `name` of the first of `modules` in which it is a dict, or an empty dict."""
    values = (getattr(module, "__dict__", {}).get(name) for module in modules)
    return next((value for value in values if isinstance(value, dict)), {})


def get_anchor_tensors(module: Any) -> dict[str, Tensor]:
    """Return `anchors` and then `anchor_grid` of `module` by name, where they are tensors."""
    tensors: dict[str, Tensor] = {}
    if not _may_have_anchors(module):
        return tensors
    anchors = getattr(module, "anchors", None)
    if isinstance(anchors, Tensor) and _has_anchor_shape(anchors):
        tensors["anchors"] = anchors
    anchor_grid = getattr(module, "anchor_grid", None)
    if isinstance(anchor_grid, Tensor):
        tensors["anchor_grid"] = anchor_grid
    return tensors


def _has_anchor_shape(value: Tensor) -> bool:
    """Return whether `value` has shape (n, 2), (layers, per layer, 2) or (layers, 1, per layer, 1, 1, 2)."""
    if not value.numel() or value.shape[-1:] != (2,):
        return False
    return value.ndim in (2, 3) or value.shape[1:2] + value.shape[3:] == (1, 1, 1, 2)


def select_heads(modules: list[Any]) -> list[Any]:
    """Return the last of `modules` with `anchors` by layer or, if there is none, all with an `anchor_grid`."""
    heads = []
    for module in reversed(modules):
        tensors = get_anchor_tensors(module)
        if "anchors" in tensors and tensors["anchors"].ndim == 3:
            return [module]
        if "anchor_grid" in tensors and _has_anchor_shape(tensors["anchor_grid"]):
            heads.append(module)
    return heads[::-1]


def find_strides(head: Any, modules: list[Any]) -> Tensor | None:
    """Return the strides of `head`, of one of `modules` that contains it, or those that its tensors imply."""
    strides = _get_strides(head)
    if strides is not None:
        return strides
    for module in modules:
        strides = _get_strides(module)
        # A single number on a wrapper is the largest stride.
        if strides is not None and len(strides) > 1 and any(item is head for item in iter_modules(module)):
            return strides
    return _infer_strides(**get_anchor_tensors(head))


def _get_strides(module: Any) -> Tensor | None:
    for name in "stride", "strides":
        value = getattr(module, name, None)
        if value is not None and not hasattr(module, "kernel_size"):  # a convolution's stride is not a layer's
            return torch.as_tensor(value, dtype=torch.float32, device="cpu").detach().flatten()
    return None


def _infer_strides(anchors: Tensor | None = None, anchor_grid: Tensor | None = None) -> Tensor | None:
    """Return the (layers,) strides of a head that stores its anchors both in grid units and in pixels."""
    if anchors is None or anchor_grid is None or anchors.ndim != 3 or anchors.numel() != anchor_grid.numel():
        return None
    grid_units = anchors.detach().float().cpu()
    pixels = anchor_grid.detach().float().cpu().reshape_as(anchors)
    strides = (pixels.sum((1, 2)) / grid_units.sum((1, 2))).round()
    # Old trainers may reverse both buffers after dividing, and then each quotient belongs to another layer.
    is_ascending = strides[0] > 1 and (strides.diff() > 0).all() and not is_order_reversed(pixels, strides)
    return strides if is_ascending and torch.allclose(grid_units * strides.view(-1, 1, 1), pixels, rtol=0.01) else None
