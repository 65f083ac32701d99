"""The anchors and input size of an ONNX export, found by tracing its graph from each sigmoid. It is never run.

With s a sigmoid, a box center is 2 * stride * s + offset, and a box size is 4 * anchor * s ** 2. Exporters group these
factors in different ways and name none of them, so they are multiplied out along the graph.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Union

import numpy as np
import torch

from .._io import MB, FilePath, check_not_lfs_pointer, read_bytes
from ..ops.validation import MAX_ANCHORS, MAX_STRIDE
from .anchors import CHECKPOINT_HINT, ModelAnchors, UnsupportedModelError, translate_errors, untile_anchors

try:
    import onnx
except ImportError as error:
    raise ImportError("reading an ONNX file needs the onnx package: pip install 'autoanchor_torch[onnx]'") from error

MAX_ONNX_BYTES = 2048 * MB  # protobuf's own limit
MAX_CONSTANT_VALUES = 64_000_000
"""The total for a graph's box decoding. At 4096 px, a head of five layers has 17 million."""

# Expand is left to broadcasting, since in a dynamic export its shape comes from the input.
_IDENTITY_OPS = "Identity", "Expand"
_FOLDED_OPS = "Cast", "Mul", "Gather", "Reshape", "Unsqueeze"
_VALUE_PRESERVING_OPS = "Identity", "Cast", "Reshape", "Expand", "Transpose"
_SLICING_OPS = "Split", "Slice"
_NOT_ONE_HEAD = f"decodes boxes as yolov5 does only in part, or not as one uniform head. {CHECKPOINT_HINT}"


def read_onnx(path: FilePath) -> ModelAnchors:
    """Read the anchors and strides in pixels, with the layers in the order of the graph's output."""
    content = read_bytes(path, MAX_ONNX_BYTES)
    with translate_errors(path, "an ONNX model"):
        graph = onnx.load_model_from_string(content).graph
        if not graph.node:
            raise EOFError
        layers = _find_decoded_layers(graph, _Constants(graph, Path(path).parent))
        anchors = torch.tensor(np.stack([layer.anchors for layer in layers]), dtype=torch.float32, device="cpu")
        strides = torch.tensor([layer.stride for layer in layers], dtype=torch.float32, device="cpu")
        return ModelAnchors(anchors, strides, img_size=_get_input_size(graph))


def _get_shape(value: onnx.ValueInfoProto) -> list[int]:
    return [dimension.dim_value for dimension in value.type.tensor_type.shape.dim]  # 0 where it is dynamic


def _get_input_size(graph: onnx.GraphProto) -> tuple[int, int] | None:
    shape = _get_shape(graph.input[0])
    return (shape[3], shape[2]) if len(shape) == 4 and 0 < shape[1] < min(shape[2:]) else None


