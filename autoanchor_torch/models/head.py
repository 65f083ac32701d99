"""The detection head of a built model: reading its anchors, and writing every copy of them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._formatting import as_numbers
from ..ops.layers import are_placeholders, is_order_reversed
from ..ops.validation import ArrayLike, as_strides
from .anchors import get_layer_order, is_permutation
from .submodules import find_dict, find_strides, get_anchor_tensors, iter_modules, select_heads
from .units import GRID, PIXELS, are_close, get_declared_unit, has_grid_cache, infer_unit, match_unit


@dataclass(eq=False)
class _Storage:
    """One tensor that contains the anchors, with the conversion from and to the head's pixels."""

    module: Any
    name: str
    tensor: Tensor
    values: Tensor  # (layers, per layer, 2): a float32 copy on the CPU, since each read synchronizes with a GPU
    strides: Tensor | None
    order: Tensor  # the index of the head's layer for each layer of `values`
    unit: str = PIXELS

    @property
    def scale(self) -> Tensor | float:
        """The number of pixels per unit."""
        return 1.0 if self.unit == PIXELS or self.strides is None else self.strides.view(-1, 1, 1)

    def get_pixels(self) -> Tensor:
        return (self.values * self.scale)[self.order.argsort()]

    def convert_pixels(self, pixels: Tensor) -> Tensor:
        """Return the `values` that represent `pixels`, rounded to the tensor's dtype."""
        values = pixels[self.order] / self.scale
        if not self.tensor.dtype.is_floating_point:
            values = values.round()
        return values.to(self.tensor.dtype).float()


