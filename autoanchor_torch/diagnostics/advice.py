"""Findings on the labels and the anchors: one function for each.

A finding states a fact and its cause. It recommends a change only if training runs support that: docs/training.md.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from .._formatting import format_percent
from .._logging import logger
from ..fitting.augmentation import MAX_DROPPED
from ..fitting.evaluation import MAX_UNRESOLVED, MIN_CLASS_BOXES, Evaluation, index_classes, join_classes
from ..fitting.refit import refit_anchors
from ..ops.device import limit_threads
from ..ops.metrics import MAX_DECODED_RATIO, MIN_SIDE, TINY_SIDE
from .input_size import MAX_RECOMMENDED_SIZE, drops_small_labels
from .metrics import FitMetrics
from .verdict import Finding

# Fractions of the labels, or of the targets.
_MAX_THIN_FRACTION = 0.001
_MIN_TRAINING_BPR = 0.99
_MAX_COLLIDING_FRACTION = 0.01
_MAX_CLASS_BPR_GAP = 0.1

_MIN_CLASS_UNMATCHED = 3  # fewer are outliers, and not a property of the class
_REFIT_SAMPLE_LABELS = 4000


@limit_threads()
def list_findings(metrics: FitMetrics, is_refitted: bool = False) -> list[Finding]:
    """Return every finding but the verdict, most important first. `is_refitted` omits what a refit logs itself."""
    findings = [*_list_label_findings(metrics), *_report_low_bpr_classes(metrics)]
    if metrics.fault:  # the remaining findings are about anchors that must change anyway
        return findings
    if not is_refitted:
        findings += _report_unresolved_labels(metrics.evaluation)
    findings += _report_undecodable_labels(metrics)
    findings += _report_unmatched_targets(metrics)
    findings += _report_rarely_assigned_classes(metrics)
    if not metrics.hyp.uses_ota:  # OTA keeps few of the matches, so the count does not apply
        findings += _report_collisions(metrics)
    return findings


def list_quick_findings(metrics: FitMetrics, is_refitted: bool) -> list[Finding]:
    """Return those of `list_findings` that are cheap enough for a trainer to wait for."""
    findings = [*_list_label_findings(metrics), *_report_low_bpr_classes(metrics)]
    if metrics.fault:
        return findings
    if not is_refitted:  # simulating the augmentation would take a third of the time of a passing check
        return [*findings, *_report_unresolved_labels(metrics.evaluation), *_report_undecodable_labels(metrics)]
    return [*findings, *_report_undecodable_labels(metrics), *_report_unmatched_targets(metrics)]


def _list_label_findings(metrics: FitMetrics) -> list[Finding]:
    """Return the findings that no anchors would change."""
    findings = [*_report_discarded_anchors(metrics), *_report_thin_labels(metrics), *_report_small_labels(metrics)]
    return findings + [Finding("input_size", logging.INFO, reason) for reason in metrics.recommendation.reasons]


def _report_unresolved_labels(evaluation: Evaluation) -> Iterator[Finding]:
    if evaluation.problem.is_by_layer and evaluation.resolved <= 1 - MAX_UNRESOLVED:
        yield Finding(
            "unresolved_labels",
            logging.INFO,
            f"Only {format_percent(evaluation.resolved)} of the labels over {MIN_SIDE:g} px match on a layer whose "
            "stride is at most their short side, or on the finest",
        )


def describe_refit_gain(current: Evaluation) -> str | None:
    """Return a message if a quick refit of a sample resolves many more boxes than the passing anchors `current`."""
    finding = next(_report_unresolved_labels(current), None)
    if finding is None:
        return None
    before = Evaluation(current.problem.sample_labels(_REFIT_SAMPLE_LABELS), current.anchors)
    after = refit_anchors(before.problem, current.anchors.shape[1], before, gen=0, effort=1).evaluation
    if after.resolved - before.resolved < MAX_UNRESOLVED:
        return None
    return f"{finding.message}, and a refit would raise that to about {after.resolved:.0%}."


def warn_of_small_labels(wh: Tensor) -> None:
    count = np.count_nonzero(np.minimum(*wh.numpy().T) < TINY_SIDE)
    if count:
        logger.warning(f"Extremely small objects found: {count} of {len(wh)} labels are <{TINY_SIDE:g} pixels in size")


def warn_of_few_sizes(wh: Tensor, n: int) -> None:
    """Warn if there are fewer different sizes, to a tenth of a pixel, than `n` anchors."""
    for sizes in wh[: 200 + n], wh:  # nearly every dataset has enough among its first boxes
        width, height = (sizes.numpy() * 10).round().astype(np.int64).T
        count = len(np.unique(width << 32 | height))
        if count >= n:
            return
    logger.warning(f"the labels have {'one size' if count == 1 else f'only {count} sizes'}, fewer than {n} anchors")


def _report_undecodable_labels(metrics: FitMetrics) -> Iterator[Finding]:
    if len(metrics.undecodable):
        yield Finding(
            "undecodable_labels",
            logging.INFO,
            f"{format_percent(len(metrics.undecodable) / len(metrics.boxes))} of the labels are over "
            f"{MAX_DECODED_RATIO:g} times each anchor that they match, which the head cannot decode. Only an "
            f"anchor_t above {MAX_DECODED_RATIO:g} allows such matches",
        )


def _report_unmatched_targets(metrics: FitMetrics) -> Iterator[Finding]:
    if not 0 < metrics.training_bpr < _MIN_TRAINING_BPR:
        return
    causes = {
        "label": "their labels match none",
        "scale": f"random scaling (`scale: {metrics.hyp.scale:g}`) changes their size",
        "rotation": "rotation (`degrees` and `shear`) changes their shape",
        "crop": "the image border crops them",
        "multi_scale": "multi-scale training changes their size",
    }
    yield Finding(
        "unmatched_targets",
        logging.INFO,
        f"{format_percent(1 - metrics.training_bpr)} of the targets match no anchor after augmentation, mainly "
        f"because {causes[metrics.find_unmatched_stage()]}",
    )


def _report_low_bpr_classes(metrics: FitMetrics) -> Iterator[Finding]:
    """Report the classes whose BPR is far below that of all other labels, unless the verdict names them."""
    evaluation = metrics.evaluation
    unmatched = evaluation.unmatched
    if len(unmatched) < _MIN_CLASS_UNMATCHED:
        return
    classes, index = index_classes(metrics.boxes.cls)
    totals = index.bincount().numpy()
    misses = index[unmatched].bincount(minlength=len(classes)).numpy()
    other_totals = len(index) - totals
    bpr = 1 - misses / np.maximum(totals, 1)
    other_bpr = 1 - (len(unmatched) - misses) / np.maximum(other_totals, 1)
    is_comparable = (np.minimum(totals, other_totals) >= MIN_CLASS_BOXES) & (misses >= _MIN_CLASS_UNMATCHED)
    low_indices = np.flatnonzero(is_comparable & (other_bpr - bpr > _MAX_CLASS_BPR_GAP))
    low_indices = low_indices[bpr[low_indices].argsort(kind="stable")]
    # The verdict names the low-recall classes only if they are the sole failure.
    verdict_classes = metrics.starved if evaluation.bpr > evaluation.problem.min_bpr else {}
    names = [
        f"{metrics.boxes.names.get(label, label)} ({class_bpr:.4f})"
        for label, class_bpr in zip(classes.numpy()[low_indices].tolist(), bpr[low_indices].tolist())
        if label not in verdict_classes
    ]
    if names:
        message = f"The BPR of class {join_classes(names)} is far below that of the other labels"
        yield Finding("low_bpr_classes", logging.WARNING, message)


def _report_discarded_anchors(metrics: FitMetrics) -> Iterator[Finding]:
    if metrics.hyp.discards_anchors:
        yield Finding(
            "discarded_anchors",
            logging.WARNING,
            "`anchors:` in the hyperparameters makes the trainer discard the model's anchors: delete that key to keep "
            "them",
        )


def _report_thin_labels(metrics: FitMetrics) -> Iterator[Finding]:
    fraction = metrics.dropped_by_reason.too_thin
    if fraction > _MAX_THIN_FRACTION:
        yield Finding(
            "thin_labels",
            logging.INFO,
            f"{format_percent(fraction)} of the labels have an aspect ratio of {metrics.hyp.max_aspect:g} or more, so "
            "the trainer's augmentation drops them at any image size. The limit is ar_thr in the trainer's "
            "box_candidates()",
        )


def _report_small_labels(metrics: FitMetrics) -> Iterator[Finding]:
    dropped = metrics.dropped_by_reason
    if not drops_small_labels(dropped):
        return
    size = round(max(metrics.boxes.input_size))
    if metrics.suggested_img_size <= size:
        return
    message = (
        f"{format_percent(dropped.too_small)} of the labels have a side of {MIN_SIDE:g} px or less at --img-size "
        f"{size}, so the trainer's augmentation drops them. At {metrics.suggested_img_size} px, at most "
        f"{MAX_DROPPED:.0%} are that small"
    )
    if metrics.suggested_img_size > metrics.recommended_img_size:
        message += f", but a recommendation stops at the images' native size, or at {MAX_RECOMMENDED_SIZE} px"
    yield Finding("small_labels", logging.INFO, message)


def _report_rarely_assigned_classes(metrics: FitMetrics) -> Iterator[Finding]:
    fractions = {
        label: row["seldom_trained"] / row["boxes"]
        for label, row in metrics.class_rows.items()
        if row["boxes"] >= MIN_CLASS_BOXES and 2 * row["seldom_trained"] > row["boxes"]
    }
    if not fractions:
        return
    labels = sorted(fractions, key=fractions.__getitem__, reverse=True)
    names = [f"{metrics.boxes.names.get(label, label)} ({format_percent(fractions[label])})" for label in labels]
    yield Finding(
        "rarely_assigned_classes",
        logging.INFO,
        f"Most labels of class {join_classes(names)} are dropped or unmatched in most epochs, so the model rarely "
        "trains on them: `autoanchor check --limit 0` lists each with its reason",
    )


def _report_collisions(metrics: FitMetrics) -> Iterator[Finding]:
    fraction = len(metrics.crowded) / len(metrics.boxes)
    if fraction > _MAX_COLLIDING_FRACTION:
        yield Finding(
            "colliding_labels",
            logging.INFO,
            f"{format_percent(fraction)} of the labels compete with a nearby label for every grid cell and anchor that "
            "they match, and each predicts only one box",
        )
