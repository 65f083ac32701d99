"""`check_fit` and its report."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .._constants import MIN_BPR
from ..datasets.boxes import Boxes, InputSize
from ..fitting.evaluation import Evaluation
from ..fitting.hyperparameters import Hyp, HypSource
from ..fitting.problem import build_problem, log_assumed_strides
from ..models.io import MODEL_TYPES, Model, as_model
from ..ops.device import CPU
from ..ops.validation import ArrayLike, Scales, Sizes
from .advice import add_verdict, describe_dropping, list_findings, suggest_refit
from .metrics import FitMetrics, cached_metric
from .rendering import format_report, metrics_to_dict


class FitReport(FitMetrics):
    """How anchors fit the labels, and what training does with them: the metrics, with a verdict and advice."""

    @property
    def good(self) -> bool:
        """Whether the anchors pass, and augmentation drops at most 10% of the labels."""
        return self.fault is None and describe_dropping(self) is None

    @cached_metric
    def hint(self) -> str | None:
        """Why no anchors can pass, or that a refit of passing anchors would resolve many more labels, or None."""
        if self.fault:
            return self.evaluation.problem.explain_unreachable_bpr()
        return suggest_refit(self.evaluation)

    def advice(self, fit_command: str | None = None) -> list[str]:
        """Return the verdict, and a line for each finding. `fit_command` is the command to suggest for a refit."""
        remedy = f"Try `{fit_command or self._get_fit_command()}`"
        return add_verdict(self, [finding.message for finding in list_findings(self, remedy)], remedy)

    def to_dict(self, fit_command: str | None = None) -> dict[str, Any]:
        """Return what `autoanchor check --format json` prints."""
        return {"good": self.good, "hint": self.hint, "advice": self.advice(fit_command), **metrics_to_dict(self)}

    def to_text(self, limit: int | None = None, fit_command: str | None = None) -> str:
        """Return what `autoanchor check` prints. It lists `limit` flagged labels: all for 0, and none for None."""
        return format_report(self, self.advice(fit_command), limit)

    def __repr__(self) -> str:
        return self.to_text()

    def _get_fit_command(self) -> str:
        width, height = self.boxes.input_size
        size = f"{width:.0f}" if width == height else f"{width:.0f}x{height:.0f}"
        thr = "" if self.hyp.anchor_t == Hyp.anchor_t else f" --thr {self.hyp.anchor_t:g}"
        return f"autoanchor fit DATA --model MODEL --img-size {size}{thr}"


def check_fit(
    boxes: Sizes,
    anchors: Model,
    thr: float | None = None,
    *,
    hyp: HypSource | None = None,
    max_aspect: float | None = None,
    rect: bool | None = None,
    img_size: InputSize | None = None,
    strides: ArrayLike | None = None,
    min_bpr: float = MIN_BPR,
    scales: Scales | None = None,
) -> FitReport:
    """Report how a model's anchors fit the labels, as `autoanchor check` does.

    Args:
        boxes: `Boxes`, a dataset, or (N, 2) pixels at `img_size`.
        anchors: A built model, a model file or checkpoint, or (layers, per layer, 2) or (n, 2) pixels.
        thr: As in `fit_model`.
        hyp: As in `fit_model`.
        max_aspect: As in `fit_model`.
        rect: As in `fit_model`.
        img_size: As in `fit_model`.
        strides: As in `fit_model`.
        min_bpr: The BPR that the anchors must exceed.
        scales: The (min, max) resize factors of multi-scale training, which `training_bpr` includes.

    Returns:
        The report, whose values are computed on the CPU on first access.

    Raises:
        ValueError: If an argument has a wrong shape or value, or `anchors` is a darknet cfg.
    """
    model = as_model(anchors, strides=strides, name="anchors")
    if model.darknet:
        raise ValueError("anchors is a darknet cfg, which is evaluated by IoU and not by BPR: call check_darknet")
    problem = build_problem(
        boxes,
        model,
        img_size=img_size,
        hyp=hyp,
        thr=thr,
        max_aspect=max_aspect,
        rect=rect,
        min_bpr=min_bpr,
        scales=scales,
        device=CPU,
    )
    if isinstance(anchors, MODEL_TYPES):
        log_assumed_strides(problem)
    if not isinstance(boxes, Boxes):  # the caller may modify its arrays before a value is computed
        problem = replace(problem, boxes=replace(problem.boxes, wh=problem.boxes.wh.clone()))
    return FitReport(Evaluation(problem, model.as_built().anchors.clone()))
