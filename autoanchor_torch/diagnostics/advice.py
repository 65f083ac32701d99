"""Findings on the labels and the anchors: one function for each, with the value, the cause and the remedy."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .._formatting import format_pairs, format_percent
from .._logging import logger
from ..fitting.evaluation import MAX_UNRESOLVED, MIN_CLASS_BOXES, Evaluation, join_classes
from ..fitting.objective import MIN_ANCHOR_STRIDES
from ..fitting.refit import refit_anchors
from ..ops.device import limit_threads
from ..ops.layers import get_min_resolved_sides
from ..ops.metrics import MAX_DECODED_RATIO, TINY_SIDE
from ..ops.scoring import count_matches
from .metrics import MAX_ANCHOR_CELLS, FitMetrics

# Fractions of the labels, or of the targets.
_MAX_DROPPED_FRACTION = 0.1  # for a good fit
_MIN_GOOD_TRAINING_BPR = 0.9
_MAX_THIN_FRACTION = 0.001
_MIN_TRAINING_BPR = 0.99
_MAX_COLLIDING_FRACTION = 0.01
_MAX_UNUSED_BEST_MATCHES = 0.001
_MAX_UNUSED_MATCHES = 0.1

_REFIT_SAMPLE_LABELS = 4000
_QUICK_SAMPLE_LABELS = 1000


class Finding(NamedTuple):
    code: str  # stable, unlike the message
    level: int  # of `logging`
    message: str


@limit_threads()
def list_findings(metrics: FitMetrics, remedy: str | None) -> list[Finding]:
    """Return every finding, most important first.

    `remedy` is the sentence that suggests a refit, or None if the anchors were just fitted.
    """
    findings = _list_label_findings(metrics)
    if metrics.fault:  # the remaining findings are about anchors that must change anyway
        return findings
    is_refitted = remedy is None
    hint = None if is_refitted else suggest_refit(metrics.evaluation)
    if hint:
        findings.append(Finding("unresolved_labels", logging.INFO, f"{hint} {remedy}"))
    if hint or _may_be_default_refit(metrics.evaluation):
        remedy = None
    findings += _report_undecodable_labels(metrics)
    findings += _report_unmatched_targets(metrics, remedy)
    findings += _report_rarely_assigned_classes(metrics)
    if remedy:
        findings += _report_out_of_range_anchors(metrics, remedy)
    if not metrics.hyp.uses_ota:  # OTA keeps few of the matches, so these counts do not apply
        findings += _report_collisions(metrics)
        if not is_refitted and not metrics.recommendation.reasons:  # another size or head uses other layers
            findings += _report_unused_layers(metrics)
    return findings


def list_quick_findings(metrics: FitMetrics, remedy: str | None) -> list[Finding]:
    """Return the findings that are cheap enough for a trainer to wait for. `remedy` is as in `list_findings`."""
    findings = _list_label_findings(metrics)
    if metrics.fault:
        return findings
    evaluation = metrics.evaluation
    augmented = metrics  # a refit has simulated all targets already
    if remedy:
        augmented = FitMetrics(Evaluation(evaluation.problem.sample_labels(_QUICK_SAMPLE_LABELS), evaluation.anchors))
        if description := _describe_unresolved(evaluation):
            findings.append(Finding("unresolved_labels", logging.INFO, f"{description}: a refit may help. {remedy}"))
        if _may_be_default_refit(evaluation):
            remedy = None
    return [*findings, *_report_undecodable_labels(metrics), *_report_unmatched_targets(augmented, remedy)]


def _list_label_findings(metrics: FitMetrics) -> list[Finding]:
    """Return the findings that no anchors would change."""
    findings = [*_report_discarded_anchors(metrics), *_report_thin_labels(metrics)]
    return findings + [Finding("input_size", logging.INFO, reason) for reason in metrics.recommendation.reasons]


def describe_dropping(metrics: FitMetrics) -> str | None:
    """Return a warning if augmentation drops over 10% of the labels, whatever the anchors."""
    if metrics.dropped <= _MAX_DROPPED_FRACTION:
        return None
    return f"augmentation drops {format_percent(metrics.dropped)} of the labels in most epochs"


def add_verdict(metrics: FitMetrics, lines: list[str], remedy: str) -> list[str]:
    """Return the verdict, and then the `lines` of the findings. `remedy` is the sentence that suggests a refit."""
    problem = metrics.evaluation.problem
    bpr = metrics.evaluation.bpr
    score = f"BPR is {bpr:.4f}, {'above' if bpr > problem.min_bpr else 'not above'} {problem.min_bpr:g}"
    warning = describe_dropping(metrics)
    if metrics.fault:
        failure = f"{metrics.fault}: {score}. {problem.explain_unreachable_bpr() or remedy}"
        if warning:
            return [f"Not good: {warning}.", *lines, failure]
        return [f"{failure}.", *lines]
    if not warning and metrics.training_bpr < _MIN_GOOD_TRAINING_BPR:
        warning = f"only {format_percent(metrics.training_bpr)} of the targets match after augmentation"
    if warning:
        return [f"{score}, but {warning}.", *lines]
    return [f"Good fit: {score}.", *lines]


def _describe_unresolved(evaluation: Evaluation) -> str | None:
    """Return the fraction of the labels that are resolved, if the default refit aims for a higher one."""
    if not evaluation.problem.is_by_layer or evaluation.resolved > 1 - MAX_UNRESOLVED:
        return None
    return (
        f"Only {evaluation.resolved:.0%} of the labels match on a layer whose stride is at most their short side, or "
        "on the finest"
    )


def suggest_refit(current: Evaluation) -> str | None:
    """Return a message if a quick refit of a sample resolves many more boxes than the passing anchors `current`.

    A closer fit alone gets no message, since it has not trained better.
    """
    description = _describe_unresolved(current)
    if description is None:
        return None
    before = Evaluation(current.problem.sample_labels(_REFIT_SAMPLE_LABELS), current.anchors)
    after = refit_anchors(before.problem, current.anchors.shape[1], before, gen=0, effort=1).evaluation
    if after.resolved - before.resolved < MAX_UNRESOLVED:
        return None
    return f"{description}, and a refit would raise that to about {after.resolved:.0%}."


def _may_be_default_refit(evaluation: Evaluation) -> bool:
    """Return whether the anchors satisfy the size limits of the default refit, or BPR may have overridden those."""
    problem = evaluation.problem
    min_sides = MIN_ANCHOR_STRIDES * get_min_resolved_sides(problem.strides)
    satisfies_limits = evaluation.anchors.amin((1, 2)) >= min_sides.clamp_max(min(problem.boxes.input_size) // 2)
    return bool(satisfies_limits.all()) or evaluation.resolved < 1 - MAX_UNRESOLVED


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
            f"{MAX_DECODED_RATIO:g} times each anchor that they match, which the head cannot decode: set anchor_t "
            f"to {MAX_DECODED_RATIO:g}",
        )


def _report_unmatched_targets(metrics: FitMetrics, remedy: str | None) -> Iterator[Finding]:
    if not 0 < metrics.training_bpr < _MIN_TRAINING_BPR:
        return
    causes = {
        "label": "their labels match none: fit more anchors, or with a higher --min-bpr",
        "scale": f"random scaling changes their size: lower `scale: {metrics.hyp.scale:g}` in the hyperparameters",
        "rotation": "rotation changes their shape: lower `degrees` and `shear` in the hyperparameters",
        "crop": "the image border crops them: lower `mosaic`, `translate` and `scale` in the hyperparameters",
        "multi_scale": "multi-scale training changes their size: fit more anchors",
    }
    message = (
        f"{format_percent(1 - metrics.training_bpr)} of the targets match no anchor after augmentation, mainly "
        f"because {causes[metrics.find_unmatched_stage()]}"
    )
    if remedy:
        message += f". A refit takes the augmentation into account. {remedy}"
    yield Finding("unmatched_targets", logging.INFO, message)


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
            "the trainer's augmentation drops them at any image size: split them, or raise ar_thr in the trainer's "
            "box_candidates()",
        )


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


def _report_out_of_range_anchors(metrics: FitMetrics, remedy: str) -> Iterator[Finding]:
    layers = zip(metrics.evaluation.anchors, metrics.is_out_of_range, metrics.strides)
    found = [f"{format_pairs(layer[mask], 4)} on stride {stride:g}" for layer, mask, stride in layers if mask.any()]
    if found:
        yield Finding(
            "out_of_range_anchors",
            logging.INFO,
            f"Anchors {'; '.join(found)} have a short side outside 1 to {MAX_ANCHOR_CELLS} times their stride, so they "
            f"assign labels to a layer of the wrong resolution. {remedy}",
        )


def _report_collisions(metrics: FitMetrics) -> Iterator[Finding]:
    fraction = len(metrics.crowded) / len(metrics.boxes)
    if fraction > _MAX_COLLIDING_FRACTION:
        yield Finding(
            "colliding_labels",
            logging.INFO,
            f"{format_percent(fraction)} of the labels compete with a nearby label for every grid cell and anchor that "
            "they match, and each predicts only one box: remove duplicate labels, or use a larger --img-size or a "
            "finer layer",
        )


def _report_unused_layers(metrics: FitMetrics) -> Iterator[Finding]:
    """A layer that matches many labels trains on them even if it is the best match for none, so it is in use."""
    evaluation = metrics.evaluation
    used = [
        index
        for index, (best_matches, scores) in enumerate(zip(metrics.served, metrics.layers))
        if best_matches >= _MAX_UNUSED_BEST_MATCHES or scores.bpr >= _MAX_UNUSED_MATCHES
    ]
    if len(used) in (0, len(metrics.strides)):
        return
    counts = count_matches(metrics.boxes.wh, evaluation.anchors[used], evaluation.problem.ratio_rule)
    if len(counts) - int(counts.count_nonzero()) == len(evaluation.unmatched):
        strides = " or ".join(f"{stride:g}" for index, stride in enumerate(metrics.strides) if index not in used)
        yield Finding(
            "unused_layers",
            logging.INFO,
            f"Under {_MAX_UNUSED_BEST_MATCHES:.1%} of the labels have a size that suits stride {strides}, and all of "
            "them match on other layers: for a smaller model, try a head without that stride, and compare mAP",
        )
