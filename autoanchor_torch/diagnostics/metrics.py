"""`FitMetrics`: how anchors match the labels, by class, by layer and label by label."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..datasets.boxes import Boxes
from ..fitting.augmentation import (
    STAGES,
    Dropped,
    apply_median_rotation,
    find_min_img_size,
    find_small_and_thin,
    measure_dropped,
    passes_filter,
)
from ..fitting.evaluation import ClassCounts, Evaluation, index_classes
from ..fitting.hyperparameters import Hyp
from ..ops.device import CPU, limit_threads
from ..ops.layers import get_min_resolved_sides
from ..ops.metrics import MAX_DECODED_RATIO, MIN_SIDE, TINY_SIDE, MatchRule
from ..ops.scoring import AnchorScores, compute_group_scores, compute_scores, count_matches, iterate_matches
from .collisions import find_collisions
from .input_size import Recommendation, recommend_input

_MAX_ANCHOR_CELLS = 16
_SCALE_COUNT = 15
_BLOCK_LABELS = 4096

_Value = TypeVar("_Value")


def cached_metric(compute: Callable[[Any], _Value]) -> cached_property[_Value]:
    """A `cached_property` that is computed on one thread."""
    return cached_property(limit_threads()(compute))


@dataclass(frozen=True, eq=False, repr=False)
class FitMetrics:
    """The metrics that docs/labels.md defines, each computed on first access.

    Scores are `AnchorScores` of floats, and lists of labels are index tensors.
    """

    evaluation: Evaluation

    @property
    def boxes(self) -> Boxes:
        return self.evaluation.problem.boxes

    @property
    def strides(self) -> list[float]:
        return self.evaluation.problem.strides.tolist()

    @property
    def hyp(self) -> Hyp:
        return self.evaluation.problem.hyp

    @cached_metric
    def fault(self) -> str | None:
        """Why `check_anchors` would refit the anchors, or None if they pass."""
        return self.evaluation.failure

    @cached_metric
    def overall(self) -> AnchorScores:
        return replace(self._scores_by_class[1], bpr=self.evaluation.bpr)  # type: ignore[arg-type]

    @property
    def classes(self) -> dict[int, AnchorScores]:
        """The scores of each class that has labels."""
        return self._scores_by_class[0]

    @cached_metric
    def _scores_by_class(self) -> tuple[dict[int, AnchorScores], AnchorScores]:
        classes, index = index_classes(self.boxes.cls)
        scores = compute_group_scores(self.boxes.wh, self._anchors.flatten(0, 1), self._rule, index, len(classes))
        is_present = index.bincount() > 0
        *by_class, overall = _split_scores(scores, torch.cat([is_present, is_present.new_ones(1)]))
        return dict(zip(classes[is_present].tolist(), by_class)), overall

    @cached_metric
    def layers(self) -> list[AnchorScores]:
        """The scores of each layer's anchors alone, against all labels."""
        return _split_scores(compute_scores(self.boxes.wh, self._anchors, self._rule))

    @cached_metric
    def resolved(self) -> float:
        """The fraction of the labels with both sides over 2 px that match at a compatible stride."""
        return self.evaluation.resolved

    @cached_metric
    def starved(self) -> ClassCounts:
        """The matched and total labels of each class that is mostly unmatched."""
        return self.evaluation.low_recall_classes

    @cached_metric
    def unmatched(self) -> Tensor:
        """The labels that no anchor matches."""
        return self.evaluation.unmatched

    @cached_metric
    def tiny(self) -> Tensor:
        """The labels with a side under 3 px."""
        return torch.where(self.evaluation.problem.short_sides < TINY_SIDE)[0]

    @cached_metric
    def training_bpr(self) -> float:
        """The fraction of the augmented targets that some anchor matches, or 0 if the filter keeps none."""
        return self.evaluation.training_bpr

    @property
    def dropped(self) -> float:
        """The fraction of the labels that the trainer's filter drops in most epochs."""
        return self.dropped_by_reason.total

    @cached_metric
    def suggested_img_size(self) -> int:
        """The minimum long side, in pixels, at which 99% of the labels pass that filter."""
        return find_min_img_size(self.boxes, self.hyp, max(self.strides))

    @cached_metric
    def recommendation(self) -> Recommendation:
        return recommend_input(self.boxes, self.hyp, self.strides, self.dropped_by_reason)

    @property
    def recommended_img_size(self) -> int:
        """The long side, in pixels, that suits the labels and the images' native size."""
        return self.recommendation.img_size

    @cached_metric
    def under_a_cell(self) -> float:
        """The fraction of the labels with a side shorter than the finest stride."""
        return int((self.evaluation.problem.short_sides < min(self.strides)).count_nonzero()) / len(self.boxes)

    @property
    def served(self) -> list[float]:
        """For each layer, the fraction of the labels whose best match is there."""
        return self._best_matches[1]

    @cached_metric
    def seldom_trained(self) -> Tensor:
        """The labels that are dropped or unmatched at most of the scales that augmentation draws."""
        wh = apply_median_rotation(self.boxes.wh, self.hyp)
        min_scale, max_scale = self.hyp.scales
        quantiles = (torch.arange(_SCALE_COUNT, dtype=wh.dtype, device=CPU) + 0.5) / _SCALE_COUNT
        factors = min_scale + (max_scale - min_scale) * quantiles
        candidates = torch.arange(len(wh), device=CPU)
        if wh is self.boxes.wh:
            # Nearly every label is assigned at most scales by its best anchor alone, and needs no further test.
            margin = self._best_matches[0] * self._rule.thr
            first = torch.maximum(1 / margin, MIN_SIDE / self.evaluation.problem.short_sides).clamp_min_(min_scale)
            is_assigned = margin.clamp_max(max_scale) - first > (max_scale - min_scale) * (0.5 + 1 / _SCALE_COUNT)
            candidates = torch.where(~(is_assigned & passes_filter(wh.T, self.hyp)))[0]

        def select_rarely_assigned(indices: Tensor) -> Tensor:
            scaled = (wh[indices].T.unsqueeze(1) * factors.abs().unsqueeze(1)).flatten(1)
            assigned = count_matches(scaled.T, self._anchors, self._rule).sign_() * passes_filter(scaled, self.hyp)
            return indices[assigned.view(_SCALE_COUNT, len(indices)).sum(0) < _SCALE_COUNT / 2]

        return torch.cat([select_rarely_assigned(block) for block in candidates.split(_BLOCK_LABELS)])

    @cached_metric
    def crowded(self) -> Tensor:
        """The matched labels whose every grid cell and anchor is also assigned to another label."""
        return find_collisions(self.boxes, self._anchors, self._rule, self.strides)

    @cached_metric
    def undecodable(self) -> Tensor:
        """The labels that match only anchors under a quarter of their size, which the head cannot decode."""
        thr = self._rule.thr
        if thr <= MAX_DECODED_RATIO:
            return self.boxes.cls.new_empty(0)
        # The sizes from 1 / thr to 4 times an anchor's are those that a smaller anchor matches at a lower threshold.
        rule = self._rule._replace(thr=math.sqrt(MAX_DECODED_RATIO * thr))
        counts = count_matches(self.boxes.wh, self._anchors * math.sqrt(MAX_DECODED_RATIO / thr), rule)
        return torch.where((self.evaluation.match_counts > 0) & (counts == 0))[0]

    @limit_threads()
    def get_flagged_labels(self) -> dict[str, Tensor]:
        """Return the indices of the labels that need attention, by reason, most severe first."""
        small, thin = find_small_and_thin(apply_median_rotation(self.boxes.wh, self.hyp).T, self.hyp)
        is_explained = small | thin | (self.evaluation.match_counts.numpy() == 0)
        flagged = {
            "matches no anchor": self.unmatched,
            "dropped as too thin": torch.from_numpy(np.flatnonzero(thin)),
            "dropped as too small": torch.from_numpy(np.flatnonzero(small & ~thin)),
            "unmatched or dropped at most scales": self.seldom_trained[~is_explained[self.seldom_trained.numpy()]],
            "too large to decode": self.undecodable,
        }
        if not self.hyp.uses_ota:  # OTA keeps few of the matches
            flagged["collides with another label"] = self.crowded
        flagged[f"side under {TINY_SIDE:g} px"] = self.tiny
        return flagged

    @limit_threads()
    def find_unmatched_stage(self) -> str:
        """Return the one of `STAGES` after which most of the unmatched targets are first unmatched."""
        targets = self.evaluation.problem.targets
        unmatched = targets.kept[count_matches(targets.get_sizes(-1, targets.kept), self._anchors, self._rule) == 0]
        sizes = torch.cat([targets.get_sizes(stage, unmatched) for stage in range(len(STAGES))])
        first_stages = count_matches(sizes, self._anchors, self._rule).numpy().reshape(len(STAGES), -1).argmin(0)
        return STAGES[np.bincount(first_stages, minlength=1).argmax()]

    @cached_metric
    def is_out_of_range(self) -> Tensor:
        """A mask (layers, per layer) of the anchors whose size belongs on another of the model's layers."""
        strides = self.evaluation.problem.strides.unsqueeze(1)
        cells = self._anchors.amin(2) / strides
        return ((cells < 1) & (strides > strides.min())) | ((cells > _MAX_ANCHOR_CELLS) & (strides < strides.max()))

    @cached_metric
    def class_rows(self) -> dict[int, dict[str, float]]:
        """The label counts and the scores of each class that has labels."""
        classes, index = index_classes(self.boxes.cls)
        totals = index.bincount()
        rare = index[self.seldom_trained].bincount(minlength=len(classes))
        return {
            label: {"boxes": total, **scores_to_dict(self.classes[label]), "seldom_trained": rare_count}
            for label, total, rare_count in zip(*(column[totals > 0].tolist() for column in (classes, totals, rare)))
        }

    @cached_metric
    def dropped_by_reason(self) -> Dropped:
        return measure_dropped(self.boxes.wh, self.hyp)

    @cached_metric
    def _best_matches(self) -> tuple[Tensor, list[float]]:
        return find_best_matches(self.boxes.wh, self._anchors, self.evaluation.problem.strides, self._rule)

    @property
    def _anchors(self) -> Tensor:
        return self.evaluation.anchors

    @property
    def _rule(self) -> MatchRule:
        return self.evaluation.problem.ratio_rule


