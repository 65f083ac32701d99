"""The report on a darknet cfg. darknet assigns every box to its best anchor, so the metric is mean IoU."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._constants import MIN_BPR
from .._formatting import format_table
from ..datasets.boxes import Boxes
from ..fitting.darknet import compute_assigned_iou, read_darknet_heads, refit_darknet
from ..fitting.problem import FitProblem, build_problem
from ..models.anchors import DarknetHeads
from ..models.formats import anchors_to_dict
from ..models.io import Model
from ..ops.device import Device, limit_threads
from ..ops.scoring import BLOCK_PAIRS
from ..ops.validation import Sizes
from .rendering import findings_to_dict, format_class_table, format_flagged_labels, join_paragraphs, labels_to_dicts
from .verdict import Finding

MIN_IOU_GAIN = 0.05
"""The gain in mean IoU from a refit at which `check_darknet` fails."""


class ClassIou(NamedTuple):
    boxes: int
    mean_iou: float


class Section(NamedTuple):
    stride: float
    mask: tuple[int, ...]
    share: float  # the fraction of the boxes whose best anchor is in `mask`; overlapping masks sum to over 1


@dataclass(frozen=True, eq=False, repr=False)
class DarknetReport:
    """The result of `check_darknet`.

    Attributes:
        fault: Why the anchors need a refit, or None if they pass.
        mean_iou: The mean IoU of each box with its best anchor, counting 0 if that anchor is in no mask.
        refit_iou: The `mean_iou` after a quick refit.
        classes: The box count and mean IoU of each class.
        sections: The stride, mask and best-match fraction of each section.
        unassigned: Indices of the boxes whose best anchor is in no mask.
        boxes: The labels.
        heads: The cfg's anchors and masks.
    """

    fault: str | None
    mean_iou: float
    refit_iou: float
    classes: dict[int, ClassIou]
    sections: list[Section]
    unassigned: Tensor
    boxes: Boxes
    heads: DarknetHeads

    @property
    def good(self) -> bool:
        return self.fault is None

    def get_flagged_labels(self) -> dict[str, Tensor]:
        """Return the indices of the labels that need attention, by reason."""
        return {"best anchor is in no mask": self.unassigned}

    @property
    def findings(self) -> list[Finding]:
        """The `(code, level, message)` of the verdict."""
        if self.fault:
            return [Finding("poor_fit", logging.ERROR, f"{self.fault}.")]
        message = f"Good fit: mean IoU is {self.mean_iou:.4f}, and a refit would reach {self.refit_iou:.4f}."
        return [Finding("good_fit", logging.INFO, message)]

    def advice(self) -> list[str]:
        """Return the message of each of `findings`."""
        return [finding.message for finding in self.findings]

    def to_dict(self) -> dict[str, Any]:
        """Return what `autoanchor check --format json` prints, without the plan."""
        boxes, heads = self.boxes, self.heads
        return {
            **anchors_to_dict([heads.table[list(mask)] for mask in heads.masks], heads.table.new_tensor(heads.strides)),
            "mean_iou": round(self.mean_iou, 6),
            "refit_iou": round(self.refit_iou, 6),
            "boxes": len(boxes),
            "good": self.good,
            **findings_to_dict(self.findings),
            "classes": [
                {"class": label, "name": boxes.names.get(label), "boxes": count, "mean_iou": round(iou, 6)}
                for label, (count, iou) in self.classes.items()
            ],
            "layers": [
                {"stride": stride, "mask": mask, "served": round(served, 6)} for stride, mask, served in self.sections
            ],
            "unmatched": labels_to_dicts(boxes, self.unassigned),
            "problems": [problem._asdict() for problem in boxes.problems],
        }

    def to_text(self, limit: int | None = None, plan: str = "") -> str:
        """Return what `autoanchor check` prints, as `FitReport.to_text` does."""
        classes = {label: metrics._asdict() for label, metrics in self.classes.items()}
        sections = [
            (f"stride {stride:g}: mask = {','.join(map(str, mask))}", {"served": served})
            for stride, mask, served in self.sections
        ]
        return join_paragraphs(
            *self.advice(),
            format_class_table(self.boxes, {"boxes": len(self.boxes), "mean_iou": self.mean_iou}, classes),
            format_table("section", sections),
            format_flagged_labels(self.boxes, self.get_flagged_labels(), limit),
            plan,
        )

    def __repr__(self) -> str:
        return self.to_text()


@limit_threads()
def check_darknet(boxes: Sizes, model: Model, *, device: Device | None = None) -> DarknetReport:
    """Report how the anchors of a darknet cfg fit the labels.

    Args:
        boxes: `Boxes`, or (N, 2) pixels of the cfg's input.
        model: The path of a cfg, or the result of `read_anchors` for one.
        device: Where a quick refit searches, as in `fit_anchors`.

    Returns:
        A report that fails if at least 2% of the boxes have a best anchor that is in no mask, or if a quick refit would
        raise mean IoU by at least 0.05.

    Raises:
        ValueError: If `model` is not a darknet cfg, or an argument has a wrong shape or value.
    """
    heads = read_darknet_heads(model)
    return build_darknet_report(build_problem(boxes, heads.as_model(), metric="iou", device=device), heads)


@limit_threads()
def build_darknet_report(problem: FitProblem, heads: DarknetHeads) -> DarknetReport:
    labels = problem.boxes
    blocks = labels.wh.split(BLOCK_PAIRS["cpu"] // len(heads.table))
    ious, best = map(torch.cat, zip(*(compute_assigned_iou(heads.used, block, heads.table).max(1) for block in blocks)))
    fractions = best[ious > 0].bincount(minlength=len(heads.table)) / len(labels)
    unassigned = torch.where(ious == 0)[0]
    classes, group, counts = labels.cls.unique(return_inverse=True, return_counts=True)
    means = group.bincount(ious.double()) / counts

    fit = refit_darknet(problem, heads, effort=1)
    failure = None
    if 1 - len(unassigned) / len(labels) <= MIN_BPR:
        failure = f"{len(unassigned):,} of {len(labels):,} boxes are closest to an anchor that is in no section's mask"
    elif fit.after - fit.before >= MIN_IOU_GAIN:
        failure = f"A refit would raise mean IoU from {fit.before:.4f} to {fit.after:.4f}"
    return DarknetReport(
        fault=failure,
        mean_iou=fit.before,
        refit_iou=fit.after,
        classes=dict(zip(classes.tolist(), map(ClassIou, counts.tolist(), means.tolist()))),
        sections=[
            Section(stride, mask, float(fractions[list(set(mask))].sum()))
            for stride, mask in zip(heads.strides, heads.masks)
        ],
        unassigned=unassigned,
        boxes=labels,
        heads=heads,
    )
