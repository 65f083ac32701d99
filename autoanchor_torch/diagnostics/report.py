"""`check_fit` and its report: metrics, flagged labels, the recommended input, and advice."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._constants import MIN_BPR
from .._formatting import as_numbers, format_pairs, format_percent, format_table
from .._logging import escape_control_characters
from ..datasets.boxes import Boxes, InputSize, as_boxes
from ..fitting.augmentation import (
    MAX_DROPPED,
    STAGES,
    Dropped,
    apply_median_rotation,
    find_collisions,
    find_min_img_size,
    find_small_and_thin,
    measure_dropped,
    passes_filter,
    sample_targets,
)
from ..fitting.evaluation import MAX_UNRESOLVED, MIN_CLASS_BOXES, ClassCounts, Evaluation, FitProblem, index_classes
from ..fitting.hyperparameters import Hyp, HypSource, as_hyp
from ..fitting.objective import MIN_ANCHOR_STRIDES
from ..fitting.refit import suggest_refit
from ..models.formats import anchors_to_dict
from ..models.io import Model, as_model
from ..ops.device import Device, limit_threads, resolve_device
from ..ops.layers import get_default_strides, get_min_resolved_sides
from ..ops.metrics import MAX_DECODED_RATIO, MIN_SIDE, TINY_SIDE, MatchRule
from ..ops.scoring import AnchorScores, compute_group_scores, compute_scores, count_matches, iterate_matches
from ..ops.validation import ArrayLike, Sizes

DISCARDED_ANCHORS = (
    "`anchors:` in the hyperparameters makes the trainer discard the model's anchors: delete that key to keep them"
)
P2_STRIDE = 4

# Fractions of the labels.
_NEGLIGIBLE, _NOTABLE, _SUBSTANTIAL, _MAX_UNDER_A_CELL = 0.001, 0.01, 0.1, 0.25
_MAX_RECOMMENDED_SIZE = 1280  # pixels; the largest input of yolov5's pretrained models
_MAX_ANCHOR_CELLS = 16
_MAX_NAMED_CLASSES = 3
_MAX_ADVICE_LINES = 7  # with the verdict; the text for one class and up to 7 layers then has at most 25 lines
_SAMPLED_LABELS, _SAMPLED_SHAPES = 1000, 200
_SCALE_COUNT = 15
_BLOCK_LABELS = 4096


class Recommendation(NamedTuple):
    img_size: int  # the long side in pixels
    add_layer: bool  # a layer of half the finest stride, which is P2 in yolov5
    reasons: list[str]  # lines of advice; none if the current setting is recommended and drops few labels


def recommend_input(boxes: Boxes, hyp: Hyp, strides: Sequence[float], dropped: Dropped | None = None) -> Recommendation:
    """Recommend an image size, and whether to add a finer layer, from the labels alone.

    The size lets 99% of the labels pass the trainer's filter. It also makes 75% of them span a grid cell, as far as the
    images' native size allows. If it cannot, a finer layer is recommended. docs/labels.md has the complete rule.
    """
    current, finest, coarsest = round(max(boxes.input_size)), min(strides), max(strides)
    dropped = measure_dropped(boxes.wh, hyp) if dropped is None else dropped
    shapes = boxes.sample_labels(_SAMPLED_SHAPES).shapes
    native = current if shapes is None else round(_get_quantile(np.maximum(*shapes.numpy().T), 0.5))
    short_sides = np.minimum(*boxes.wh.numpy().T)

    def get_fraction_under(side: float, size: float) -> float:
        return np.count_nonzero(short_sides < side * current / size) / len(boxes)

    def get_cell_size() -> float:
        return current * finest / max(_get_quantile(short_sides, _MAX_UNDER_A_CELL), 1e-6)

    def round_up(size: float) -> int:
        return math.ceil(math.ceil(size / coarsest) * coarsest)

    size, max_size, reasons = current, max(current, round_up(_MAX_RECOMMENDED_SIZE)), []
    is_dropping = dropped.total > MAX_DROPPED and dropped.too_small > _NEGLIGIBLE
    filter_size = find_min_img_size(boxes, hyp, coarsest) if is_dropping or 2 * native <= current else 0
    is_dropping = is_dropping and filter_size > current
    under_a_cell = get_fraction_under(finest, current)
    if under_a_cell > _MAX_UNDER_A_CELL and native > current:
        size = min(round_up(min(get_cell_size(), native)), max_size)
    elif 2 * native <= current:
        smaller = max(round_up(max(native, get_cell_size())), filter_size)
        size = smaller if 2 * smaller <= current else current
    if is_dropping:
        size = min(max(size, filter_size), max_size)

    change = f"--img-size {size} ({(size / current) ** 2:.2g}x the input pixels)"
    if is_dropping:
        remedy = f"use {change} to keep them"
        if filter_size > size:
            remedy = f"keeping them takes {filter_size} px, so cut the images into tiles"
            remedy += f", or use {change} to keep more" if size > current else ""
        elif size > round_up(native) and shapes is not None:
            remedy += f", although enlarging {native} px images adds no detail"
        reasons.append(
            f"{format_percent(dropped.too_small)} of the labels have a side of {MIN_SIDE:g} px or less at --img-size "
            f"{current}, so the trainer's augmentation drops them: {remedy}"
        )
    elif size > current:
        reasons.append(
            f"{format_percent(under_a_cell)} of the labels have a side shorter than the finest stride, {finest:g} px, "
            f"because the {native} px images are downscaled to {current}: try {change}, and compare mAP"
        )
    elif size < current:
        reasons.append(
            f"The images are {native} px, so --img-size {current} enlarges them without adding detail, and the labels "
            f"are large enough without that: for faster training, try {change}, and compare mAP"
        )

    remaining = get_fraction_under(finest, size)
    add_layer = finest > P2_STRIDE and remaining > _MAX_UNDER_A_CELL
    add_layer = add_layer and remaining - get_fraction_under(finest / 2, size) > _SUBSTANTIAL
    if add_layer:
        example = ", as in yolov5-p2.yaml" if finest == 2 * P2_STRIDE else ""
        reasons.append(
            f"{format_percent(remaining)} of the labels have a side shorter than the finest stride, {finest:g} px, at "
            f"--img-size {size}, and {format_percent(get_fraction_under(finest / 2, size))} shorter than "
            f"{finest / 2:g} px: try adding a layer of stride {finest / 2:g}{example}, and compare mAP"
        )
    return Recommendation(size, bool(add_layer), reasons)


@dataclass(frozen=True, eq=False, repr=False)
class FitReport:
    """How anchors fit the labels, and what training does with them. Each value is computed on first access.

    docs/labels.md defines the metrics. Scores are `AnchorScores` of floats, and lists of labels are index tensors.

    Attributes:
        evaluation: The anchors, the labels and the criteria.
        sampled: Estimate the metrics on augmentation from a sample, and omit the advice that is slow to compute.
    """

    evaluation: Evaluation
    sampled: bool = False

    @property
    def boxes(self) -> Boxes:
        return self.evaluation.problem.boxes

    @cached_property
    def strides(self) -> list[float]:
        strides = self.evaluation.problem.strides
        return (get_default_strides(len(self.evaluation.anchors)) if strides is None else strides).tolist()

    @property
    def good(self) -> bool:
        """Whether the anchors pass, and augmentation drops at most 10% of the labels."""
        return self.fault is None and self.describe_dropping() is None

    @property
    @limit_threads()
    def fault(self) -> str | None:
        """Why `check_anchors` would refit the anchors, or None if they pass."""
        return self.evaluation.failure

    @cached_property
    @limit_threads()
    def hint(self) -> str | None:
        """Why no anchors can pass, or that a refit of passing anchors would resolve many more labels, or None."""
        if self.fault:
            return self.evaluation.problem.explain_unreachable_bpr()
        resolved = self._sample.resolved  # cheaper than the sample of `suggest_refit`, and rules out most datasets
        if not self.sampled:
            return suggest_refit(self.evaluation) if resolved < 1 - MAX_UNRESOLVED / 2 else None
        if resolved >= 1 - MAX_UNRESOLVED or not self.evaluation.problem.is_by_layer:
            return None
        return f"Only {resolved:.0%} of the labels match on a layer whose stride suits their size: a refit may help."

    @cached_property
    @limit_threads()
    def overall(self) -> AnchorScores:
        return replace(self._scores_by_class[1], bpr=self.evaluation.bpr)  # type: ignore[arg-type]

    @property
    def classes(self) -> dict[int, AnchorScores]:
        """The scores of each class that has labels."""
        return self._scores_by_class[0]

    @cached_property
    @limit_threads()
    def _scores_by_class(self) -> tuple[dict[int, AnchorScores], AnchorScores]:
        classes, index = index_classes(self.boxes.cls)
        scores = compute_group_scores(self.boxes.wh, self._anchors.flatten(0, 1), self._rule, index, len(classes))
        is_present = index.bincount() > 0
        *by_class, overall = _split_scores(scores, torch.cat([is_present, is_present.new_ones(1)]))
        return dict(zip(classes[is_present].tolist(), by_class)), overall

    @cached_property
    @limit_threads()
    def layers(self) -> list[AnchorScores]:
        """The scores of each layer's anchors alone, against all labels."""
        return _split_scores(compute_scores(self.boxes.wh, self._anchors, self._rule))

    @property
    @limit_threads()
    def resolved(self) -> float:
        """The fraction of the labels with both sides over 2 px that match at a compatible stride."""
        return self.evaluation.resolved

    @property
    @limit_threads()
    def starved(self) -> ClassCounts:
        """The matched and total labels of each class that is mostly unmatched."""
        return self.evaluation.starved

    @property
    @limit_threads()
    def unmatched(self) -> Tensor:
        """The labels that no anchor matches."""
        return self.evaluation.unmatched

    @cached_property
    @limit_threads()
    def tiny(self) -> Tensor:
        """The labels with a side under 3 px."""
        return torch.where(self.evaluation.problem.short_sides < TINY_SIDE)[0]

    @property
    def training_bpr(self) -> float:
        """The fraction of the augmented targets that some anchor matches, or 0 if the filter keeps none."""
        return max(0.0, 1 - sum(self._unmatched_by_stage.values()))

    @property
    def dropped(self) -> float:
        """The fraction of the labels that the trainer's filter drops in most epochs."""
        return self._dropped.total

    @cached_property
    @limit_threads()
    def suggested_img_size(self) -> int:
        """The minimum long side, in pixels, at which 99% of the labels pass that filter."""
        return find_min_img_size(self.boxes, self._hyp, max(self.strides))

    @cached_property
    @limit_threads()
    def recommendation(self) -> Recommendation:
        return recommend_input(self.boxes, self._hyp, self.strides, self._dropped)

    @property
    def recommended_img_size(self) -> int:
        """The long side, in pixels, that suits the labels and the images' native size."""
        return self.recommendation.img_size

    @cached_property
    @limit_threads()
    def under_a_cell(self) -> float:
        """The fraction of the labels with a side shorter than the finest stride."""
        return int((self.evaluation.problem.short_sides < min(self.strides)).count_nonzero()) / len(self.boxes)

    @property
    def served(self) -> list[float]:
        """For each layer, the fraction of the labels whose best match is there."""
        return self._best_matches[1]

    @cached_property
    @limit_threads()
    def seldom_trained(self) -> Tensor:
        """The labels that are dropped or unmatched at most of the scales that augmentation draws."""
        wh, (min_scale, max_scale) = apply_median_rotation(self.boxes.wh, self._hyp), self._hyp.scales
        factors = min_scale + (max_scale - min_scale) * (torch.arange(_SCALE_COUNT) + 0.5) / _SCALE_COUNT
        candidates = torch.arange(len(wh))
        if wh is self.boxes.wh:
            # Nearly every label is assigned at most scales by its best anchor alone, and needs no further test.
            margin = self._best_matches[0] * self._rule.thr
            first = torch.maximum(1 / margin, MIN_SIDE / self.evaluation.problem.short_sides).clamp_min_(min_scale)
            is_assigned = margin.clamp_max(max_scale) - first > (max_scale - min_scale) * (0.5 + 1 / _SCALE_COUNT)
            candidates = torch.where(~(is_assigned & passes_filter(wh.T, self._hyp)))[0]

        def select_rarely_assigned(indices: Tensor) -> Tensor:
            scaled = (wh[indices].T.unsqueeze(1) * factors.abs().to(wh).unsqueeze(1)).flatten(1)
            assigned = count_matches(scaled.T, self._anchors, self._rule).sign_() * passes_filter(scaled, self._hyp)
            return indices[assigned.view(_SCALE_COUNT, len(indices)).sum(0) < _SCALE_COUNT / 2]

        return torch.cat([select_rarely_assigned(block) for block in candidates.split(_BLOCK_LABELS)])

    @cached_property
    @limit_threads()
    def crowded(self) -> Tensor:
        """The matched labels whose every grid cell and anchor is also assigned to another label."""
        return find_collisions(self.boxes, self._anchors, self._rule, self.strides)

    @cached_property
    @limit_threads()
    def undecodable(self) -> Tensor:
        """The labels that match only anchors under a quarter of their size, which the head cannot decode."""
        thr = self._rule.thr
        if thr <= MAX_DECODED_RATIO:
            return torch.empty(0, dtype=torch.int64)
        # The sizes from 1 / thr to 4 times an anchor's are those that a smaller anchor matches at a lower threshold.
        rule = self._rule._replace(thr=math.sqrt(MAX_DECODED_RATIO * thr))
        counts = count_matches(self.boxes.wh, self._anchors * math.sqrt(MAX_DECODED_RATIO / thr), rule)
        return torch.where((self.evaluation.match_counts > 0) & (counts == 0))[0]

    @limit_threads()
    def get_flagged_labels(self) -> dict[str, Tensor]:
        """Return the indices of the labels that need attention, by reason, most severe first."""
        small, thin = find_small_and_thin(apply_median_rotation(self.boxes.wh, self._hyp).T, self._hyp)
        is_explained = small | thin | (self.evaluation.match_counts.numpy() == 0)
        return {
            "matches no anchor": self.unmatched,
            "dropped as too thin": torch.from_numpy(np.flatnonzero(thin)),
            "dropped as too small": torch.from_numpy(np.flatnonzero(small)),
            "unmatched or dropped at most scales": self.seldom_trained[~is_explained[self.seldom_trained.numpy()]],
            "too large to decode": self.undecodable,
            "collides with another label": self.crowded[: 0 if self._hyp.uses_ota else None],
            f"side under {TINY_SIDE:g} px": self.tiny[~small[self.tiny.numpy()]],
        }

    def describe_dropping(self) -> str | None:
        """Return a warning if augmentation drops over 10% of the labels, whatever the anchors."""
        if self.dropped <= _SUBSTANTIAL:
            return None
        return f"augmentation drops {format_percent(self.dropped)} of the labels in most epochs"

    @limit_threads()
    def list_advice(self, is_refitted: bool = False, refit_remedy: str | None = None) -> list[str]:
        """Return a line with the value, the cause and the remedy for each finding, most important first.

        Args:
            is_refitted: The anchors were just fitted, so no line suggests a refit.
            refit_remedy: The sentence that ends such a line. By default it names `autoanchor fit`.
        """
        lines = [DISCARDED_ANCHORS] if self._hyp.discards_anchors else []
        if self._dropped.too_thin > _NEGLIGIBLE:
            lines.append(
                f"{format_percent(self._dropped.too_thin)} of the labels have an aspect ratio of "
                f"{self._hyp.max_aspect:g} or more, so the trainer's augmentation drops them at any image size: split "
                "them, or raise ar_thr in the trainer's box_candidates()"
            )
        lines += self.recommendation.reasons
        if self.fault:  # the remaining findings are about anchors that must change anyway
            return lines
        remedy = None if is_refitted else refit_remedy or f"Try `{self._get_fit_command()}`"
        if remedy and self.hint:
            lines.append(f"{self.hint} {remedy}")
        if remedy and (self.hint or self._is_default_fit_plausible()):
            remedy = None
        lines += [*self._advise_on_decoding(), *self._advise_on_augmented_targets(remedy)]
        if not self.sampled:
            lines += [*self._advise_on_classes(), *self._advise_on_far_anchors(remedy)]
            if not self._hyp.uses_ota:  # OTA keeps few of the matches, so these counts do not apply
                lines += self._advise_on_collisions()
                if not is_refitted and not self.recommendation.reasons:  # another size or head uses other layers
                    lines += self._advise_on_unused_layers()
        return lines

    def advice(self, fit_command: str | None = None) -> list[str]:
        """Return the verdict, and then `list_advice()`. `fit_command` is the command to suggest for a refit."""
        remedy, warning = f"Try `{fit_command or self._get_fit_command()}`", self.describe_dropping()
        lines = self.list_advice(refit_remedy=remedy)
        bpr, min_bpr = self.evaluation.bpr, self.evaluation.problem.min_bpr
        score = f"BPR is {bpr:.4f}, {'above' if bpr > min_bpr else 'not above'} {min_bpr:g}"
        if self.fault:
            failure = f"{self.fault}: {score}. {self.hint or remedy}"
            return [f"Not good: {warning}.", *lines, failure] if warning else [f"{failure}.", *lines]
        if not warning and self.training_bpr < 1 - _SUBSTANTIAL:
            warning = f"only {format_percent(self.training_bpr)} of the targets match after augmentation"
        return [f"{score}, but {warning}." if warning else f"Good fit: {score}.", *lines]

    def to_dict(self, fit_command: str | None = None) -> dict[str, Any]:
        """Return what `autoanchor check --format json` prints."""
        fractions = "resolved", "training_bpr", "dropped", "under_a_cell"
        label_lists = "unmatched", "tiny", "seldom_trained", "crowded", "undecodable"
        far_anchors = map(torch.masked_select, self._anchors, self._find_far_anchors().unsqueeze(2))
        return {
            **anchors_to_dict(self._anchors, torch.tensor(self.strides)),
            **scores_to_dict(self.overall),
            **{name: round(getattr(self, name), 6) for name in fractions},
            "suggested_img_size": self.suggested_img_size,
            "recommended_img_size": self.recommended_img_size,
            "recommended_p2": self.recommendation.add_layer,
            "boxes": len(self.boxes),
            "good": self.good,
            "placeholders": self.evaluation.has_placeholders,
            "hint": self.hint,
            "advice": self.advice(fit_command),
            "classes": [
                {"class": label, "name": self.boxes.names.get(label), **metrics, "starved": label in self.starved}
                for label, metrics in self._class_metrics.items()
            ],
            "layers": [
                {"stride": stride, **metrics, "far_anchors": as_numbers(far.view(-1, 2))}
                for stride, metrics, far in zip(self.strides, self._get_layer_metrics(), far_anchors)
            ],
            **{name: labels_to_dicts(self.boxes, getattr(self, name)) for name in label_lists},
            "problems": [problem._asdict() for problem in self.boxes.problems],
        }

    def to_text(self, limit: int | None = None, fit_command: str | None = None) -> str:
        """Return what `autoanchor check` prints. It lists `limit` flagged labels: all for 0, and none for None."""
        total = {"boxes": len(self.boxes), **scores_to_dict(self.overall), "seldom_trained": len(self.seldom_trained)}
        layers = [
            (f"stride {stride:g}: {format_pairs(anchors, 4)}", metrics)
            for stride, anchors, metrics in zip(self.strides, self._anchors, self._get_layer_metrics())
        ]
        advice = self.advice(fit_command)
        if limit is None and len(advice) > _MAX_ADVICE_LINES:
            advice[_MAX_ADVICE_LINES - 1 :] = [
                f"--limit also prints {len(advice) - _MAX_ADVICE_LINES + 1} more findings"
            ]
        return join_paragraphs(
            "\n- ".join(advice),
            format_class_table(self.boxes, total, self._class_metrics),
            format_table("layer", layers),
            f"Augmentation drops {format_percent(self.dropped)} of the labels, and BPR after it (training BPR) is "
            f"{self.training_bpr:.4f}.\n{format_percent(self.resolved)} of the labels match on a layer whose stride "
            f"suits their size. Recommended --img-size: {self.recommended_img_size}.",
            format_flagged_labels(self.boxes, self.get_flagged_labels(), limit),
        )

    def __repr__(self) -> str:
        return self.to_text()

    @property
    def _anchors(self) -> Tensor:
        return self.evaluation.anchors

    @property
    def _hyp(self) -> Hyp:
        return self.evaluation.problem.hyp

    @property
    def _rule(self) -> MatchRule:
        return self.evaluation.problem.ratio_rule

    @cached_property
    def _sample(self) -> Evaluation:
        problem = replace(self.evaluation.problem, boxes=self.boxes.sample_labels(_SAMPLED_LABELS), weights=None)
        return Evaluation(problem, self._anchors)

    @cached_property
    @limit_threads()
    def _dropped(self) -> Dropped:
        return measure_dropped(self.boxes.wh, self._hyp)

    @cached_property
    @limit_threads()
    def _best_matches(self) -> tuple[Tensor, list[float]]:
        """Each label's best matching score (N,), and `served`."""
        min_sides = get_min_resolved_sides(torch.tensor(self.strides)).unsqueeze(1)
        best_scores, counts = torch.empty(len(self.boxes)), torch.zeros(len(self.strides))
        for block, sides, scores in iterate_matches(self.boxes.wh, self._anchors, self._rule):
            best = scores.amax(1)
            # A match at a compatible stride ranks above any other, and a tie goes to the finer layer.
            rank = (best + (sides.amin(0) - min_sides).ge_(0) * best.sign()) * (1 - 1e-6 * min_sides.log1p())
            counts += (rank.clone().eq_(rank.amax(0)) * best.sign()).sum(1)
            best_scores[block] = best.amax(0)
        return best_scores, (counts / len(self.boxes)).tolist()

    @cached_property
    @limit_threads()
    def _unmatched_by_stage(self) -> dict[str, float]:
        """The unmatched fraction of the augmented targets, by the first of `STAGES` after which they are unmatched."""
        if self.sampled and "targets" not in vars(self.evaluation.problem):  # a refit has cached the complete ones
            targets = sample_targets(self._sample.problem.boxes, self._hyp, 2 * _SAMPLED_LABELS)
        else:
            targets = self.evaluation.problem.targets
        if not len(targets.kept):
            return {STAGES[0]: 1.0}
        unmatched = targets.kept[count_matches(targets.get_sizes(-1, targets.kept), self._anchors, self._rule) == 0]
        if len(unmatched) <= _NOTABLE * len(targets.kept):  # no line needs the cause
            return {STAGES[-1]: len(unmatched) / len(targets.kept)}
        sizes = torch.cat([targets.get_sizes(stage, unmatched) for stage in range(len(STAGES))])
        first_stages = count_matches(sizes, self._anchors, self._rule).numpy().reshape(len(STAGES), -1).argmin(0)
        return dict(zip(STAGES, (np.bincount(first_stages, minlength=len(STAGES)) / len(targets.kept)).tolist()))

    @cached_property
    @limit_threads()
    def _class_metrics(self) -> dict[int, dict[str, float]]:
        classes, index = index_classes(self.boxes.cls)
        totals, rare = index.bincount(), index[self.seldom_trained].bincount(minlength=len(classes))
        return {
            label: {"boxes": total, **scores_to_dict(self.classes[label]), "seldom_trained": rare_count}
            for label, total, rare_count in zip(*(column[totals > 0].tolist() for column in (classes, totals, rare)))
        }

    def _get_layer_metrics(self) -> list[dict[str, float]]:
        return [
            {**scores_to_dict(layer), "served": round(served, 6)} for layer, served in zip(self.layers, self.served)
        ]

    def _get_fit_command(self) -> str:
        width, height = self.boxes.input_size
        size = f"{width:.0f}" if width == height else f"{width:.0f}x{height:.0f}"
        thr = "" if self._rule.thr == Hyp.anchor_t else f" --thr {self._rule.thr:g}"
        return f"autoanchor fit DATA --model MODEL --img-size {size}{thr}"

    def _find_far_anchors(self) -> Tensor:
        """Return a mask (layers, per layer) of the anchors that would suit another of the model's layers."""
        strides = torch.tensor(self.strides).unsqueeze(1)
        cells = self._anchors.amin(2) / strides
        return ((cells < 1) & (strides > strides.min())) | ((cells > _MAX_ANCHOR_CELLS) & (strides < strides.max()))

    def _is_default_fit_plausible(self) -> bool:
        """Return whether the anchors may be a default refit, which keeps its size limits unless BPR has priority."""
        min_sides = MIN_ANCHOR_STRIDES * get_min_resolved_sides(torch.tensor(self.strides))
        is_within_limits = self._anchors.amin((1, 2)) >= min_sides.clamp_max(min(self.boxes.input_size) // 2)
        return bool(is_within_limits.all()) or self._sample.resolved < 1 - MAX_UNRESOLVED

    def _advise_on_decoding(self) -> Iterator[str]:
        if len(self.undecodable):
            yield (
                f"{format_percent(len(self.undecodable) / len(self.boxes))} of the labels are over "
                f"{MAX_DECODED_RATIO:g} times each anchor that they match, which the head cannot decode: set anchor_t "
                f"to {MAX_DECODED_RATIO:g}"
            )

    def _advise_on_augmented_targets(self, refit_remedy: str | None) -> Iterator[str]:
        if not 0 < self.training_bpr < 1 - _NOTABLE:
            return
        causes = {
            "label": "their labels match none: fit more anchors, or with a higher --min-bpr",
            "scale": f"random scaling changes their size: lower `scale: {self._hyp.scale:g}` in the hyperparameters",
            "rotation": "rotation changes their shape: lower `degrees` and `shear` in the hyperparameters",
            "crop": "the image border crops them: lower `mosaic`, `translate` and `scale` in the hyperparameters",
        }
        line = (
            f"{format_percent(1 - self.training_bpr)} of the targets match no anchor after augmentation, mainly "
            f"because {causes[max(self._unmatched_by_stage, key=self._unmatched_by_stage.__getitem__)]}"
        )
        if refit_remedy:
            line += f". A refit takes the augmentation into account. {refit_remedy}"
        yield line

    def _advise_on_classes(self) -> Iterator[str]:
        fractions = {
            label: metrics["seldom_trained"] / metrics["boxes"]
            for label, metrics in self._class_metrics.items()
            if metrics["boxes"] >= MIN_CLASS_BOXES and 2 * metrics["seldom_trained"] > metrics["boxes"]
        }
        if fractions:
            labels = sorted(fractions, key=fractions.__getitem__, reverse=True)[:_MAX_NAMED_CLASSES]
            names = ", ".join(f"{self.boxes.names.get(i, i)} ({format_percent(fractions[i])})" for i in labels)
            others = f" and {len(fractions) - len(labels)} more" if len(fractions) > len(labels) else ""
            yield (
                f"Most labels of class {names}{others} are dropped or unmatched in most epochs, so the model rarely "
                "trains on them: `autoanchor check --limit 0` lists each with its reason"
            )

    def _advise_on_far_anchors(self, refit_remedy: str | None) -> Iterator[str]:
        is_far = self._find_far_anchors()
        if refit_remedy and is_far.any():
            found = "; ".join(
                f"{format_pairs(layer[mask], 4)} on stride {stride:g}"
                for layer, mask, stride in zip(self._anchors, is_far, self.strides)
                if mask.any()
            )
            yield (
                f"Anchors {found} have a short side outside 1 to {_MAX_ANCHOR_CELLS} times their stride, so they "
                f"assign labels to a layer of the wrong resolution. {refit_remedy}"
            )

    def _advise_on_collisions(self) -> Iterator[str]:
        if len(self.crowded) > _NOTABLE * len(self.boxes):
            yield (
                f"{format_percent(len(self.crowded) / len(self.boxes))} of the labels compete with a nearby label for "
                "every grid cell and anchor that they match, and each predicts only one box: remove duplicate labels, "
                "or use a larger --img-size or a finer layer"
            )

    def _advise_on_unused_layers(self) -> Iterator[str]:
        """A layer that matches many labels trains on them even if it is the best match for none, so it is in use."""
        is_unused = torch.tensor(
            [served < _NEGLIGIBLE and layer.bpr < _SUBSTANTIAL for served, layer in zip(self.served, self.layers)]
        )
        if not is_unused.any() or is_unused.all():
            return
        if Evaluation(self.evaluation.problem, self._anchors[~is_unused]).bpr == self.evaluation.bpr:
            strides = " or ".join(f"{stride:g}" for stride in torch.tensor(self.strides)[is_unused].tolist())
            yield (
                f"Under {_NEGLIGIBLE:.1%} of the labels have a size that suits stride {strides}, and all of them match "
                "on other layers: for a smaller model, try a head without that stride, and compare mAP"
            )


def check_fit(
    boxes: Sizes,
    anchors: Model,
    thr: float | None = None,
    *,
    hyp: HypSource | None = None,
    max_aspect: float | None = None,
    img_size: InputSize | None = None,
    strides: ArrayLike | None = None,
    min_bpr: float = MIN_BPR,
    device: Device | None = None,
) -> FitReport:
    """Report how a model's anchors fit the labels, as `autoanchor check` does.

    Args:
        boxes: `Boxes`, a dataset, or (N, 2) pixels at `img_size`.
        anchors: A built model, a model file or checkpoint, or (layers, per layer, 2) or (n, 2) pixels.
        thr: By default the `anchor_t` of `hyp`.
        hyp: The trainer's hyperparameters, as a path or a mapping. By default a checkpoint's own, or else yolov5's.
        max_aspect: The aspect ratio from which the trainer's filter drops a box, by default as `hyp` implies.
        img_size: The network's input in pixels, by default that of `Boxes` or of the model, or else 640.
        strides: (layers,) pixels, by default the model's, or else 8, 16, 32 and so on.
        min_bpr: The BPR that the anchors must exceed.
        device: Validated only: the report is computed on the CPU.

    Returns:
        The report, whose values are computed on first access.

    Raises:
        ValueError: If an argument has a wrong shape or value, or `anchors` is a darknet cfg.
    """
    if device is not None:
        resolve_device(device)
    model = as_model(anchors, strides=strides).as_built()
    if model.darknet:
        raise ValueError("anchors is a darknet cfg, which is evaluated by IoU and not by BPR: call check_darknet")
    labels = as_boxes(boxes, model.img_size if img_size is None else img_size)
    if labels is not boxes:  # the caller may modify its arrays before a value is computed
        labels = replace(labels, wh=labels.wh.clone())
    training = as_hyp(hyp, model.hyp, max_aspect)
    rule = MatchRule.from_metric("ratio", training.anchor_t if thr is None else thr)
    return FitReport(Evaluation(FitProblem(labels, model.strides, rule, training, min_bpr), model.anchors.clone()))


def scores_to_dict(scores: Any) -> dict[str, float]:
    return {name: round(float(getattr(scores, name)), 6) for name in ("bpr", "aat", "fitness")}


def labels_to_dicts(boxes: Boxes, indices: Tensor) -> list[dict[str, Any]]:
    columns = (column[indices].tolist() for column in (boxes.file, boxes.row, boxes.cls, boxes.wh))
    return [
        {"file": boxes.files[file], "row": row, "class": cls, "wh": [round(side, 3) for side in wh]}
        for file, row, cls, wh in zip(*columns)
    ]


def merge_reasons(flagged: Mapping[str, Tensor], limit: int) -> dict[int, list[str]]:
    """Return all reasons of each of `limit` labels, or of every label for 0. Selection is round-robin by reason."""
    count = limit or sum(map(len, flagged.values()))
    # Evenly spaced labels come from different images, where the first ones would not.
    parts = [part[:: max(1, len(part) // max(1, count))][:count].tolist() for part in flagged.values()]
    selected = list(dict.fromkeys(index for group in zip_longest(*parts) for index in group if index is not None))
    del selected[count:]
    reasons: dict[int, list[str]] = {index: [] for index in sorted(selected)}
    for reason, part in flagged.items():
        for index in part.numpy()[np.isin(part.numpy(), selected)].tolist():
            reasons[index].append(reason)
    return reasons


def format_flagged_labels(boxes: Boxes, flagged: Mapping[str, Tensor], limit: int | None) -> str:
    """Return the counts of `flagged` labels and of invalid rows and, unless `limit` is None, that many of each."""
    count, problems = int(torch.cat(list(flagged.values())).bincount().count_nonzero()), boxes.problems
    summary = ", ".join(f"{reason}: {len(part):,}" for reason, part in flagged.items() if len(part))
    titles = [f"Flagged labels: {count:,} ({summary})"] if count else []
    titles += [f"Invalid rows and files: {len(problems):,}"] if problems else []
    if limit is None or not titles:
        return f"{'. '.join(titles)}\nTo list them, pass --limit N (0 for all)." if titles else ""
    reasons = merge_reasons(flagged, limit)
    rows = [
        (label["file"], label["row"], "class {}, {:.4g} x {:.4g} px: ".format(label["class"], *label["wh"]) + text)
        for label, text in zip(
            labels_to_dicts(boxes, torch.tensor(list(reasons), dtype=torch.int64)), map(", ".join, reasons.values())
        )
    ]
    rows += problems[: limit or None]
    directory = os.path.dirname(os.path.commonprefix([file for file, _, _ in rows]))  # noqa: RUF071
    lines = [f"Listing {len(rows):,} of {count + len(problems):,}{f', in {directory}' if directory else ''}:"]
    for file, row, text in rows:
        path = file[len(directory) :].lstrip("/\\") if directory else file
        lines.append(f"  {path}{f':{row}' if row else ''}: {text}".replace("\n", "\\n"))
    return "\n".join(titles + lines)


def format_class_table(boxes: Boxes, total: Mapping[str, float], classes: Mapping[int, Mapping[str, float]]) -> str:
    rows = [
        (escape_control_characters(f"{label} {boxes.names.get(label, '')}").replace("\n", " "), metrics)
        for label, metrics in classes.items()
    ]
    return format_table("class", rows if len(rows) == 1 else [("all", total), *rows])


def join_paragraphs(*paragraphs: str) -> str:
    return escape_control_characters("\n\n".join(filter(None, paragraphs)))


def _split_scores(scores: AnchorScores, mask: Tensor | slice = slice(None)) -> list[AnchorScores]:
    """Convert scores with one leading axis to a list of scores whose fields are floats."""
    return list(map(AnchorScores, *(column.view(-1)[mask].tolist() for column in vars(scores).values())))


def _get_quantile(values: np.ndarray, fraction: float) -> float:
    index = int(fraction * len(values))
    return float(np.partition(values, index)[index])
