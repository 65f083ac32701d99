"""Anchors as text for a model file or an inference runtime."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._constants import ANCHOR_FORMATS
from .._formatting import as_numbers, format_pairs, format_yaml_block
from .._logging import logger
from ..ops.metrics import iou_metric
from ..ops.validation import ArrayLike, as_anchors, as_layers, check_above
from .anchors import Fit, ModelAnchors, round_sides, unwrap_fit

FORMATS_WITH_STRIDES = "hailo", "depthai", "depthai3", "mmyolo"
_RUNTIME_FORMATS = "rknn", *FORMATS_WITH_STRIDES
_MAX_SILENT_ROUNDING = 0.05  # relative change of a side


def format_anchors(
    anchors: ModelAnchors | Fit | ArrayLike,
    format: str = "yaml",
    strides: ArrayLike | None = None,
    *,
    img_size: float | Sequence[float] | None = None,
    cells: float | None = None,
    integers: bool = False,
) -> str:
    """Format anchors as text for a model file or an inference runtime.

    Args:
        anchors: The result of `read_anchors` or of a fit, or (layers, per layer, 2) or (n, 2) pixels.
        format: "yaml", "json", "darknet", "c", "rknn", "hailo", "depthai" (version 2), "depthai3" or "mmyolo".
        strides: (layers,) pixels, which the last four formats require. Defaults to the model's.
        img_size: The input's width or (width, height) in pixels, which "depthai" requires. Defaults to the model's.
        cells: A stride in pixels, to output grid units of that stride. Defaults to the stride of a [region] cfg in
            the "darknet" format.
        integers: Whether to round to integer pixels. For "rknn", this selects the C++ array instead of the text file.
            "hailo" is always rounded.

    Returns:
        The text, without a final newline.

    Raises:
        ValueError: If `format` is unknown, requires a missing argument, or cannot represent the anchors.
    """
    if format not in ANCHOR_FORMATS:
        raise ValueError(f"format must be one of {', '.join(ANCHOR_FORMATS)}, got {format!r}")
    source = unwrap_fit(anchors)
    model = source if isinstance(source, ModelAnchors) else ModelAnchors(as_layers(source).cpu())
    if format in _RUNTIME_FORMATS and model.placeholders:
        raise ValueError("these are placeholder anchors, which no trained model has: pass its checkpoint")
    if strides is not None or model.strides is not None:
        model = model.as_built(strides)
    if model.darknet:
        table = model.darknet.table
        masks = [list(mask) for mask in model.darknet.masks]
        if cells is None and format == "darknet":
            cells = model.darknet.cell
    else:
        table = model.anchors.flatten(0, 1)
        masks = torch.arange(len(table), device="cpu").view(len(model.anchors), -1).tolist()
    if cells is not None:
        check_above(cells, "cells", 0)
        if format in _RUNTIME_FORMATS:
            raise ValueError(f"the {format} format takes pixels, not grid cells")
        if integers:
            raise ValueError("anchors in grid cells need their fractions, and cannot be rounded to integers")
        table = table / cells
    elif integers:
        table = round_sides(table.float())
    strides = None if cells and format != "json" else model.strides
    size: Any = model.img_size if img_size is None else img_size
    width = np.asarray(size)[0].item() if np.shape(size) == (2,) else size
    return _FORMATS[format](_Content(format, table, masks, strides, width, integers, bool(cells)))


def anchors_to_dict(layers: Tensor | Sequence[Tensor], strides: Tensor | None) -> dict[str, Any]:
    """Return the keys that every JSON result starts with."""
    return {"anchors": list(map(as_numbers, layers)), "strides": None if strides is None else as_numbers(strides)}


class Rounded(NamedTuple):
    anchors: Tensor
    cost: str
    """A sentence on how the rounding changes a trained model's boxes."""


def round_anchors(anchors: ModelAnchors | ArrayLike) -> Rounded:
    """Round `anchors` (..., n, 2) to integer pixels of at least 1. A trained model's boxes scale with its anchors."""
    exact = as_anchors(anchors.anchors if isinstance(anchors, ModelAnchors) else anchors).float()
    rounded = round_sides(exact)
    if torch.equal(rounded, exact):
        return Rounded(rounded, "The anchors are already integers, so rounding changes nothing")
    change = _get_max_change(exact, rounded)
    iou = float(iou_metric(rounded.reshape(-1, 2), exact.reshape(-1, 2)).diagonal().min())
    return Rounded(
        rounded,
        f"Rounding changes a decoded side by up to {change:.2%}: a box that was exact keeps an IoU of at least "
        f"{iou:.3f} with the true one",
    )


def _get_max_change(exact: Tensor, rounded: Tensor) -> float:
    return float((rounded / exact - 1).abs().max())


class _Content(NamedTuple):
    """The input of a formatter. Its methods raise ValueError if what the format requires is missing."""

    format: str
    table: Tensor  # (n, 2)
    masks: list[list[int]]  # each layer's indices into `table`, in the model's order
    strides: Tensor | None
    width: Any  # of the input
    integers: bool
    in_cells: bool

    def get_layers(self) -> Tensor:
        if len(set(map(len, self.masks))) > 1:
            lengths = [len(mask) for mask in self.masks]
            raise ValueError(f"the {self.format} format needs as many anchors on each layer, but there are {lengths}")
        return self.table[torch.tensor(self.masks, device="cpu")]

    def get_strides(self) -> list[float]:
        if self.strides is None:
            raise ValueError(
                f"the {self.format} format needs the layers' strides, which are unknown: pass --strides (strides in "
                "Python), such as 8 16 32"
            )
        return as_numbers(self.strides)

    def sort_by_stride(self) -> list[tuple[float, list[int]]]:
        """Return each layer's stride and mask, ascending by stride."""
        return sorted(zip(self.get_strides(), self.masks))