class _Constants:
    """The values of a graph that do not depend on its input, computed on request."""

    def __init__(self, graph: onnx.GraphProto, directory: Path) -> None:
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}
        self._producers = {name: node for node in graph.node for name in node.output}
        self._directory = directory.resolve()
        self._cache: dict[str, np.ndarray | None] = {}
        self._value_count = 0

    def get_value(self, name: str) -> np.ndarray | None:
        """Return the value up to broadcasting, or None if it depends on the input or on an unsupported operator."""
        if name not in self._cache:
            self._cache[name] = (
                self._read_tensor(self._initializers[name]) if name in self._initializers else self._fold_node(name)
            )
        return self._cache[name]

    def _fold_node(self, name: str) -> np.ndarray | None:
        node = self._producers.get(name)
        if node is None or node.op_type not in ("Constant", "ConstantOfShape", *_IDENTITY_OPS, *_FOLDED_OPS):
            return None
        attributes = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
        if node.op_type in ("Constant", "ConstantOfShape"):
            value = next(iter(attributes.values()), 0)
            return self._read_tensor(value) if isinstance(value, onnx.TensorProto) else np.array(value)
        if node.op_type in _IDENTITY_OPS:
            return self.get_value(node.input[0])
        if any(self.get_value(source) is None for source in node.input):
            return None
        return self._apply_operator(node.op_type, attributes, *map(self.get_value, node.input))

    def _apply_operator(
        self, operator: str, attributes: dict[str, Any], first: Any, second: Any = None
    ) -> np.ndarray | None:
        if operator == "Cast":
            self._count_values(first.size)
            return first.astype(onnx.helper.tensor_dtype_to_np_dtype(attributes["to"]))
        if operator == "Mul":
            self._count_values(np.broadcast(first, second).size)
            return first * second
        if operator == "Gather":
            self._count_values(first.size * second.size)
            return first.take(second, attributes.get("axis", 0))
        if operator == "Unsqueeze":
            return np.expand_dims(first, tuple(attributes.get("axes", second)))
        try:
            return first.reshape(second)
        except ValueError:  # it relies on a preceding Expand
            return None

    def _count_values(self, values: int) -> None:
        self._value_count += abs(values)
        if self._value_count > MAX_CONSTANT_VALUES:
            raise UnsupportedModelError(
                f"decodes boxes with more constants than the limit of {MAX_CONSTANT_VALUES:,} values"
            )

    def _read_tensor(self, tensor: onnx.TensorProto) -> np.ndarray:
        count = math.prod(tensor.dims)
        self._count_values(count)
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return onnx.numpy_helper.to_array(tensor)
        entries = {entry.key: entry.value for entry in tensor.external_data}
        source = (self._directory / entries["location"]).resolve()
        if not source.is_relative_to(self._directory) or not source.is_file():
            raise UnsupportedModelError(
                f"stores constants in {entries['location'][:200]!r}, which must be a file in the same directory"
            )
        try:
            check_not_lfs_pointer(source)
        except ValueError as error:
            raise UnsupportedModelError(f"stores constants in another file: {error}") from None
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        return np.fromfile(source, dtype, abs(count), offset=int(entries.get("offset", 0))).reshape(tensor.dims)


@dataclass(frozen=True, eq=False)
class _Term:
    """`factor` * s ** `power`, plus an offset if `has_offset`."""

    factor: np.ndarray
    """A scalar, or (per layer, 2)."""
    power: int = 1
    has_offset: bool = False
    centers: _Term | None = None
    """The box centers that an in-place head has already written to a slice of it."""


@dataclass(frozen=True, eq=False)
class _Layer:
    anchors: np.ndarray
    """(per layer, 2) pixels."""
    stride: float


_SIGMOID = _Term(np.array(1.0))
_Value = Union[_Term, list[_Layer], None]


def _find_decoded_layers(graph: onnx.GraphProto, constants: _Constants) -> list[_Layer]:
    """Return the layers in the order in which the graph concatenates or outputs their boxes."""
    values: dict[str, _Value] = {}
    for node in graph.node:
        result = _evaluate_node(node, [values.get(name) for name in node.input], constants)
        values.update(dict.fromkeys(node.output, result))
    decoded = {name: value for name, value in values.items() if isinstance(value, list)}
    if not decoded:
        raise UnsupportedModelError(
            "contains no anchors that can be read: its graph does not decode boxes as yolov5 does. yolov5 v5.0 and "
            "yolov7 omit that without --grid, exports for RKNN and Hailo remove it, quantization hides it, and "
            f"YOLOv8 and later have no anchors. {CHECKPOINT_HINT}, or look in the runtime's post-processing"
        )
    layers = max(decoded.values(), key=len)
    if len(layers) == 1:  # one output per layer
        layers = list(dict.fromkeys(layer for output in graph.output for layer in decoded.get(output.name, [])))
        # An undecoded output with the rank of a decoded one may be another layer.
        ranks = {(len(_get_shape(output)), output.name in decoded) for output in graph.output}
        if len(ranks) > len(dict(ranks)):
            raise UnsupportedModelError(_NOT_ONE_HEAD)
    all_layers = {layer for value in decoded.values() for layer in value}
    if len(layers) != len(all_layers) or len({layer.anchors.shape for layer in layers}) > 1:
        raise UnsupportedModelError(_NOT_ONE_HEAD)
    return layers


