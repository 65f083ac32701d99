"""The comments of a printed `anchors:` block: what each layer matches, and why a refit has anchors unlike any label."""

from __future__ import annotations

import numpy as np
import torch

from .._formatting import as_numbers, format_percent, format_yaml_block
from ..datasets.in_memory import sample_indices
from ..fitting.augmentation import STAGES
from ..fitting.evaluation import Evaluation
from ..fitting.refit import build_search_constraints
from ..fitting.unused import find_unused_anchors, get_trained_sizes
from ..ops.layers import assign_to_layers
from ..ops.metrics import MIN_SIDE
from .metrics import find_best_matches

# A trainer waits for these notes, so the crop's effect is estimated from every n-th target.
_SAMPLE_STEP = 13

_MIN_CROP_GAIN = 3  # the factor by which the crop multiplies the targets that an anchor matches best
_MIN_BEST_TARGETS = 4  # of the sample; fewer are noise


def format_annotated_block(
    evaluation: Evaluation, digits: int = 6, max_labels: int | None = None, explain_anchors: bool = True
) -> str:
    """Return the `anchors:` block with each layer's stride and best-match fraction.

    With `max_labels`, the fractions are those of a sample of that many labels. `explain_anchors` adds the reasons of
    `classify_anchors`, which need the simulated sizes of a default refit.
    """
    problem = evaluation.problem
    anchors = evaluation.anchors
    wh = problem.boxes.wh
    if max_labels is not None and len(wh) > max_labels:
        wh = torch.from_numpy(wh.numpy()[sample_indices(len(wh), max_labels)])
    _, fractions = find_best_matches(wh, anchors, problem.strides, problem.ratio_rule)
    notes = [f"best match for {format_percent(fraction)} of the labels" for fraction in fractions]
    if explain_anchors and problem.is_by_layer:
        sizes = as_numbers(anchors, digits)
        for description, mask in classify_anchors(evaluation).items():
            for layer, layer_mask in enumerate(mask.tolist()):
                names = [f"{w}x{h}" for (w, h), is_selected in zip(sizes[layer], layer_mask) if is_selected]
                if names:
                    notes[layer] += f"; {', '.join(names)} {description}"
    return format_yaml_block(anchors, problem.strides, digits, notes)


def classify_anchors(evaluation: Evaluation) -> dict[str, np.ndarray]:
    """Return disjoint masks (layers, per layer) of a default refit's anchors, by the reason for their size."""
    problem = evaluation.problem
    anchors = evaluation.anchors
    sizes = get_trained_sizes(problem.training_sizes, problem.factors)  # a sample is too noisy for a limit of 0.1%
    is_unused = find_unused_anchors(anchors.flatten(0, 1), sizes, problem.rule).numpy().reshape(anchors.shape[:2])

    min_sides = build_search_constraints(problem, is_unused.size).min_sides
    layer_minimums = assign_to_layers(min_sides.T, problem.strides).numpy().min((1, 2))[:, None]
    is_at_minimum = np.abs(anchors.numpy().min(2) / layer_minimums - 1) < 1e-3  # a head may store half precision
    is_at_minimum &= layer_minimums > MIN_SIDE
    return {
        "for cropped boxes": _find_crop_anchors(evaluation) & ~is_at_minimum & ~is_unused,
        "at this stride's minimum": is_at_minimum & ~is_unused,
        "unused": is_unused,
    }


def _find_crop_anchors(evaluation: Evaluation) -> np.ndarray:
    """Return a mask (layers, per layer) of the anchors that are the best match for far more targets after the crop."""
    problem = evaluation.problem
    anchors = evaluation.anchors
    targets = problem.targets
    draws = targets.kept.numpy()[::_SAMPLE_STEP]
    stages = (targets.stages[STAGES.index(name)] for name in ("rotation", "crop"))
    sides = np.concatenate([stage.numpy().take(draws, 1) for stage in stages], 1)

    scores = problem.rule.similarity(torch.from_numpy(sides), anchors.flatten(0, 1).T).numpy()
    min_sides = problem.layer_minimums.box_sides.numpy().repeat(anchors.shape[1])
    scores *= np.minimum(*sides) >= min_sides[:, None]  # as in the objective, a coarse layer gets no small box
    is_best = scores == np.maximum(scores.max(0), problem.rule.cutoff)
    before, after = is_best.reshape(len(scores), 2, len(draws)).sum(2).T
    return (after >= np.maximum(_MIN_CROP_GAIN * before, _MIN_BEST_TARGETS)).reshape(anchors.shape[:2])
