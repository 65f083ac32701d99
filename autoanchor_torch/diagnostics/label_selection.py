"""The selection of the flagged labels that `--limit` lists and `--crops` shows."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from ..datasets.boxes import Boxes

_GOLDEN_RATIO = (1 + 5**0.5) / 2


def select_flagged_labels(boxes: Boxes, flagged: Mapping[str, Tensor], limit: int) -> dict[int, list[str]]:
    """Return all reasons of each of `limit` labels, or of every label for 0, by ascending index.

    Every reason in `flagged` gets one label first. After that, an image is repeated only if no other one is left.
    """
    parts = [part.numpy() for part in flagged.values()]
    selected = np.concatenate(parts)
    if limit:
        images = np.arange(len(boxes)) if boxes.image is None else boxes.image.numpy()
        selected = _select_indices(parts, images, limit)
    reasons: dict[int, list[str]] = {index: [] for index in np.unique(selected).tolist()}
    for reason, part in zip(flagged, parts):
        for index in part[np.isin(part, selected)].tolist():
            reasons[index].append(reason)
    return reasons


def _select_indices(parts: list[np.ndarray], images: np.ndarray, limit: int) -> np.ndarray:
    """Return up to `limit` distinct label indices, round-robin from `parts`. `images` (N,) has each label's image."""
    parts = [part[_order_by_image(images[part])[:limit]] for part in parts]
    rounds = np.concatenate([np.arange(len(part)) for part in parts])
    order = rounds.argsort(kind="stable")
    candidates, rounds = np.concatenate(parts)[order], rounds[order]
    is_new = _count_earlier_occurrences(candidates) == 0
    candidates, rounds = candidates[is_new], rounds[is_new]
    repeats = np.where(rounds == 0, 0, _count_earlier_occurrences(images[candidates]))
    return candidates[repeats.argsort(kind="stable")[:limit]]


def _order_by_image(images: np.ndarray) -> np.ndarray:
    """Return an order of labels that takes one from each of their `images` (K,) before any second one."""
    # Neighboring images are often frames of one video, and this sequence scatters them.
    return (_count_earlier_occurrences(images) + images * _GOLDEN_RATIO % 1).argsort(kind="stable")


def _count_earlier_occurrences(values: np.ndarray) -> np.ndarray:
    order = values.argsort(kind="stable")
    counts = np.empty_like(order)
    counts[order] = np.arange(len(order)) - values[order].searchsorted(values[order])
    return counts
