"""The trainer's settings that determine which labels reach the loss."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Union

from .._io import MAX_YAML_BYTES, FilePath, parse_yaml, read_text
from ..ops.validation import check_above

HypSource = Union["Hyp", Mapping[str, Any], FilePath]
"""A hyperparameter file, or its content."""

_KEYS = "anchor_t", "scale", "translate", "degrees", "shear", "mosaic"
_MAX_VALUE = 1_000_000
_OLD_MAX_ASPECT = 20.0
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


def as_hyp(source: HypSource | None, stored: Mapping[str, Any] | None = None, max_aspect: float | None = None) -> Hyp:
    """Return the settings in `source`, or else those `stored` in a checkpoint, or else the defaults."""
    if source is None:
        hyp = replace(_parse_values(stored or {}, "the checkpoint"), discards_anchors=False)
    elif isinstance(source, Hyp):
        hyp = source
    elif isinstance(source, Mapping):
        hyp = _parse_user_values(source, "hyp")
    else:
        hyp = _parse_user_values(parse_yaml(read_text(source, MAX_YAML_BYTES), source)[0], str(source))
    if max_aspect is None:
        return hyp
    check_above(max_aspect, "max_aspect", 1)
    return replace(hyp, max_aspect=max_aspect)


def get_dataset_hyp(dataset: Any) -> Hyp:
    """Return the augmentation of a trainer's dataset. Missing or invalid attributes fall back to yolov5's defaults."""
    values = getattr(dataset, "hyp", None)
    try:
        hyp = _parse_values(values if isinstance(values, Mapping) else {}, "dataset.hyp")
    except ValueError:
        hyp = Hyp()
    rect = bool(getattr(dataset, "rect", False))
    hyp = replace(hyp, rect=rect, max_aspect=_find_max_aspect(dataset) or hyp.max_aspect)
    if not getattr(dataset, "augment", True):
        return replace(hyp, augment=False, scale=0, extra_scale=0, translate=0, degrees=0, shear=0, mosaic=0)
    return replace(hyp, mosaic=0) if rect or getattr(dataset, "mosaic", True) is False else hyp


def _parse_user_values(values: Mapping[str, Any], origin: str) -> Hyp:
    if values and not any(key in values for key in (*_KEYS, "lr0")) and not _as_number(values.get("anchors")) > 0:
        raise ValueError(f"{origin} is not a hyperparameter file: it has none of the keys lr0, {', '.join(_KEYS)}")
    return _parse_values(values, origin)


def _parse_values(values: Mapping[str, Any], origin: str) -> Hyp:
    numbers: dict[str, Any] = {key: _as_number(values[key]) for key in _KEYS if key in values}
    for key, number in numbers.items():
        if not 0 <= number <= _MAX_VALUE or (key == "anchor_t" and number <= 1):
            allowed = f"{'above 1, up' if key == 'anchor_t' else 'from 0'} to {_MAX_VALUE:,}"
            raise ValueError(f"{key} in {origin} must be a number {allowed}, got {str(values[key])[:60]!r}")
    yolov7 = any(key in values for key in _YOLOV7_KEYS)
    before_v6 = "lr0" in values and "mixup" in values and "copy_paste" not in values  # v6.0 requires copy_paste
    return Hyp(
        **numbers,
        extra_scale=_YOLOV7_EXTRA_SCALE * yolov7,
        max_aspect=_OLD_MAX_ASPECT if yolov7 or before_v6 else Hyp.max_aspect,
        discards_anchors=_as_number(values.get("anchors")) > 0,
        uses_ota=yolov7 and _as_number(values.get("loss_ota", 1)) == 1,
    )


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
