"""The anchors of a checkpoint, state dict or TorchScript export, read without a trainer or any of the file's code."""

from __future__ import annotations

import json
import math
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._io import FilePath
from ..ops.validation import MAX_STRIDE, ArrayLike, as_strides
from .anchors import CHECKPOINT_HINT, ModelAnchors, UnsupportedModelError, translate_errors, untile_anchors
from .archive import Archive, Stub, as_finite_number
from .built import read_built_model
from .submodules import iter_modules, select_heads

_ANCHOR_NAMES = {"anchors", "anchor_grid"}
_STRIDE_NAMES = {"stride", "strides"}
_MAX_HEAD_CANDIDATES = 8
_EXPORT_CONFIG = "extra/config.txt"  # written since yolov5 v6.1


def read_checkpoint(path: FilePath, strides: ArrayLike | None = None) -> ModelAnchors:
    """Read the anchors that inference uses, from the EMA model if there is one. `strides` replace missing ones."""
    strides = None if strides is None else as_strides(strides)
    if not zipfile.is_zipfile(path):
        raise ValueError(
            f"{path} is neither a model file (.yaml, .cfg) nor a complete checkpoint of torch 1.6 or newer"
        )
    with translate_errors(path, "a trainer's checkpoint"), zipfile.ZipFile(path) as file:
        archive = Archive(file)
        return (_read_torchscript if archive.has_member("constants.pkl") else _read_pickled_model)(archive, strides)


def _read_pickled_model(archive: Archive, strides: Tensor | None) -> ModelAnchors:
    content = archive.load_pickle()
    models = [*map(_as_dict(content).get, ("ema", "model", "state_dict")), content]
    candidates = (list(_iter_module_attributes(model)) or _group_by_module(model) for model in models)
    modules = next((items for items in candidates if any(_ANCHOR_NAMES & item.keys() for item in items)), [])
    model = _load_model(archive, modules)
    options = _as_dict(_as_dict(content).get("opt"))
    # The options have the original hyperparameters. In the model's copy, the loss gains have been scaled.
    hyp = {**_find_dict(modules, "hyp"), **_as_dict(options.get("hyp"))}
    model.hyp = {name: as_finite_number(value) for name, value in hyp.items() if isinstance(name, str)}
    model.yaml = _find_dict(modules, "yaml")
    result = _read_model(model, strides)
    return replace(result, img_size=_round_training_size(as_finite_number(options.get("imgsz")), result.strides))


def _as_dict(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}


def _find_dict(modules: list[dict[str, Any]], name: str) -> dict[str, Any]:
    return next((module[name] for module in modules if isinstance(module.get(name), dict)), {})


def _iter_module_attributes(model: Any) -> Iterator[dict[str, Any]]:
    """Yield the attributes, parameters and buffers of each module in a pickled or scripted `model`, in order."""
    pending = [model]
    visited = set()
    while pending:
        module = pending.pop()
        if isinstance(module, Stub) and id(module) not in visited:
            visited.add(id(module))
            state = _as_dict(module.state)
            children = state if module.name.startswith("__torch__.") else state.get("_modules")
            if isinstance(children, dict):
                yield {**state, **_as_dict(state.get("_parameters")), **_as_dict(state.get("_buffers"))}
                pending += reversed(children.values())


def _group_by_module(state_dict: Any) -> list[dict[str, Any]]:
    """Return the equivalent of `_iter_module_attributes` for a state dict."""
    modules: dict[str, dict[str, Any]] = {"": {}}
    for key, value in _as_dict(state_dict).items():
        if isinstance(key, str) and (key != "anchors" or "anchor_grid" in state_dict):  # alone, it could have any unit
            module, _, name = key.rpartition(".")
            modules.setdefault(module, {})[name] = value
    return list(modules.values())


