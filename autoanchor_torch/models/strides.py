"""The strides of a model file's output layers, inferred from its rows without building the model.

The log2 of a row's stride is that of its input plus the log2 of the row's factor, which is a variable for an unknown
module. The inputs of a concatenation or a sum have equal strides, which gives linear equations in those variables.
"""

from __future__ import annotations

import math
import re
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops.validation import MAX_STRIDE

MAX_CONNECTIONS = 2000  # inputs of all rows together; yolov7-e6e has about 400

# The index of the stride among a module's arguments, and its default.
_STRIDE_ARGUMENT = {
    **dict.fromkeys(["Conv", "DWConv", "GhostConv", "RepConv", "GhostBottleneck", "MixConv2d"], (2, 1)),
    **dict.fromkeys(["CrossConv", "GSConv", "SimConv", "RobustConv", "RepConv_OREPA"], (2, 1)),
    **dict.fromkeys(["Contract", "MP"], (0, 2)),
    "DownC": (1, 2),
    "ShuffleV2Block": (1, 1),
}
_SCALE_ARGUMENT = {"Expand": (0, 2), "nn.Upsample": (1, 0), "DWConvTranspose2d": (2, 1)}
# Some trainers insert the input channel count before a row's arguments, and others pass the row as it is.
_TORCH_CONVOLUTIONS = {"nn.Conv2d": "Conv", "nn.ConvTranspose2d": "DWConvTranspose2d"}
_FIXED_FACTOR = {"ReOrg": 2, "space_to_depth": 2, "StemBlock": 4}
_ELEMENTWISE = re.compile(r"(?i)(BiFPN_?)?(Concat|Add)\d?(_bifpn)?|Shortcut|Sum")
_SIZE_PRESERVING = re.compile(
    r"C3\w*|C2f\w*|Bottleneck\w*|\w+CSP[A-C]?|\w*SPP\w*|SP|nn\.(BatchNorm2d|Identity|ZeroPad2d|Dropout(2d)?)"
    r"|\w*Att(ention|n)?|(SE|ECA)(Layer|Block)?|CA|CBAM|SimAM"
)
# The most common factor for these names, but a fork may differ.
_LIKELY_FACTOR = {"Stem": 4, "Conv_maxpool": 4, "conv_bn_relu_maxpool": 4}
_LIKELY_CONVOLUTIONS = "RepVGGBlock", "CBH", "DWConvblock", "DepthSepConv"
_MIN_CHANNELS = 8  # a smaller first argument may be a stride or a stage index


class _Row(NamedTuple):
    inputs: list[int]  # absolute indices, where 0 is the image and 1 the first row
    is_elementwise: bool
    factor: float | None
    likely_factor: float | None
    signature: Hashable  # equal for rows that differ only in their channel count


def infer_strides(rows: list[Any], head_inputs: list[Any], layer_count: int) -> Tensor | None:
    """Return the (layers,) strides of a head's layers, or None unless `rows` determine them all.

    Args:
        rows: The `[from, repeats, module, arguments]` rows before the detection head, with scalars as strings.
        head_inputs: The head's `from` indices. If there are more than layers, those of one stride form one layer.
        layer_count: The number of layers.
    """
    try:
        parsed = [_parse_row(index, *row) for index, row in enumerate(rows)]
        outputs = _resolve_indices(head_inputs, len(rows))
    except (LookupError, TypeError, ValueError):
        return None
    if len(outputs) + sum(len(row.inputs) for row in parsed) > MAX_CONNECTIONS:
        return None
    strides = _solve_strides(parsed, outputs, use_assumptions=False)
    if not strides:
        strides = _solve_strides(parsed, outputs, use_assumptions=True)
        # No equation detects a wrong assumption about the stem, which scales all strides. So require yolov5's range.
        if not strides or not (max(strides) == 32 or (min(strides) == 8 and max(strides) > 32)):
            return None
    if len(strides) > layer_count:
        strides = list(dict.fromkeys(strides))
    is_valid = len(strides) == layer_count and 1 <= min(strides) <= max(strides) <= MAX_STRIDE
    return torch.tensor(strides, dtype=torch.float32, device="cpu") if is_valid else None


