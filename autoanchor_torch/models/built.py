"""`ModelAnchors` from a built model. Checkpoints are read through the same code, so the two cannot differ."""

from __future__ import annotations

import numbers
import sys
from typing import Any

import torch
from torch import Tensor

from ..ops.validation import ArrayLike
from .anchors import ModelAnchors
from .head import Head, iter_modules
from .yaml_config import get_config_anchors


def read_built_model(model: Any, strides: ArrayLike | None = None, name: str = "model") -> ModelAnchors:
    """Read the anchors that inference uses, and the numbers in `model.hyp`. The arguments are as in `Head`."""
    head = Head(model, strides, name=name)
    anchors = head.get_inference_anchors()
    config = _find_dict(model, "yaml")
    return ModelAnchors(
        anchors,
        head.strides,
        stale_yaml=bool(config) and _is_stale(config, anchors),
        loss_disagrees=not head.is_consistent(),
        hyp={key: value for key, value in _find_dict(model, "hyp").items() if _is_finite_number(value)},
    )


def _find_dict(model: Any, name: str) -> dict[str, Any]:
    """Return the attribute `name` of the outermost module in which it is a dict."""
    values = (getattr(module, "__dict__", {}).get(name) for module in iter_modules(model))
    return next((value for value in values if isinstance(value, dict)), {})


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and abs(value) <= sys.float_info.max


def _is_stale(config: dict[str, Any], anchors: Tensor) -> bool:
    try:
        embedded = get_config_anchors(config, "the embedded yaml", len(anchors))
    except ValueError:
        return True
    return embedded.shape != anchors.shape or not torch.allclose(embedded, anchors, rtol=0.01)