class Head:
    """Reads and writes a built model's anchors as (layers, per layer, 2) float32 pixels on the CPU.

    The head is the last submodule with `anchors` of shape (layers, per layer, 2), or else the one with `anchor_grid`.
    An `anchor_grid` tensor is in pixels, and `anchors` may be in grid units. Any other submodule with the same anchors,
    in either unit, is written together with the head.

    Args:
        model: A model or its head, with or without wrappers such as DDP and AutoShape.
        strides: (layers,) pixels, used only if the model does not determine them.
        copies: Other models, such as the EMA model. Their heads are written too if they have the same shape.
        name: The name of `model` in errors.

    Attributes:
        strides: (layers,) pixels on the CPU, or None if the model stores pixels and no strides.
        device: The device of the head's anchors.

    Raises:
        ValueError: If `model` has no anchors, their unit is ambiguous, or their shape does not match the strides.
    """

    def __init__(
        self, model: Any, strides: ArrayLike | None = None, *, copies: Iterable[Any] = (), name: str = "model"
    ) -> None:
        self._name = name
        self._modules = list(iter_modules(model))
        heads = select_heads(self._modules)
        _check_heads(heads, model, name)
        self.strides = find_strides(heads[-1], self._modules)
        if self.strides is None and strides is not None:
            self.strides = as_strides(strides)
        tensors = [tensor for head in heads for tensor in get_anchor_tensors(head).values()]
        self._shape = _get_layer_shape(tensors, self.strides, name)
        self._is_unsplit = self.strides is None and all(tensor.ndim == 2 for tensor in tensors)
        self._model_config_owners = _find_config_owners(self._modules)
        self._config_owners = list(self._model_config_owners)

        own_storages = self._read_storages(heads[-1], self.strides)
        self._loss_storage = own_storages[0]
        self._inference_storage = own_storages[-1]
        self.device: torch.device = self._loss_storage.tensor.device
        if self._loss_storage.name == "anchors":
            self._loss_storage.unit = self._find_unit()

        self._model_storages = own_storages + self._find_copies(self._modules, heads[-1], self.get_anchors())
        self._storages = list(self._model_storages)
        for copy in copies:
            self._add_model(copy)

    @property
    def hyp(self) -> dict[str, Any]:
        """The finite numbers in the model's `hyp`, which a trainer sets before it saves a checkpoint."""
        return {key: value for key, value in find_dict(self._modules, "hyp").items() if _is_finite_number(value)}

    def get_anchors(self) -> Tensor:
        """Return the anchors that the loss uses."""
        return self._loss_storage.get_pixels()

    def get_inference_anchors(self) -> Tensor:
        """Return the anchors that inference uses, which yolov5 v5.0 and yolov7 store separately."""
        return self._inference_storage.get_pixels()

    def is_consistent(self) -> bool:
        """Return whether inference and every copy use the anchors of the loss, within 1%."""
        anchors = self.get_anchors()
        return all(are_close(anchors, storage.get_pixels()) for storage in self._storages[1:])

    def get_restored_anchors(self) -> Tensor | None:
        """Return the model file's anchors in stride order if building the model corrupted them, and otherwise None.

        yolov5 up to v6.1 may reverse the layers after dividing by the strides, which rescales them by 4 or more.
        """
        expected = self._get_config_anchors()
        if expected is None or self.strides is None or are_placeholders(expected):
            return None
        anchors = self.get_anchors()
        scale = self._loss_storage.scale
        if are_close(anchors, expected) or not are_close(anchors, (expected / scale).flip(0) * scale):
            return None
        return expected.flip(0) if is_order_reversed(expected, self.strides) else expected

    def as_stored(self, anchors: Tensor) -> Tensor:
        """Return `anchors` rounded to the head's dtype, as `get_anchors` would return them after `set_anchors`."""
        pixels = anchors.float().cpu().reshape(self._shape)
        # The model splits an (n, 2) tensor into layers itself, so a head that lists the largest first keeps that order.
        if self._is_unsplit and _get_area_change(self.get_anchors()) < 0 < _get_area_change(pixels):
            pixels = pixels.flip(1)
        return self._loss_storage.convert_pixels(pixels) * self._loss_storage.scale

    def set_anchors(self, anchors: Tensor, *, on_every_rank: bool = False) -> None:
        """Write `anchors` to every tensor in its own unit, and to `model.yaml`. Any exception restores them all.

        Raises:
            ValueError: If a tensor cannot be written or, unless `on_every_rank` states that all ranks of a process
                group make this call, if DDP would not broadcast it.
        """
        pixels = self.as_stored(anchors)
        values = [storage.convert_pixels(pixels) for storage in self._storages]
        if not on_every_rank:
            self._check_broadcast(values)
        old_values = [storage.tensor.detach().clone() for storage in self._storages]
        old_configs = [owner.yaml for owner in self._config_owners]
        try:
            self._write_state(values, [{**config, "anchors": as_numbers(pixels.flatten(1))} for config in old_configs])
            self._check_written(values)
            for storage in self._storages:
                _reset_grids(storage)
        except BaseException:
            self._write_state(old_values, old_configs)
            raise
        for storage, value in zip(self._storages, values):
            storage.values = value
            _declare_unit(storage)

    def _read_storages(self, module: Any, strides: Tensor | None) -> list[_Storage]:
        order = torch.arange(self._shape[0], device="cpu")
        if strides is not None and self.strides is not None and is_permutation(strides, self.strides):
            order = get_layer_order(self.strides, strides)
        storages = []
        for name, tensor in get_anchor_tensors(module).items():
            values = tensor.detach().to("cpu", torch.float32, copy=True).reshape(self._shape)
            storages.append(_Storage(module, name, tensor, values, strides, order))
        return storages

    def _find_unit(self) -> str:
        """Return the unit of the head's `anchors`."""
        storage = self._loss_storage
        references = []
        if self._inference_storage is not storage:
            references.append(self._inference_storage.values)
        if (config_anchors := self._get_config_anchors()) is not None:
            references.append(config_anchors)
        unit = get_declared_unit(storage.module) or match_unit(storage.values, self.strides, references)
        if unit is None:
            unit = infer_unit(storage.values, self.strides)
            # A head that yolov5 built from a model file has grid units, even if an old version rescaled them.
            if has_grid_cache(storage.module) and (unit is None or find_dict(self._modules, "yaml")):
                unit = GRID
        if unit is None:
            raise ValueError(
                f"{self._name} has anchors of up to {storage.values.max():g}, which could be pixels or grid units: "
                f"set `anchor_unit` of its head to {PIXELS!r} or {GRID!r}"
            )
        if unit == GRID and self.strides is None:
            raise ValueError(
                f"{self._name} has anchors in grid units, but not the strides that convert them to pixels: pass "
                "--strides (strides in Python), or a checkpoint whose head has `stride`"
            )
        return unit

    def _get_config_anchors(self) -> Tensor | None:
        """Return the rows of `model.yaml` as pixels, or None if it has a count or rows of another shape."""
        layer_count, per_layer, _ = self._shape
        with suppress(LookupError, TypeError, ValueError, OverflowError):
            rows = self._model_config_owners[-1].yaml["anchors"]
            if len(rows) == layer_count and all(len(row) == 2 * per_layer for row in rows):
                sides = [float(side) for row in rows for side in row]
                return torch.tensor(sides, dtype=torch.float32, device="cpu").view(self._shape)
        return None

    def _read_copy(self, module: Any, modules: list[Any], expected: Tensor) -> list[_Storage]:
        """Return the storages of `module`, which may contain the pixels `expected`, or none for another shape."""
        layer_count, per_layer, _ = self._shape
        tensors = get_anchor_tensors(module).values()
        if not tensors or any(tensor.numel() != 2 * layer_count * per_layer for tensor in tensors):
            return []
        if any(tensor.ndim > 2 and len(tensor) not in (1, layer_count) for tensor in tensors):
            return []
        strides = find_strides(module, modules)
        if strides is None or len(strides) != layer_count:
            strides = self.strides
        storages = self._read_storages(module, strides)
        first = storages[0]
        if first.name == "anchors":
            references = [expected[first.order], *(storage.values for storage in storages[1:])]
            unit = get_declared_unit(module) or match_unit(first.values, strides, references)
            first.unit = unit or self._loss_storage.unit
        return storages

    def _find_copies(self, modules: list[Any], head: Any, pixels: Tensor) -> list[_Storage]:
        """Return the storages of the `modules` other than `head` whose anchors are `pixels`."""
        copies = []
        for module in modules:
            if module is not head and get_anchor_tensors(module):
                storages = self._read_copy(module, modules, pixels)
                if any(are_close(storage.get_pixels(), pixels) for storage in storages):
                    copies += storages
        return copies

    def _add_model(self, model: Any) -> None:
        """Add the storages of another model, whatever their values, if its head has the same shape."""
        modules = list(iter_modules(model))
        heads = select_heads(modules)
        storages = self._read_copy(heads[-1], modules, self.get_anchors()) if heads else []
        if storages:
            self._storages += storages + self._find_copies(modules, heads[-1], storages[0].get_pixels())
            self._config_owners += _find_config_owners(modules)

    def _check_broadcast(self, values: list[Tensor]) -> None:
        """Raise ValueError if writing `values` on this rank alone would leave the other ranks with the old anchors."""
        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return
        broadcast_addresses = {tensor.data_ptr() for tensor in _list_broadcast_tensors(self._modules)}
        for storage, value in zip(self._model_storages, values):
            if storage.tensor.data_ptr() not in broadcast_addresses and not value.equal(storage.values):
                raise ValueError(
                    f"DDP does not broadcast `{storage.name}` of {type(storage.module).__name__}, so the other ranks "
                    "would keep the old anchors: create it with `register_buffer` and keep broadcast_buffers=True, or "
                    "call `write_anchors(model, fit_model(dataset, model))` on every rank"
                )

    def _check_written(self, values: list[Tensor]) -> None:
        for storage, value in zip(self._storages, values):
            if not are_close(getattr(storage.module, storage.name).detach().float().cpu().reshape_as(value), value):
                raise ValueError(
                    f"`{storage.name}` of {type(storage.module).__name__} is computed on each access, so it cannot be "
                    "written: create it with `register_buffer`"
                )

    def _write_state(self, values: list[Tensor], configs: list[dict[str, Any]]) -> None:
        with torch.inference_mode():  # unlike no_grad, this can also write to a model loaded in inference mode
            for storage, value in zip(self._storages, values):
                storage.tensor.copy_(value.reshape_as(storage.tensor))  # in place: the loss references the same tensor
        for owner, config in zip(self._config_owners, configs):
            owner.yaml = config


