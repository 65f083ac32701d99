"""The trainer's settings that determine which labels reach the loss."""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Union

from .._io import MAX_YAML_BYTES, FilePath, parse_yaml, read_text
from ..ops.validation import check_above

HypSource = Union["Hyp", Mapping[str, Any], FilePath]
"""A hyperparameter file, or its content."""

_KEYS = "anchor_t", "scale", "translate", "degrees", "shear", "mosaic"
_MAX_VALUE = 1_000_000
_OLD_MAX_ASPECT = 20.0
_MIN_POLYGON_AREA = 0.01
_YOLOV7_KEYS = "paste_in", "loss_ota"
_YOLOV7_EXTRA_SCALE = 0.1


@dataclass(frozen=True)
class Hyp:
    """The fields up to `mosaic` are keys of a hyperparameter file. The defaults are those of hyp.scratch-low.yaml."""

    anchor_t: float = 4.0
    scale: float = 0.5
    translate: float = 0.1
    degrees: float = 0.0
    shear: float = 0.0
    mosaic: float = 1.0
    extra_scale: float = 0.0
    """Added to the maximum resize factor only, as in yolov7."""
    max_aspect: float = 100.0
    """The box filter drops boxes of this aspect ratio or more."""
    min_area: float = 0.1
    """The box filter drops a box unless the crop leaves more than this fraction of its area."""
    min_mosaic_area: float = 0.1
    """The same in a mosaic."""
    augment: bool = True
    """Without augmentation there is no box filter either."""
    rect: bool = False
    discards_anchors: bool = False
    """Whether an `anchors:` entry replaces the model's with placeholders."""
    uses_ota: bool = False
    """Whether the loss is yolov7's OTA, which keeps only a few of the ratio matches."""

    @property
    def scales(self) -> tuple[float, float]:
        """The minimum and maximum factor by which an image is resized."""
        return 1 - self.scale, 1 + self.scale + self.extra_scale


def resolve_hyp(
    source: HypSource | None = None,
    dataset: Any = None,
    model_hyp: Mapping[str, Any] | None = None,
    *,
    anchor_t: float | None = None,
    max_aspect: float | None = None,
    rect: bool | None = None,
    has_polygons: bool = False,
) -> Hyp:
    """Take each setting from the first that has it: a keyword, `source`, a trainer's `dataset`, or `model_hyp`."""
    settings = _parse_stored_values(model_hyp)
    settings.pop("discards_anchors", None)  # it applied to the run that made the model
    settings |= _parse_stored_values(getattr(dataset, "hyp", None))
    settings |= _read_dataset_settings(dataset)
    if source is not None:
        settings |= {"augment": True} | _read_user_values(source)
    if dataset_max_aspect := _find_max_aspect(dataset):  # the trainer's code is surer than the keys of a file
        settings["max_aspect"] = dataset_max_aspect
    if has_polygons:
        settings["min_mosaic_area"] = _MIN_POLYGON_AREA
    if anchor_t is not None:
        settings["anchor_t"] = float(anchor_t)
    if max_aspect is not None:
        check_above(max_aspect, "max_aspect", 1)
        settings["max_aspect"] = max_aspect
    if rect is not None:
        settings["rect"] = rect

    hyp = Hyp(**settings)
    if not hyp.augment:
        return replace(hyp, scale=0, extra_scale=0, translate=0, degrees=0, shear=0, mosaic=0)
    if hyp.rect:
        return replace(hyp, mosaic=0)
    return hyp


def _read_dataset_settings(dataset: Any) -> dict[str, Any]:
    """Return the settings that are attributes of a trainer's dataset, and in no hyperparameter file."""
    if dataset is None:
        return {}
    settings: dict[str, Any] = {"augment": getattr(dataset, "augment", True) is not False}
    if getattr(dataset, "rect", False):
        settings["rect"] = True
    elif getattr(dataset, "mosaic", True) is False:
        settings["mosaic"] = 0
    if hasattr(dataset, "downsample_ratio"):  # only the segmentation trainer warps polygons outside a mosaic too
        settings["min_area"] = _MIN_POLYGON_AREA
    return settings


def _read_user_values(source: HypSource) -> dict[str, Any]:
    if isinstance(source, Hyp):
        return asdict(source)
    if isinstance(source, Mapping):
        values = source
        origin = "hyp"
    elif not isinstance(source, (str, os.PathLike)):
        raise ValueError(f"hyp must be a path or a mapping, got {type(source).__name__}")
    else:
        values = parse_yaml(read_text(source, MAX_YAML_BYTES), source)[0]
        origin = str(source)
    if values and not any(key in values for key in (*_KEYS, "lr0")) and not _as_number(values.get("anchors")) > 0:
        raise ValueError(f"{origin} is not a hyperparameter file: it has none of the keys lr0, {', '.join(_KEYS)}")
    for key in _KEYS:
        if key in values and not _is_valid(key, values[key]):
            allowed = "above 1, up" if key == "anchor_t" else "from 0"
            raise ValueError(
                f"{key} in {origin} must be a number {allowed} to {_MAX_VALUE:,}, got {str(values[key])[:60]!r}"
            )
    return _parse_stored_values(values)


def _parse_stored_values(values: Any) -> dict[str, Any]:
    """Return the fields of `Hyp` that `values` specify. A fork may give a key another meaning, which is skipped."""
    if not isinstance(values, Mapping):
        return {}
    settings: dict[str, Any] = {key: _as_number(values[key]) for key in _KEYS if _is_valid(key, values.get(key))}
    if "anchors" in values or "lr0" in values:
        settings["discards_anchors"] = _as_number(values.get("anchors")) > 0
    if any(key in values for key in _YOLOV7_KEYS):
        uses_ota = _as_number(values.get("loss_ota", 1)) == 1
        settings.update(extra_scale=_YOLOV7_EXTRA_SCALE, max_aspect=_OLD_MAX_ASPECT, uses_ota=uses_ota)
    elif "lr0" in values:  # a complete file of yolov5
        is_before_v6 = "mixup" in values and "copy_paste" not in values  # v6.0 requires copy_paste
        settings.update(extra_scale=0.0, max_aspect=_OLD_MAX_ASPECT if is_before_v6 else Hyp.max_aspect, uses_ota=False)
    return settings


def _is_valid(key: str, value: Any) -> bool:
    number = _as_number(value)
    return 0 <= number <= _MAX_VALUE and (key != "anchor_t" or number > 1)


def _as_number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _find_max_aspect(dataset: Any) -> float | None:
    """Return the default `ar_thr` of the `box_candidates` that the dataset's module calls, which users often edit."""
    for dataset_type in type(dataset).__mro__:
        warp = getattr(inspect.getmodule(dataset_type), "random_perspective", None)
        box_filter = getattr(warp, "__globals__", {}).get("box_candidates")
        limit = inspect.signature(box_filter).parameters.get("ar_thr") if callable(box_filter) else None
        if limit is not None and _as_number(limit.default) > 1:
            return float(limit.default)
    return None