def _evaluate_node(node: onnx.NodeProto, inputs: list[_Value], constants: _Constants) -> _Value:
    operator = node.op_type
    if operator == "Sigmoid":
        return _SIGMOID
    if not any(inputs):
        return None
    if operator in _VALUE_PRESERVING_OPS or (operator in _SLICING_OPS and isinstance(inputs[0], _Term)):
        return inputs[0]
    if operator == "Concat":
        return _concatenate_values(inputs)
    if operator == "ScatterND":
        return _scatter_term(inputs[0], inputs[2])
    if operator == "Mul" and node.input[0] == node.input[1]:
        return _square_term(inputs[0])
    if operator not in ("Add", "Sub", "Mul", "Pow"):
        return None
    index = 1 if inputs[0] is None and operator in ("Add", "Mul") else 0
    term = inputs[index]
    other_name = node.input[1 - index]
    if not isinstance(term, _Term) or inputs[1 - index] is not None:
        return None
    if operator in ("Add", "Sub"):
        # yolov5-face copies its sigmoids by adding them to zeros.
        addend = constants.get_value(other_name) if term is _SIGMOID else None
        return term if addend is not None and not addend.any() else _Term(term.factor, term.power, has_offset=True)
    constant = constants.get_value(other_name)
    if constant is None:
        return None
    return _scale_term(term, constant) if operator == "Mul" else _square_term(term, constant)


def _scale_term(term: _Term, constant: np.ndarray) -> _Term | None:
    factor = constant.reshape(()) if constant.size == 1 else untile_anchors(constant)
    if factor is None or factor.size > 2 * MAX_ANCHORS:
        return None
    return _Term(term.factor * factor.astype(float), term.power, term.has_offset)


def _square_term(term: _Value, exponent: np.ndarray | int = 2) -> _Term | None:
    if isinstance(term, _Term) and term.power == 1 and not term.has_offset and np.all(exponent == 2):
        return _Term(term.factor**2, power=2)
    return None


def _scatter_term(target: _Value, update: _Value) -> _Value:
    """Evaluate an in-place write: of the sigmoids, then the centers, then the sizes. Landmarks may come between."""
    if not isinstance(target, _Term):
        return target or (update if update is _SIGMOID else None)
    if isinstance(update, _Term) and update.has_offset:
        return replace(target, centers=update)
    return target if target is _SIGMOID and update in (None, _SIGMOID) else _make_layer(target.centers, update)


def _concatenate_values(inputs: list[_Value]) -> _Value:
    """Return a layer from its centers, sizes and scores, or a head from its layers."""
    if inputs[0] is _SIGMOID:  # the box channels come first, and raw landmarks may follow
        return _SIGMOID
    parts = [value for value in inputs if isinstance(value, list)]
    if not parts:
        return _make_layer(inputs[0], inputs[1]) if len(inputs) > 1 else None
    if len(parts) != len(inputs) or sum(map(len, parts)) > MAX_ANCHORS:
        raise UnsupportedModelError(_NOT_ONE_HEAD)
    return [layer for part in parts for layer in part]


def _make_layer(centers: _Value, sizes: _Value) -> list[_Layer] | None:
    if not (isinstance(centers, _Term) and centers.power == 1 and centers.has_offset):
        return None
    if not (isinstance(sizes, _Term) and sizes.power == 2 and not sizes.has_offset and sizes.factor.ndim == 2):
        return None
    stride = float(centers.factor.flat[0]) / 2
    # A graph that outputs boxes in grid units or as fractions of the image has a stride of 1 or less.
    in_pixels = stride.is_integer() and 1 < stride <= MAX_STRIDE and (centers.factor == 2 * stride).all()
    return [_Layer(sizes.factor / 4, stride)] if in_pixels else None
