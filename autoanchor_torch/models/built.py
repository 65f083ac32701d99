"""`ModelAnchors` from a built model. Checkpoints are read through the same code, so the two cannot differ."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..ops.validation import ArrayLike
from .anchors import ModelAnchors
from .head import Head
from .submodules import find_dict, iter_modules
from .units import are_close
from .yaml_config import get_config_anchors


def read_built_model(model: Any, strides: ArrayLike | None = None, name: str = "model") -> ModelAnchors:
    """Read the anchors that inference uses, and the numbers in `model.hyp`. The arguments are as in `Head`."""
    head = Head(model, strides, name=name)
    anchors = head.get_inference_anchors()
    config = find_dict(iter_modules(model), "yaml")
    return ModelAnchors(
        anchors,
        head.strides,
        stale_yaml=bool(config) and _is_stale(config, anchors),
        loss_disagrees=not head.is_consistent(),
        hyp=head.hyp,
    )


def _is_stale(config: dict[str, Any], anchors: Tensor) -> bool:
    try:
        embedded = get_config_anchors(config, "the embedded yaml", len(anchors))
    except ValueError:
        return True
    return embedded.shape != anchors.shape or not are_close(embedded, anchors)
