"""Reading and writing anchors, dispatched by type and by file suffix.

Each format's module is imported on first use, which keeps it out of a trainer's first call.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Union

from torch import nn

from .._io import FilePath, check_not_lfs_pointer
from ..ops.validation import ArrayLike, as_anchors, as_layers, as_strides
from .anchors import CHECKPOINT_HINT, ModelAnchors, arrange_layers
from .head import Head

Model = Union[ModelAnchors, nn.Module, FilePath, ArrayLike]
"""A built model, the path of a model file or checkpoint, the result of `read_anchors`, or anchors in pixels."""

MODEL_TYPES = ModelAnchors, nn.Module, str, os.PathLike
"""The types of `Model` that are not arrays."""

_YAML_SUFFIXES = ".yaml", ".yml"
_WRITABLE_SUFFIXES = *_YAML_SUFFIXES, ".cfg"
_UNSUPPORTED_SUFFIXES = (
    *(".engine", ".plan", ".trt", ".tflite", ".pb", ".mlmodel", ".mlpackage", ".xml", ".pdmodel", ".ort"),
    *(".rknn", ".hef", ".har", ".blob", ".param", ".mnn", ".kmodel", ".cvimodel", ".om", ".dlc"),
)


def read_anchors(path: FilePath, layers: int | None = None, *, strides: ArrayLike | None = None) -> ModelAnchors:
    """Read the anchors of a model from a file, without running any of its code.

    Args:
        path: A model file (.yaml or darknet's .cfg), a checkpoint, a state dict, or an ONNX or TorchScript export.
        layers: The layer count of a model file that has only an anchor count and a custom head. Defaults to
            `len(strides)`.
        strides: (layers,) pixels in the model's layer order, for a file that does not determine them. A permutation
            of the file's own strides leaves every layer on its stride. Other values override them, with a warning.

    Returns:
        The anchors as (layers, per layer, 2) pixels, with the strides and input size where known.

    Raises:
        FileNotFoundError: If `path` does not exist.
        ValueError: If the file is damaged, exceeds a size limit or has no readable anchors, or if `strides` has the
            wrong length or is required to convert grid units to pixels.
        ImportError: For an ONNX file, if the onnx package is not installed.
    """
    suffix = Path(path).suffix.lower()
    check_not_lfs_pointer(path)
    if suffix in _UNSUPPORTED_SUFFIXES and os.path.exists(path):  # some exports are directories
        raise ValueError(
            f"{path} has an unsupported format: among exports, only ONNX and TorchScript are read. {CHECKPOINT_HINT}. "
            "A runtime that decodes boxes outside the model, as RKNN, Hailo, DepthAI and ncnn do, also has the "
            "anchors in its post-processing code or configuration"
        )
    if not os.path.isfile(path):
        raise FileNotFoundError(f"there is no file {str(path)!r}")
    if suffix == ".weights":
        raise ValueError(
            f"{path} contains no anchors: darknet stores them in the .cfg that it was trained with, such as "
            f"{Path(path).with_suffix('.cfg').name}"
        )
    if suffix in _YAML_SUFFIXES:
        from .yaml_config import read_model_yaml

        model = read_model_yaml(path, layers or (None if strides is None else len(as_strides(strides))))
    elif suffix == ".cfg":
        from .darknet_cfg import read_darknet_cfg

        model = read_darknet_cfg(path)
    elif suffix == ".onnx":
        from .onnx import read_onnx

        model = read_onnx(path)
    else:  # torch archives have many suffixes
        from .checkpoint import read_checkpoint

        model = read_checkpoint(path, strides)
    return model.apply_strides(strides)


def is_writable(path: FilePath) -> bool:
    """Return whether `write_anchors` accepts files with the suffix of `path`."""
    return Path(path).suffix.lower() in _WRITABLE_SUFFIXES


def write_anchors(
    path: FilePath | nn.Module, anchors: ModelAnchors | ArrayLike, *, strides: ArrayLike | None = None
) -> None:
    """Write anchors to a model file or a built model, each layer to the layer of the same stride.

    In a file, only the anchors' numbers change. A built model is updated in place and keeps its units.

    Args:
        path: A model file (.yaml or darknet's .cfg), or a built model.
        anchors: A `ModelAnchors`, or (layers, per layer, 2) pixels in the order of `strides` or else of the target's
            layers. A cfg also accepts its (num, 2) list, and a built model (n, 2) ascending by area.
        strides: (layers,) pixels: the strides of the target's layers where it does not determine them, and those of
            `anchors` where they have none.

    Raises:
        ValueError: If `path` is a checkpoint or an export; if the layer count, the strides or a cfg's input size
            differ from those of `anchors`; or if `strides` is None and a model file's strides cannot be inferred.
        OSError: If the file is missing or read-only.
    """
    if not isinstance(path, (str, os.PathLike)):
        _write_head(Head(path, strides), anchors, strides)
        return
    if not is_writable(path):
        raise ValueError(
            f"{path} is not a model file ({', '.join(_WRITABLE_SUFFIXES)}): trained weights are valid only with their "
            "own anchors"
        )
    check_not_lfs_pointer(path)
    if Path(path).suffix.lower() in _YAML_SUFFIXES:
        from .yaml_config import write_model_yaml

        write_model_yaml(path, anchors, strides)
    else:
        from .darknet_cfg import write_darknet_cfg

        write_darknet_cfg(path, anchors, strides)


def _write_head(head: Head, anchors: ModelAnchors | ArrayLike, strides: ArrayLike | None) -> None:
    target = ModelAnchors(head.get_anchors(), head.strides)
    values = as_anchors(anchors.anchors if isinstance(anchors, ModelAnchors) else anchors)
    if values.numel() != target.anchors.numel():
        raise ValueError(f"model has anchors of shape {tuple(target.anchors.shape)}, got {tuple(values.shape)}")
    if values.ndim == 2 and head.strides is not None:
        anchors = ModelAnchors(values.reshape_as(target.anchors), head.strides.sort().values)
    elif values.ndim == 2 or (len(target.anchors) == 1 and head.strides is None):
        anchors = values.reshape_as(target.anchors)
    head.set_anchors(arrange_layers(anchors, target, "model", strides))


def as_model(
    value: Model, layers: int | None = None, *, strides: ArrayLike | None = None, name: str = "model"
) -> ModelAnchors:
    """Convert any `Model` to `ModelAnchors` on the CPU, as in `read_anchors`. Errors call it `name`."""
    if isinstance(value, (str, os.PathLike)):
        return read_anchors(value, layers, strides=strides)
    if isinstance(value, nn.Module):
        from .built import read_built_model

        value = read_built_model(value, strides, name)
    elif not isinstance(value, ModelAnchors):
        try:
            value = ModelAnchors(as_layers(value).float().cpu())
        except ValueError as error:
            raise ValueError(f"{name} is not a built model, a path or an array of anchors: {error}") from None
    return value.apply_strides(strides)