def _format_yaml(content: _Content) -> str:
    return format_yaml_block(content.get_layers(), content.strides)


def _format_json(content: _Content) -> str:
    return json.dumps(anchors_to_dict([content.table[mask] for mask in content.masks], content.strides))


def _format_darknet(content: _Content) -> str:
    lines = [f"anchors = {format_pairs(content.table)}", f"num = {len(content.table)}"]
    for index, mask in enumerate([] if content.in_cells else content.masks):  # [region] has no mask
        layer = f"layer {index}" if content.strides is None else f"stride {content.strides[index]:g}"
        lines.append(f"# {layer}: mask = {','.join(map(str, mask))}")
    return "\n".join(lines)


def _format_c(content: _Content) -> str:
    text = _format_c_array(f"static const {'int' if content.integers else 'float'} anchors", content.get_layers())
    if content.strides is not None:
        numbers = ", ".join(map(str, as_numbers(content.strides)))
        text += f"\nstatic const float strides[{len(content.strides)}] = {{{numbers}}};"
    return text


def _format_c_array(declaration: str, layers: Tensor) -> str:
    rows = "".join(f"    {{{format_pairs(layer)}}},\n" for layer in layers)
    return f"{declaration}[{len(layers)}][{layers[0].numel()}] = {{\n{rows}}};"


def _format_rknn(content: _Content) -> str:
    """Keep the model's layer order, because the demos pair each row with the output of the same index."""
    layers = content.get_layers()
    if layers.shape[:2] != (3, 3):
        logger.warning(
            f"RKNN's demos assume 3 layers of 3 anchors: change their code for {len(layers)} of {layers.shape[1]}"
        )
    if content.integers:
        return _format_c_array("const int anchor", layers)
    return "\n".join(map(str, as_numbers(layers.flatten())))


def _format_hailo(content: _Content) -> str:
    """Round the anchors, because a HEF stores them as integers."""
    layers = content.sort_by_stride()
    exact = content.table[[index for mask in content.masks for index in mask]].float()
    rounded, cost = round_anchors(exact)
    if _get_max_change(exact, rounded) > _MAX_SILENT_ROUNDING:
        logger.warning(f"Hailo stores anchors as integers. {cost}. To avoid it, train with integer anchors")
    decoders = []
    for stride, mask in layers:
        widths, heights = as_numbers(round_sides(content.table[mask].float()).T)
        # Hailo's parser assigns the layer's name, so `encoded_layer` is left empty.
        decoder = {"name": f"bbox_decoder{stride}", "w": widths, "h": heights, "stride": stride, "encoded_layer": ""}
        decoders.append(f"    {json.dumps(decoder)}")
    return '{\n  "bbox_decoders": [\n' + ",\n".join(decoders) + "\n  ]\n}"


def _format_depthai(content: _Content) -> str:
    layers = content.sort_by_stride()
    if content.width is None:
        raise ValueError(
            "the depthai format needs the input's size, which is unknown: pass --img-size (img_size in Python)"
        )
    check_above(content.width, "img_size", 0)
    masks = {f"side{content.width / stride:g}": mask for stride, mask in layers}
    if len(masks) < len(layers) or any(content.width % stride for stride, _ in layers):
        raise ValueError(
            f"the depthai format names a layer by its grid's width, so the strides {[stride for stride, _ in layers]} "
            f"must differ, and each divide the input's width, {content.width:g}"
        )
    logger.info("This is the format of DepthAI 2. For DepthAI 3, use --format depthai3")
    return f'{{\n  "anchors": {as_numbers(content.table.flatten())},\n  "anchor_masks": {json.dumps(masks)}\n}}'


def _format_depthai3(content: _Content) -> str:
    """Keep the model's layer order, because the parser pairs each layer with the output of the same index."""
    rows = ",\n".join(f"    {as_numbers(content.table[mask])}" for mask in content.masks)
    return f'{{\n  "anchors": [\n{rows}\n  ],\n  "strides": {content.get_strides()}\n}}'


def _format_mmyolo(content: _Content) -> str:
    strides, masks = zip(*content.sort_by_stride())
    layers = as_numbers(content._replace(masks=list(masks)).get_layers())
    rows = "".join(f"    {list(map(tuple, layer))},\n" for layer in layers)
    return (
        f"anchors = [\n{rows}]\nstrides = {list(strides)}\n"
        "model = dict(\n"
        "    bbox_head=dict(\n"
        f"        head_module=dict(num_base_priors={len(layers[0])}, featmap_strides=strides),\n"
        "        prior_generator=dict(base_sizes=anchors, strides=strides),\n"
        "    )\n"
        ")"
    )


_FORMATS: dict[str, Callable[[_Content], str]] = {
    "yaml": _format_yaml,
    "json": _format_json,
    "darknet": _format_darknet,
    "c": _format_c,
    "rknn": _format_rknn,
    "hailo": _format_hailo,
    "depthai": _format_depthai,
    "depthai3": _format_depthai3,
    "mmyolo": _format_mmyolo,
}
