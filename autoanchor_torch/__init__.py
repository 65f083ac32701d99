"""Fit anchor boxes to labels on torch tensors: a drop-in for yolov5's AutoAnchor."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "1.0.0"

# Names load on first use, so that `autoanchor --help` need not wait for torch.
_EXPORTS = {
    "models.formats": ["format_anchors"],
    "models.anchors": ["ModelAnchors"],
    "models.io": ["read_anchors", "write_anchors"],
    "datasets.boxes": ["Boxes", "load_boxes"],
    "ops.metrics": ["class_balanced_weights", "iou_metric", "ratio_metric", "small_object_weights"],
    "ops.scoring": ["AnchorScores", "score_anchors"],
    "ops.fit": ["AnchorFit", "batched_kmeans", "fit_anchors"],
    "diagnostics.report": ["FitReport", "check_fit"],
    "diagnostics.darknet": ["check_darknet"],
    "fitting.darknet": ["fit_darknet"],
    "fitting.model": ["evolve_anchors", "fit_by_layer", "fit_model"],
    "diagnostics.plot": ["plot_anchors", "plot_sweep"],
    "diagnostics.sweep": ["sweep_anchors"],
    "yolov5.autoanchor": ["check_anchor_order", "check_anchors", "kmean_anchors"],
    "yolov5.monkey_patch": ["patch", "unpatch"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULE_OF)

if TYPE_CHECKING:
    from .datasets.boxes import Boxes as Boxes
    from .datasets.boxes import load_boxes as load_boxes
    from .diagnostics.darknet import check_darknet as check_darknet
    from .diagnostics.plot import plot_anchors as plot_anchors
    from .diagnostics.plot import plot_sweep as plot_sweep
    from .diagnostics.report import FitReport as FitReport
    from .diagnostics.report import check_fit as check_fit
    from .diagnostics.sweep import sweep_anchors as sweep_anchors
    from .fitting.darknet import fit_darknet as fit_darknet
    from .fitting.model import evolve_anchors as evolve_anchors
    from .fitting.model import fit_by_layer as fit_by_layer
    from .fitting.model import fit_model as fit_model
    from .models.anchors import ModelAnchors as ModelAnchors
    from .models.formats import format_anchors as format_anchors
    from .models.io import read_anchors as read_anchors
    from .models.io import write_anchors as write_anchors
    from .ops.fit import AnchorFit as AnchorFit
    from .ops.fit import batched_kmeans as batched_kmeans
    from .ops.fit import fit_anchors as fit_anchors
    from .ops.metrics import class_balanced_weights as class_balanced_weights
    from .ops.metrics import iou_metric as iou_metric
    from .ops.metrics import ratio_metric as ratio_metric
    from .ops.metrics import small_object_weights as small_object_weights
    from .ops.scoring import AnchorScores as AnchorScores
    from .ops.scoring import score_anchors as score_anchors
    from .yolov5.autoanchor import check_anchor_order as check_anchor_order
    from .yolov5.autoanchor import check_anchors as check_anchors
    from .yolov5.autoanchor import kmean_anchors as kmean_anchors
    from .yolov5.monkey_patch import patch as patch
    from .yolov5.monkey_patch import unpatch as unpatch
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_MODULE_OF[name]}", __name__), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