def _check_heads(heads: list[Any], model: Any, name: str) -> None:
    if not heads:
        raise ValueError(
            f"{name} has no anchor head: no module of this {type(model).__name__} has a tensor `anchors` of shape "
            "(layers, per layer, 2), or `anchor_grid` of shape (n, 2), (layers, per layer, 2) or (layers, 1, per "
            "layer, 1, 1, 2). Anchor-free models, such as YOLOv8, need no anchors"
        )
    if not all(head.anchor_grid.flatten().tolist() == heads[-1].anchor_grid.flatten().tolist() for head in heads[:-1]):
        raise ValueError(f"{name} has {len(heads)} modules with different anchor_grid tensors: pass one of them")


def _get_layer_shape(tensors: list[Tensor], strides: Tensor | None, name: str) -> tuple[int, int, int]:
    """Return the (layers, per layer, 2) shape of a head's `tensors`."""
    value_count = tensors[0].numel()
    if value_count != tensors[-1].numel():
        raise ValueError(f"{name} has {value_count} values in anchors but {tensors[-1].numel()} in anchor_grid")
    tensor = max(tensors, key=Tensor.dim)
    if tensor.ndim > 2:
        layer_count = len(tensor)
    elif strides is not None:
        layer_count = len(strides)
    else:
        layer_count = 1
    if strides is not None and not (0 < len(strides) == layer_count and (strides > 0).all()):
        raise ValueError(f"{name} needs a positive stride for each of its {layer_count} layers, got {strides.tolist()}")
    if value_count % (2 * layer_count):
        raise ValueError(f"{name} has {len(tensor)} anchors, which cannot be split evenly among {layer_count} strides")
    return layer_count, value_count // (2 * layer_count), 2