def _load_model(archive: Archive, modules: list[dict[str, Any]]) -> Any:
    """Return a module with the strides of the first of `modules`, and a child for each of them that has anchors."""

    def load_module(attributes: dict[str, Any], names: set[str]) -> nn.Module:
        module = nn.Module()
        vars(module).update({name: archive.load_tensor(attributes[name]) for name in names & attributes.keys()})
        if isinstance(attributes.get("anchor_unit"), str):
            vars(module)["anchor_unit"] = attributes["anchor_unit"]
        if isinstance(attributes.get("anchor_grid"), list):  # yolov5's cache, whose content is not loaded
            vars(module)["anchor_grid"] = []
        return module

    model = load_module(modules[0] if modules else {}, _STRIDE_NAMES)
    candidates = [module for module in modules if _ANCHOR_NAMES & module.keys()][-_MAX_HEAD_CANDIDATES:]
    model.children_with_anchors = nn.ModuleList(load_module(item, _ANCHOR_NAMES | _STRIDE_NAMES) for item in candidates)
    if not select_heads(list(iter_modules(model))):
        raise UnsupportedModelError(
            "contains no anchor-based detector: none of its modules has anchors. YOLOv8 and later need none, and an "
            f"export that was optimized for mobile or has no head omits them. {CHECKPOINT_HINT}"
        )
    return model


def _read_model(model: nn.Module, strides: Tensor | None) -> ModelAnchors:
    try:
        return read_built_model(model, strides)
    except ValueError as error:
        raise UnsupportedModelError(f"cannot be read: the {error}") from None


def _round_training_size(requested: float | None, strides: Tensor | None) -> tuple[int, int] | None:
    """Round the saved `imgsz` up as trainers do: to two or more grid cells of the largest stride, or of 32 px."""
    if requested is None or not 0 < requested <= MAX_STRIDE:
        return None
    max_stride = 32 if strides is None else int(strides.max().clamp(32, MAX_STRIDE))
    side = max_stride * max(math.ceil(requested / max_stride), 2)
    return side, side


def _read_torchscript(archive: Archive, strides: Tensor | None) -> ModelAnchors:
    model = _load_model(archive, list(_iter_module_attributes(archive.load_pickle())))
    module = select_heads(list(iter_modules(model)))[-1]
    if getattr(getattr(module, "anchors", None), "ndim", 0) == 3:
        _restore_traced_attributes(archive, module)
    return replace(_read_model(model, strides), img_size=_read_export_size(archive))


def _restore_traced_attributes(archive: Archive, module: Any) -> None:
    """Set `stride` and `anchor_grid` of `module` from the constants that tracing turned them into."""
    layer_count, per_layer, _ = module.anchors.shape
    vectors = []
    untiled = []
    for stub in archive.load_pickle("constants"):
        shape = stub.args[2] if isinstance(stub, Stub) and "rebuild_tensor" in stub.name else ()
        if shape == (layer_count,):
            vectors.append(archive.load_tensor(stub, "constants").float())
        elif shape[:2] + shape[4:] == (1, per_layer, 2):
            untiled.append(untile_anchors(archive.load_tensor(stub, "constants").float().numpy()))
    candidates = list(filter(_could_be_strides, vectors))
    layers = [torch.from_numpy(layer.copy()) for layer in untiled if layer is not None and (layer > 0).all()]
    if len(candidates) == 1:
        module.stride = candidates[0]
    if len(layers) == layer_count:
        module.anchor_grid = torch.stack(layers)


def _could_be_strides(values: Tensor) -> bool:
    """Return whether `values` are distinct powers of two, unlike an image's mean or scale."""
    return bool((values.log2().frac() == 0).all() and (values > 1).all()) and len(values.unique()) == len(values)


def _read_export_size(archive: Archive) -> tuple[int, int] | None:
    try:
        _, _, height, width = json.loads(archive.read_member(_EXPORT_CONFIG))["shape"]
    except (LookupError, TypeError, ValueError):  # no config, or that of another program
        return None
    return (width, height) if all(isinstance(side, int) and side > 0 for side in (width, height)) else None
