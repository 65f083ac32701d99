"""`check_fit` and its report."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

from .._constants import MIN_BPR
from ..datasets.boxes import Boxes, InputSize
from ..fitting.evaluation import Evaluation
from ..fitting.hyperparameters import HypSource
from ..fitting.problem import build_problem, log_assumed_strides
from ..models.io import MODEL_TYPES, Model, as_model
from ..ops.device import CPU
from ..ops.validation import ArrayLike, Scales, Sizes
from .advice import describe_refit_gain, list_findings
from .metrics import FitMetrics, cached_metric
from .rendering import findings_to_dict, format_report, metrics_to_dict
from .verdict import Finding, list_verdict


class FitReport(FitMetrics):
    """How anchors fit the labels, and what training does with them: the metrics, with a verdict and advice."""

    @cached_metric
    def good(self) -> bool:
        """Whether the anchors pass, and the trainer neither stops nor loses over 10% of the labels."""
        return all(finding.level < logging.ERROR for finding in list_verdict(self))

    @cached_metric
    def hint(self) -> str | None:
        """Why no anchors can pass, or that a refit of passing anchors would resolve many more labels, or None."""
        if self.fault:
            return self.evaluation.problem.explain_unreachable_bpr()
        return describe_refit_gain(self.evaluation)

    @cached_metric
    def findings(self) -> list[Finding]:
        """The `(code, level, message)` of the verdict, and then of each other finding."""
        return list_verdict(self) + list_findings(self)

    def advice(self) -> list[str]:
        """Return the message of each of `findings`."""
        return [finding.message for finding in self.findings]

    def to_dict(self) -> dict[str, Any]:
        """Return what `autoanchor check --format json` prints, without the plan."""
        return {"good": self.good, "hint": self.hint, **findings_to_dict(self.findings), **metrics_to_dict(self)}

    def to_text(self, limit: int | None = None, plan: str = "") -> str:
        """Return what `autoanchor check` prints, ending with `plan`.

        It lists `limit` flagged labels: all for 0, and none for None.
        """
        return format_report(self, self.advice(), limit, plan)

    def __repr__(self) -> str:
        return self.to_text()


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
