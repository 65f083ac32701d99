"""The `anchors:` entry of a trainer's model file, read and rewritten without changing any other byte."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._formatting import as_numbers, format_pairs
from .._io import MAX_YAML_BYTES, FilePath, parse_yaml, read_text, write_text
from ..ops.layers import make_placeholders
from ..ops.validation import MAX_ANCHORS, ArrayLike, as_layers, as_strides
from .anchors import ModelAnchors, arrange_layers
from .strides import infer_strides

if TYPE_CHECKING:
    import yaml

# These have one layer per input. A custom head may combine its inputs into fewer layers.
_KNOWN_HEADS = "Detect", "Segment", "IDetect", "IAuxDetect", "IBin", "IKeypoint", "ISegment"


class _HeadRow(NamedTuple):
    position: int = -1  # in `head:`
    module: str = ""
    input_count: int = 0  # 0 if the file does not list the inputs


def read_model_yaml(path: FilePath, layers: int | None = None) -> ModelAnchors:
    return _parse_config(parse_yaml(read_text(path, MAX_YAML_BYTES), path)[0], path, layers)


def _parse_config(config: dict[str, Any], path: FilePath, layers: int | None) -> ModelAnchors:
    anchors = get_config_anchors(config, path, layers)
    head = _find_head_row(config, path)
    strides = None
    if head.input_count and isinstance(config.get("backbone"), list):
        inputs = config["head"][head.position][0][: head.input_count]
        strides = infer_strides(config["backbone"] + config["head"][: head.position], inputs, len(anchors))
    elif config.keys() == {"anchors", "strides"}:  # the anchors.yaml that check_anchors saves
        try:
            return ModelAnchors(anchors).apply_strides(np.array(config["strides"], float))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: 'strides:' must list a positive number for each row of anchors") from error
    return ModelAnchors(anchors, strides, unbuilt=bool(config.get("head")))


def get_config_anchors(config: dict[str, Any], path: FilePath, layers: int | None = None) -> Tensor:
    """Return the (layers, per layer, 2) anchors of a model config. `layers` is used only for a custom head."""
    if not config.get("anchors"):
        parent = next((key for key, value in config.items() if _has_anchors_key(value)), None)
        found = "no 'anchors:' entry with a value" if parent is None else f"'anchors:' under '{parent[:60]}:'"
        raise ValueError(f"{path} has {found}, but only yolov5's format is supported, with a top-level 'anchors:'")
    head = _find_head_row(config, path)
    is_custom = head.input_count > 0 and head.module not in _KNOWN_HEADS
    if is_custom and not layers and not isinstance(config["anchors"], list):
        raise ValueError(
            f"{path} does not specify how many layers its head, {head.module[:60]}, makes from {head.input_count} "
            "inputs: write 'anchors:' as rows, or pass --strides or --layers"
        )
    anchors = _parse_anchors(config["anchors"], layers if is_custom and layers else head.input_count)
    if anchors is None:
        raise ValueError(
            f"{path} is not a valid model file: 'anchors:' must be equally long rows of width,height numbers, or a "
            f"count together with a 'head:' whose detection row lists the layers, for at most {MAX_ANCHORS} anchors"
        )
    if not is_custom and head.input_count % len(anchors):
        raise ValueError(
            f"{path} has {len(anchors)} rows of anchors for a head of {head.input_count} layers: try 'anchors: 3'"
        )
    return anchors


def _has_anchors_key(value: Any) -> bool:
    if isinstance(value, dict):
        return "anchors" in value or any(map(_has_anchors_key, value.values()))
    return isinstance(value, list) and any(map(_has_anchors_key, value))


def _find_head_row(config: dict[str, Any], path: FilePath) -> _HeadRow:
    """Return the last row of `head:` that takes `anchors`. Multi-task models have further rows after it."""
    rows = config.get("head")
    if not (rows and isinstance(rows, list) and all(isinstance(row, list) and len(row) == 4 for row in rows)):
        return _HeadRow()
    for position, (inputs, _, module, arguments) in reversed(list(enumerate(rows))):
        if "anchors" in str(arguments):
            input_count = len(inputs) if isinstance(inputs, list) and "anchors" in arguments else 0
            # Half of IAuxDetect's inputs are auxiliary.
            return _HeadRow(position, str(module), input_count // 2 if module == "IAuxDetect" else input_count)
    raise ValueError(f"{path} is anchor-free: its head, {str(rows[-1][2])[:60]}, does not take 'anchors'")


def _parse_anchors(rows: Any, layer_count: int) -> Tensor | None:
    try:
        if not isinstance(rows, list):
            count = round(float(rows))
            return make_placeholders(layer_count, count) if 1 <= layer_count * count <= MAX_ANCHORS else None
        if not all(isinstance(row, list) for row in rows) or sum(map(len, rows)) > 2 * MAX_ANCHORS:
            return None
        sides = torch.tensor([[float(side) for side in row] for row in rows], dtype=torch.float32, device="cpu")
        return sides.view(len(rows), -1, 2) if sides.numel() and sides.isfinite().all() else None
    except (ValueError, TypeError, OverflowError, RuntimeError):
        return None


def write_model_yaml(
    path: FilePath, anchors: ModelAnchors | ArrayLike, strides: ArrayLike | None = None, output: FilePath | None = None
) -> None:
    """Write `anchors` to the rows of a model file. The arguments are as in `write_anchors`."""
    text = read_text(path, MAX_YAML_BYTES)
    config, root = parse_yaml(text, path)
    if strides is None:
        layer_count = len(as_layers(anchors.anchors if isinstance(anchors, ModelAnchors) else anchors))
    else:
        layer_count = len(as_strides(strides))
    layers = arrange_layers(anchors, _parse_config(config, path, layer_count), path, strides)

    node = [value for key, value in root.value if key.value == "anchors"][-1]
    newline = "\r\n" if "\r\n" in text else "\n"
    for start, end, replacement in sorted(_iter_edits(node, layers, newline), reverse=True):
        if "#" in text[start:end]:
            raise ValueError(f"{path} has a comment inside a row of anchors, which a row of another length would lose")
        text = text[:start] + replacement + text[end:]
    expected = {**config, "anchors": [list(map(str, row)) for row in as_numbers(layers.flatten(1))]}
    try:
        is_intact = parse_yaml(text, path)[0] == expected
    except ValueError:
        is_intact = False
    if not is_intact:
        raise ValueError(f"{path} shares its anchors through YAML aliases, so they cannot be changed independently")
    write_text(output or path, text)


def _iter_edits(node: yaml.Node, layers: Tensor, newline: str) -> Iterator[tuple[int, int, str]]:
    """Yield (start, end, replacement) for scalars, because the span of a list includes the comments after it."""
    if isinstance(node.value, str):  # an anchor count
        rows = ", ".join(f"[{format_pairs(layer)}]" for layer in layers)
        yield node.start_mark.index, node.end_mark.index, f"[{rows}]"
        return
    for row, layer in zip(node.value, layers):
        numbers = list(map(str, as_numbers(layer.flatten())))
        if len(numbers) == len(row.value):
            yield from ((old.start_mark.index, old.end_mark.index, new) for old, new in zip(row.value, numbers))
        else:
            separator = f"{newline}{' ' * row.start_mark.column}- "
            replacement = format_pairs(layer) if row.flow_style else separator.join(numbers)
            yield row.value[0].start_mark.index, row.value[-1].end_mark.index, replacement
