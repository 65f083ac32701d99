"""The verdict of `check`: whether the trainer will run, keep the labels, and match them to the anchors."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import NamedTuple

from .._formatting import format_percent
from ..datasets.boxes import Boxes
from .metrics import FitMetrics

_MAX_LOST_FRACTION = 0.1  # of the labels, in the trainer's loader or in its augmentation
_MIN_GOOD_TRAINING_BPR = 0.9


class Finding(NamedTuple):
    code: str  # stable, unlike the message
    level: int  # of `logging`; an ERROR fails the check
    message: str

    def to_dict(self) -> dict[str, str]:
        return {"code": self.code, "level": logging.getLevelName(self.level).lower(), "message": self.message}


def list_verdict(metrics: FitMetrics) -> list[Finding]:
    """Return the errors, most severe first, or else the finding that the anchors pass. Loader warnings follow."""
    findings = [*report_loader_problems(metrics.boxes), *_report_dropping(metrics), _report_anchors(metrics)]
    has_errors = any(finding.level == logging.ERROR for finding in findings)
    if has_errors:
        findings = [finding for finding in findings if finding.code != "good_fit"]
        return sorted(findings, key=lambda finding: -finding.level)
    return [findings[-1], *findings[:-1]]


def report_loader_problems(boxes: Boxes) -> Iterator[Finding]:
    """Report where yolov5 stops, and which labels it loses before any augmentation."""
    scan = boxes.yolov5_scan
    if scan is None:
        return
    if scan.class_problem:
        yield Finding("class_out_of_range", logging.ERROR, f"yolov5 will stop at {scan.class_problem}")

    causes = []
    if scan.discarded_image_count:
        causes.append(
            f"discards {scan.discarded_image_count:,} of {scan.image_count:,} images, the first because of "
            f"{scan.discard_problem}"
        )
    if scan.unread_label_count:
        causes.append(f"never reads {scan.unread_label_count:,} labels, because of their path or their image's type")
    if causes:
        lost_count = scan.discarded_label_count + scan.unread_label_count
        is_fatal = lost_count > _MAX_LOST_FRACTION * scan.label_count
        yield Finding(
            "discarded_labels",
            logging.ERROR if is_fatal else logging.WARNING,
            f"yolov5 will lose {lost_count:,} of {scan.label_count:,} labels: it {'; and it '.join(causes)}",
        )


def describe_dropping(metrics: FitMetrics) -> str | None:
    """Return a warning if augmentation drops over 10% of the labels, whatever the anchors."""
    if metrics.dropped <= _MAX_LOST_FRACTION:
        return None
    return f"augmentation drops {format_percent(metrics.dropped)} of the labels in most epochs"


def _report_dropping(metrics: FitMetrics) -> Iterator[Finding]:
    if description := describe_dropping(metrics):
        yield Finding("dropped_labels", logging.ERROR, f"Not good: {description}.")


def _report_anchors(metrics: FitMetrics) -> Finding:
    evaluation = metrics.evaluation
    min_bpr = evaluation.problem.min_bpr
    score = f"BPR is {evaluation.bpr:.4f}, {'above' if evaluation.bpr > min_bpr else 'not above'} {min_bpr:g}"
    if metrics.fault:
        message = f"{metrics.fault}: {score}."
        if explanation := evaluation.problem.explain_unreachable_bpr():
            message += f" {explanation}."
        return Finding("placeholder_anchors" if evaluation.has_placeholders else "poor_fit", logging.ERROR, message)
    if metrics.training_bpr < _MIN_GOOD_TRAINING_BPR:
        message = f"{score}, but only {format_percent(metrics.training_bpr)} of the targets match after augmentation."
        return Finding("low_training_bpr", logging.WARNING, message)
    return Finding("good_fit", logging.INFO, f"Good fit: {score}.")
