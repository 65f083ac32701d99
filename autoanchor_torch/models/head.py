"""The detection head of a built model: where it stores its anchors, and in which units."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._formatting import as_numbers
from ..ops.layers import are_placeholders, is_order_reversed
from ..ops.validation import ArrayLike, as_strides


class Head:
    """Reads and writes a built model's anchors as (layers, per layer, 2) float32 pixels on the CPU.

    The head is the last submodule with `anchors` of shape (layers, per layer, 2), or else the one with `anchor_grid`.
    An `anchor_grid` tensor is in pixels. `anchors` is in grid units, as in yolov5, unless it equals `anchor_grid`.

    Args:
        model: A model or its head, with or without wrappers such as DDP and AutoShape.
        strides: (layers,) pixels, used only if the model has neither `stride` nor `strides`.

    Attributes:
        strides: (layers,) pixels on the CPU, or None if the model stores pixels and no strides.
        device: The device of the head's anchors.

    Raises:
        ValueError: If `model` has no anchors, or its anchors and strides have incompatible shapes.
    """

    def __init__(self, model: Any, strides: ArrayLike | None = None, *, name: str = "model") -> None:
        modules = list(iter_modules(model))
        heads = find_heads(model)
        _check_heads(heads, model, name)
        *aliases, self._module = heads
        self._config_owners = [item for item in modules if isinstance(getattr(item, "__dict__", {}).get("yaml"), dict)]
        anchors, anchor_grid = _get_anchor_tensor(self._module), _get_anchor_grid(self._module)
        self._buffers = [buffer for buffer in (anchors, anchor_grid) if buffer is not None]
        self._buffers += [alias.anchor_grid for alias in aliases]
        self._has_anchor_grid = anchor_grid is not None
        self.device: torch.device = self._buffers[0].device
        self.strides = _find_strides(self._module, modules)
        if self.strides is None:
            self.strides = _infer_strides(anchors, anchor_grid)
        if self.strides is None and strides is not None:
            self.strides = as_strides(strides)

        values = [buffer.detach().float().cpu() for buffer in self._buffers]  # read once: it synchronizes with a GPU
        if values[0].numel() != values[-1].numel():
            raise ValueError(f"model has {values[0].numel()} values in anchors but {values[-1].numel()} in anchor_grid")
        shape = _get_layer_shape(max(values, key=Tensor.dim), self.strides)
        self._values = [value.reshape(shape) for value in values]
        self._scales = [torch.ones(1)] * len(values)  # pixels per unit of each buffer
        in_pixels = self._has_anchor_grid and (anchors is None or _are_close(*self._values[:2]))
        if not in_pixels:
            if self.strides is None:
                raise ValueError(
                    "model has anchors in grid units, but not the strides that convert them to pixels: pass --strides "
                    "(strides in Python), or a checkpoint whose head has `stride`"
                )
            self._scales[0] = self.strides.view(-1, 1, 1)

    def get_anchors(self) -> Tensor:
        """Return the anchors that the loss uses."""
        return self._values[0] * self._scales[0]

    def get_inference_anchors(self) -> Tensor:
        """Return the anchors that inference uses, which yolov5 v5.0 and yolov7 store separately."""
        return self._values[-1] * self._scales[-1]

    def is_consistent(self) -> bool:
        """Return whether the loss and inference use the same anchors, within 1%."""
        return _are_close(self.get_anchors(), self.get_inference_anchors())

    def get_restored_anchors(self) -> Tensor | None:
        """Return the model file's anchors in stride order if building the model corrupted them, and otherwise None.

        yolov5 up to v6.1 may reverse the layers after dividing by the strides, which rescales them by 4 or more.
        """
        anchors, scale = self.get_anchors(), self._scales[0]
        try:
            expected = torch.tensor(self._config_owners[-1].yaml["anchors"], dtype=torch.float32).view_as(anchors)
        except (LookupError, TypeError, ValueError, RuntimeError):  # no config, or only an anchor count
            return None
        is_corrupted = _are_close(anchors, (expected / scale).flip(0) * scale) and not _are_close(anchors, expected)
        if self.strides is None or not is_corrupted or are_placeholders(expected):
            return None
        return expected.flip(0) if is_order_reversed(expected, self.strides) else expected

    def as_stored(self, anchors: Tensor) -> Tensor:
        """Return `anchors` rounded to the head's dtype, as `get_anchors` would return them after `set_anchors`."""
        return _round_to_dtype(anchors.cpu() / self._scales[0], self._buffers[0].dtype) * self._scales[0]

    def set_anchors(self, anchors: Tensor) -> None:
        """Write `anchors` to every buffer in its own units and to `model.yaml`. An interruption restores them all."""
        pixels = self.as_stored(anchors).reshape_as(self._values[0])
        values = [_round_to_dtype(pixels / scale, buffer.dtype) for buffer, scale in zip(self._buffers, self._scales)]
        old_values = [buffer.detach().clone() for buffer in self._buffers]
        old_configs = [owner.yaml for owner in self._config_owners]
        self._reset_grids()
        try:
            self._write_state(values, [{**config, "anchors": as_numbers(pixels.flatten(1))} for config in old_configs])
        except BaseException:
            self._write_state(old_values, old_configs)
            raise
        self._values = values

    def _write_state(self, values: list[Tensor], configs: list[dict[str, Any]]) -> None:
        with torch.inference_mode():  # unlike no_grad, this can also write to a model loaded in inference mode
            for buffer, value in zip(self._buffers, values):
                buffer.copy_(value.reshape_as(buffer))  # in place, because the loss references the same tensor
        for owner, config in zip(self._config_owners, configs):
            owner.yaml = config

    def _reset_grids(self) -> None:
        # A list anchor_grid is a cache, which the head rebuilds when `grid` has the wrong size.
        if not self._has_anchor_grid and isinstance(getattr(self._module, "grid", None), list):
            self._module.grid = [self._module.anchors.new_zeros(1) for _ in self._values[0]]
            self._module.anchor_grid = list(self._module.grid)