def _solve_strides(rows: list[_Row], outputs: list[int], *, use_assumptions: bool) -> list[float]:
    """Return the strides of `outputs`, or none if the equations are contradictory or leave one undetermined.

    With `use_assumptions`, likely factors are used, and rows with the same signature have the same factor.
    """
    # Column 0 is the constant term: a variable that the first equation sets to 1. The other equations equal 0.
    columns: dict[Hashable, int] = {}
    log_strides = np.zeros((len(rows) + 1, len(rows) + 1))
    equations = [np.eye(1, len(rows) + 1)[0]]
    likely_factors = {row.signature: row.likely_factor for row in rows if row.likely_factor and use_assumptions}
    for index, row in enumerate(rows, 1):
        log_strides[index] = log_strides[row.inputs[0]]
        factor = row.factor or likely_factors.get(row.signature)
        if row.is_elementwise:
            equations += [log_strides[other] - log_strides[index] for other in row.inputs[1:]]
        elif factor:
            log_strides[index, 0] += math.log2(factor)
        else:
            log_strides[index, columns.setdefault(row.signature if use_assumptions else index, len(columns) + 1)] += 1
    system = np.array(equations)[:, : len(columns) + 1]
    targets = log_strides[outputs, : len(columns) + 1]
    inverse = np.linalg.pinv(system, 1e-10)
    exponents = targets @ inverse[:, 0]
    is_consistent = np.allclose(system @ inverse[:, 0], np.arange(len(system)) == 0, atol=1e-6)
    is_determined = np.allclose(targets @ inverse @ system, targets, atol=1e-6)
    is_integral = np.allclose(exponents, exponents.round(), atol=1e-6)
    return np.exp2(exponents.round().clip(-99, 99)).tolist() if is_consistent and is_determined and is_integral else []


def _parse_row(index: int, sources: Any, repeats: str, module: str, arguments: list[Any]) -> _Row:
    inputs = _resolve_indices(sources if isinstance(sources, list) else [sources], index)
    factor = _get_factor(module, arguments)
    likely_factor = _get_likely_factor(module, arguments)
    is_repeated = int(repeats) > 1
    if len(inputs) > 1 or (is_repeated and _may_resize(module, arguments, factor or likely_factor)):
        # It may resample its inputs, or resize as many times as depth_multiple determines.
        return _Row(inputs, bool(_ELEMENTWISE.fullmatch(module)), None, None, (index,))
    signature = module, str(arguments[1:] if _is_channel_count(arguments, 0) else arguments)
    return _Row(inputs, False, factor, 1 if is_repeated else likely_factor, signature)


def _may_resize(module: str, arguments: list[Any], factor: float | None) -> bool:
    if factor is None and any(module in table for table in (_STRIDE_ARGUMENT, _SCALE_ARGUMENT, _TORCH_CONVOLUTIONS)):
        return True  # its stride is unreadable
    return factor not in (None, 1) or _contains_two(arguments)


def _contains_two(arguments: list[Any]) -> bool:
    """Return whether an argument is 2 or a sequence with 2, which may be a stride."""
    return re.search(r"(?<![\w.])2(?![\w.])", str(arguments)) is not None


def _is_channel_count(arguments: list[Any], index: int) -> bool:
    return index < len(arguments) and str(arguments[index]).isdigit() and int(arguments[index]) >= _MIN_CHANNELS


def _get_likely_factor(module: str, arguments: list[Any]) -> float | None:
    if module in _TORCH_CONVOLUTIONS:
        has_input_channels = _is_channel_count(arguments, 1)  # otherwise this is the kernel size
        return _get_factor(_TORCH_CONVOLUTIONS[module], arguments[1:] if has_input_channels else arguments)
    if module in _LIKELY_CONVOLUTIONS:
        return _get_factor("Conv", arguments)
    return _LIKELY_FACTOR.get(module)


def _resolve_indices(sources: list[Any], row_count: int) -> list[int]:
    """Return `sources` as indices into the image and the `row_count` preceding rows. Raise IndexError if invalid."""
    if not sources:
        raise IndexError
    if not row_count:  # the first row always takes the image
        return [0] * len(sources)
    indices = range(row_count + 1)
    return [indices[source if source < 0 else source + 1] for source in map(int, sources)]


def _get_factor(module: str, arguments: list[Any]) -> float | None:
    """Return the ratio of a module's output stride to its input stride, or None if that is unknown."""

    def get_argument(index: int, default: float) -> float:
        value = arguments[index] if index < len(arguments) else default
        if isinstance(value, list) and len(value) == 2 and value[0] == value[1]:  # (height, width)
            value = value[0]
        return float(value)

    if module in _TORCH_CONVOLUTIONS:
        factors = {_get_factor(_TORCH_CONVOLUTIONS[module], values) for values in (arguments, arguments[1:])}
        return factors.pop() if len(factors) == 1 else None
    try:
        if module in _STRIDE_ARGUMENT:
            factor = get_argument(*_STRIDE_ARGUMENT[module])
        elif module in _SCALE_ARGUMENT:
            factor = 1 / get_argument(*_SCALE_ARGUMENT[module])
        elif module == "Focus":
            factor = 2 * get_argument(2, 1)
        elif module in ("nn.MaxPool2d", "nn.AvgPool2d"):
            factor = get_argument(1, get_argument(0, 0))
        elif _SIZE_PRESERVING.fullmatch(module) and not _contains_two(arguments):
            factor = 1
        else:
            factor = _FIXED_FACTOR[module]
        # Any other factor means that a fork has changed the order of the arguments.
        return factor if math.log2(factor).is_integer() else None
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return None
