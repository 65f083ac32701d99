"""Labels that compete with others for the same predictions in the trainer's target assignment."""

from __future__ import annotations

import torch
from torch import Tensor

from ..datasets.boxes import Boxes
from ..ops.metrics import MatchRule
from ..ops.scoring import iterate_matches

_BLOCK_BOXES = 8192


def find_collisions(boxes: Boxes, layers: Tensor, rule: MatchRule, strides: list[float]) -> Tensor:
    """Return the indices of the matched boxes whose every anchor cell is also assigned to another box.

    An anchor cell is one anchor in one grid cell, and predicts one box. Without positions the result is empty.
    """
    found = [boxes.cls.new_empty(0)]
    if len(boxes) and boxes.centres is not None and boxes.image is not None:
        image, order = boxes.image.sort(stable=True)
        starts = torch.searchsorted(image, image[::_BLOCK_BOXES].contiguous()).unique()
        for block in order.tensor_split(starts[1:]):  # no image is split
            matches = torch.cat([scores.sign_() for _, _, scores in iterate_matches(boxes.wh[block], layers, rule)], -1)
            found.append(block[_find_block_collisions(matches, boxes.centres[block], boxes.image[block], strides)])
    return torch.cat(found).sort().values


def _find_block_collisions(matches: Tensor, centers: Tensor, image: Tensor, strides: list[float]) -> Tensor:
    """Return a mask (B,) from `matches` (layers, per layer, B), `centers` (B, 2) and the sorted `image` (B,)."""
    has_no_cell = matches.amax((0, 1))
    _, image = image.unique_consecutive(return_inverse=True)
    for layer_matches, stride in zip(matches, strides):
        is_image_pending = torch.zeros_like(has_no_cell).index_add_(0, image, has_no_cell).index_select(0, image)
        (indices,) = torch.where(is_image_pending * layer_matches.amax(0))
        cells = centers.index_select(0, indices) / stride + 1  # a neighbor outside the image gets an index too
        # The loss also assigns a box to the nearer horizontal and the nearer vertical neighbor of its grid cell.
        offsets = (cells.frac().round() * 2 - 1) * cells.new_tensor([[0, 0], [1, 0], [0, 1]]).unsqueeze(1)
        column, row = (cells + offsets).nan_to_num().clamp(0, 2**16 - 1).long().unbind(-1)
        keys = image.index_select(0, indices) << 32 | column << 16 | row
        keys, cell_index = keys.flatten().unique(return_inverse=True)
        assigned = layer_matches.index_select(1, indices)
        totals = assigned.new_zeros(len(assigned), len(keys)).index_add_(1, cell_index, assigned.repeat(1, 3))
        min_totals = totals.index_select(1, cell_index).view(len(assigned), 3, len(indices)).amin(1)
        has_no_cell.index_add_(0, indices, (min_totals * assigned).eq_(1).amax(0), alpha=-1).clamp_min_(0)
    return has_no_cell > 0