def _find_config_owners(modules: list[Any]) -> list[Any]:
    return [module for module in modules if isinstance(getattr(module, "__dict__", {}).get("yaml"), dict)]


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _get_area_change(anchors: Tensor) -> float:
    """Return the area of the last anchor minus that of the first."""
    areas = anchors.prod(-1).flatten()
    return float(areas[-1] - areas[0])


def _list_broadcast_tensors(modules: list[Any]) -> list[Tensor]:
    """Return the tensors that DDP copies from rank 0: all when it wraps a model, and then only buffers."""
    wrappers = [module for module in modules if isinstance(module, nn.parallel.DistributedDataParallel)]
    if wrappers:
        return [buffer for wrapper in wrappers if wrapper.broadcast_buffers for buffer in wrapper.buffers()]
    tensors: list[Tensor] = []
    for module in modules:
        if isinstance(module, nn.Module):
            tensors += [*module.buffers(recurse=False), *module.parameters(recurse=False)]
    return tensors


def _reset_grids(storage: _Storage) -> None:
    # A list anchor_grid is a cache, which the head rebuilds when `grid` has the wrong size.
    module = storage.module
    if "anchor_grid" not in get_anchor_tensors(module) and isinstance(getattr(module, "grid", None), list):
        module.grid = [storage.tensor.new_zeros(1) for _ in storage.values]
        if isinstance(getattr(module, "anchor_grid", None), list):
            module.anchor_grid = list(module.grid)


def _declare_unit(storage: _Storage) -> None:
    """Set `anchor_unit` if the new values alone would be read in another unit."""
    module = storage.module
    if "anchor_grid" in get_anchor_tensors(module) or get_declared_unit(module):
        return
    if infer_unit(storage.values, storage.strides) != storage.unit:
        module.anchor_unit = storage.unit