def find_best_matches(wh: Tensor, anchors: Tensor, strides: Tensor, rule: MatchRule) -> tuple[Tensor, list[float]]:
    """Return each box's best matching score (N,), and for each layer the fraction of the boxes that it matches best."""
    min_sides = get_min_resolved_sides(strides).numpy()[:, None]
    best_scores = strides.new_empty(len(wh))
    counts = np.zeros(len(strides), np.int64)
    for block, sides, scores in iterate_matches(wh, anchors, rule):
        layer_scores = scores.numpy().max(1)
        # A match at a compatible stride ranks above any other, and a tie goes to the finer layer.
        is_resolving = (np.minimum(*sides.numpy()) >= min_sides) & (layer_scores > 0)
        ranks = (layer_scores + is_resolving) * (1 - 1e-6 * np.log1p(min_sides))
        counts += ((ranks == ranks.max(0)) & (ranks > 0)).sum(1)
        best_scores.numpy()[block] = layer_scores.max(0)
    return best_scores, (counts / len(wh)).tolist()


def scores_to_dict(scores: Any) -> dict[str, float]:
    return {name: round(float(getattr(scores, name)), 6) for name in ("bpr", "aat", "fitness")}


def _split_scores(scores: AnchorScores, mask: Tensor | slice = slice(None)) -> list[AnchorScores]:
    """Convert scores with one leading axis to a list of scores whose fields are floats."""
    return list(map(AnchorScores, *(column.view(-1)[mask].tolist() for column in vars(scores).values())))
