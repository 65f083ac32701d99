"""Reading and writing anchors, dispatched by type and by file suffix.

Each format's module is imported on first use, which keeps it out of a trainer's first call.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Union

from torch import nn

from .._io import FilePath, check_not_lfs_pointer
from .._logging import logger
from ..ops.validation import ArrayLike, as_anchors, as_layers, as_strides
from .anchors import CHECKPOINT_HINT, Fit, ModelAnchors, arrange_layers, split_layers, unwrap_fit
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
# Relative to a trainer's run directory or its weights directory, in order of preference.
_RUN_FILES = "weights/best.pt", "weights/last.pt", "best.pt", "last.pt", "anchors.yaml"


def read_anchors(
    path: FilePath | nn.Module, layers: int | None = None, *, strides: ArrayLike | None = None
) -> ModelAnchors:
    """Read the anchors of a built model, or of a file without running any of its code.

    Args:
        path: A model file (.yaml or darknet's .cfg), a checkpoint, a state dict, an ONNX or TorchScript export, a
            trainer's run directory, or a built model.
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
    if not isinstance(path, (str, os.PathLike)):
        from .built import read_built_model

        return read_built_model(path, strides).apply_strides(strides)
    suffix = Path(path).suffix.lower()
    check_not_lfs_pointer(path)
    if suffix in _UNSUPPORTED_SUFFIXES and os.path.exists(path):  # some exports are directories
        raise ValueError(
            f"{path} has an unsupported format: among exports, only ONNX and TorchScript are read. {CHECKPOINT_HINT}. "
            "A runtime that decodes boxes outside the model, as RKNN, Hailo, DepthAI and ncnn do, also has the "
            "anchors in its post-processing code or configuration"
        )
    if os.path.isdir(path):
        return read_anchors(_find_run_file(path), layers, strides=strides)
    if not os.path.isfile(path):
        raise FileNotFoundError(f"there is no file {str(path)!r}")
    if suffix == ".weights":
        raise ValueError(
            f"{path} contains no anchors: darknet stores them in the .cfg that it was trained with, such as "
            f"{Path(path).with_suffix('.cfg').name}"
        )
    if _is_yaml(path):
        from .yaml_config import read_model_yaml

        if not layers and strides is not None:
            layers = len(as_strides(strides))
        model = read_model_yaml(path, layers)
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


def _find_run_file(directory: FilePath) -> Path:
    for name in _RUN_FILES:
        path = Path(directory, name)
        if path.is_file():
            logger.info(f"Reading {path}")
            return path
    raise FileNotFoundError(
        f"{directory} is a directory with none of {', '.join(_RUN_FILES)}: pass one run, such as runs/train/exp, or a "
        "file. For an export, pass the checkpoint that it was exported from"
    )


def is_writable(path: FilePath) -> bool:
    """Return whether `write_anchors` accepts files with the suffix of `path`."""
    return Path(path).suffix.lower() in _WRITABLE_SUFFIXES


def write_anchors(
    path: FilePath | nn.Module,
    anchors: Model | Fit,
    *,
    strides: ArrayLike | None = None,
    output: FilePath | None = None,
) -> None:
    """Write anchors to a model file or a built model, each layer to the layer of the same stride.

    In a file, only the anchors' numbers change. A built model is updated in place and keeps its units. In distributed
    training, call this on every rank.

    Args:
        path: A model file (.yaml or darknet's .cfg), or a built model.
        anchors: The result of a fit, another model, or (layers, per layer, 2) pixels in the order of `strides` or
            else of the target's layers. (n, 2) pixels may be in that order or ascending by area, or a cfg's own list.
        strides: (layers,) pixels: the strides of the target's layers where it does not determine them, and those of
            `anchors` where they have none.
        output: Where to write a copy of the model file with the new anchors. `path` is then unchanged.

    Raises:
        ValueError: If `path` is a checkpoint or an export; if the layer count, the strides or a cfg's input size
            differ from those of `anchors`; if `strides` is None and a model file's strides cannot be inferred; or if
            `output` is not another file of the same type.
        OSError: If the file is missing or read-only.
    """
    if output is not None:
        check_output(path, output)
    if isinstance(anchors, (str, os.PathLike, nn.Module)):
        source = read_anchors(anchors, strides=strides)
    else:
        source = unwrap_fit(anchors)
    if not isinstance(path, (str, os.PathLike)):
        _write_head(Head(path, strides), source, strides)
        return
    _check_model_file(path)
    if _is_yaml(path):
        from .yaml_config import write_model_yaml

        write_model_yaml(path, source, strides, output)
    else:
        from .darknet_cfg import write_darknet_cfg

        write_darknet_cfg(path, source, strides, output)


def check_output(path: FilePath | nn.Module, output: FilePath) -> None:
    """Raise unless `write_anchors` can write a copy of `path` to `output`."""
    if not isinstance(path, (str, os.PathLike)):
        raise ValueError(f"output needs the path of a model file to copy, got {type(path).__name__}")
    _check_model_file(path)
    if not is_writable(output) or _is_yaml(output) != _is_yaml(path):
        raise ValueError(f"{output} would be a copy of {path}, so it must end in {Path(path).suffix}")
    if not Path(output).parent.is_dir():
        raise FileNotFoundError(f"{output} is in a directory that does not exist")
    if os.path.exists(output) and os.path.samefile(path, output):
        raise ValueError(f"{output} is the same file as {path}: the output must be another file")


def _check_model_file(path: FilePath) -> None:
    if not is_writable(path):
        raise ValueError(
            f"{path} is not a model file ({', '.join(_WRITABLE_SUFFIXES)}): trained weights are valid only with their "
            "own anchors"
        )
    check_not_lfs_pointer(path)


def _is_yaml(path: FilePath) -> bool:
    return Path(path).suffix.lower() in _YAML_SUFFIXES


def _write_head(head: Head, anchors: ModelAnchors | ArrayLike, strides: ArrayLike | None) -> None:
    target = ModelAnchors(head.get_anchors(), head.strides)
    values = as_anchors(anchors.anchors if isinstance(anchors, ModelAnchors) else anchors)
    if values.numel() != target.anchors.numel():
        raise ValueError(f"model has anchors of shape {tuple(target.anchors.shape)}, got {tuple(values.shape)}")
    if len(target.anchors) == 1 and head.strides is None:  # such as (n, 2), which the model splits into layers itself
        anchors = values.reshape_as(target.anchors)
    head.set_anchors(arrange_layers(anchors, target, "model", strides), on_every_rank=True)


def as_model(
    value: Model | Fit, layers: int | None = None, *, strides: ArrayLike | None = None, name: str = "model"
) -> ModelAnchors:
    """Convert any `Model` to `ModelAnchors` on the CPU, as in `read_anchors`. Errors call it `name`."""
    if isinstance(value, (str, os.PathLike)):
        return read_anchors(value, layers, strides=strides)
    value = unwrap_fit(value)
    if isinstance(value, nn.Module):
        from .built import read_built_model

        value = read_built_model(value, strides, name)
    elif not isinstance(value, ModelAnchors):
        try:
            array = as_anchors(value).float().cpu()
        except ValueError as error:
            raise ValueError(f"{name} is not a built model, a path or an array of anchors: {error}") from None
        value = ModelAnchors(as_layers(array))
        if array.ndim == 2 and strides is not None and len(array) % len(layer_strides := as_strides(strides)) == 0:
            value = split_layers(array, ModelAnchors(array.reshape(len(layer_strides), -1, 2)), layer_strides)
    return value.apply_strides(strides)