def _are_close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=0.01, equal_nan=True)


def _round_to_dtype(values: Tensor, dtype: torch.dtype) -> Tensor:
    return (values if dtype.is_floating_point else values.float().round()).to(dtype).float()


def _get_anchor_tensor(module: Any) -> Tensor | None:
    anchors = getattr(module, "anchors", None)
    return anchors if _has_anchor_shape(anchors) else None


def _get_anchor_grid(module: Any) -> Tensor | None:
    anchor_grid = getattr(module, "anchor_grid", None)
    return anchor_grid if isinstance(anchor_grid, Tensor) else None


def _has_anchor_shape(value: Any) -> bool:
    """Return whether `value` is a tensor of (n, 2), (layers, per layer, 2) or (layers, 1, per layer, 1, 1, 2)."""
    if not isinstance(value, Tensor) or not value.numel() or value.shape[-1:] != (2,):
        return False
    return value.ndim in (2, 3) or value.shape[1:2] + value.shape[3:] == (1, 1, 1, 2)


def find_heads(model: Any) -> list[Any]:
    """Return the last module with `anchors` by layer or, if there is none, every module with `anchor_grid`."""
    modules = list(iter_modules(model))
    heads = [module for module in modules if getattr(_get_anchor_tensor(module), "ndim", 0) == 3][-1:]
    return heads or [module for module in modules if _has_anchor_shape(_get_anchor_grid(module))]


def _check_heads(heads: list[Any], model: Any, name: str) -> None:
    if not heads:
        raise ValueError(
            f"{name} has no anchor head: no module of this {type(model).__name__} has a tensor `anchors` of shape "
            "(layers, per layer, 2), or `anchor_grid` of shape (n, 2), (layers, per layer, 2) or (layers, 1, per "
            "layer, 1, 1, 2). Anchor-free models, such as YOLOv8, need no anchors"
        )
    if not all(head.anchor_grid.flatten().tolist() == heads[-1].anchor_grid.flatten().tolist() for head in heads[:-1]):
        raise ValueError(f"model has {len(heads)} modules with different anchor_grid tensors: pass one of them")


def _find_strides(head: Any, modules: list[Any]) -> Tensor | None:
    """Return `stride` or `strides` of `head`, or else of a module that contains it."""
    for module in head, *modules:
        values = (getattr(module, name, None) for name in ("stride", "strides"))
        value = next((value for value in values if value is not None), None)
        if value is None or hasattr(module, "kernel_size"):  # a convolution's stride is not a layer's
            continue
        strides = torch.as_tensor(value).detach().float().cpu().flatten()
        if module is head:
            return strides
        # A single number on a wrapper is the largest stride.
        if len(strides) > 1 and any(item is head for item in iter_modules(module)):
            return strides
    return None


def _infer_strides(anchors: Any, anchor_grid: Any) -> Tensor | None:
    """Return the (layers,) strides of a head that stores its anchors both in grid units and in pixels."""
    if not (isinstance(anchors, Tensor) and isinstance(anchor_grid, Tensor)):
        return None
    if anchors.ndim != 3 or anchors.numel() != anchor_grid.numel():
        return None
    grid_units = anchors.detach().float().cpu()
    pixels = anchor_grid.detach().float().cpu().reshape_as(anchors)
    strides = (pixels.sum((1, 2)) / grid_units.sum((1, 2))).round()
    # Old trainers may reverse both buffers after dividing, and then each quotient belongs to another layer.
    is_ascending = strides[0] > 1 and (strides.diff() > 0).all() and not is_order_reversed(pixels, strides)
    return strides if is_ascending and torch.allclose(grid_units * strides.view(-1, 1, 1), pixels, rtol=0.01) else None


def _get_layer_shape(values: Tensor, strides: Tensor | None) -> tuple[int, int, int]:
    layer_count = len(values) if values.ndim > 2 else 1 if strides is None else len(strides)
    if strides is not None and not (0 < len(strides) == layer_count and (strides > 0).all()):
        raise ValueError(f"model needs a positive stride for each of its {layer_count} layers, got {strides.tolist()}")
    if values.numel() % (2 * layer_count):
        raise ValueError(f"model has {len(values)} anchors, which cannot be split evenly among {layer_count} strides")
    return layer_count, -1, 2


def iter_modules(model: Any) -> Iterator[Any]:
    """Yield every module inside `model`, through any wrappers, with the head last."""
    if isinstance(model, nn.Module):
        yield from model.modules()
    else:
        yield model
    if isinstance(model, (list, tuple)):
        yield from iter_modules(model[-1]) if model else ()
        return
    for name in "module", "model":
        if name in getattr(model, "__dict__", {}):
            yield from iter_modules(getattr(model, name))
