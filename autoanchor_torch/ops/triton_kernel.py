"""`compute_block_sums` for the ratio metric as one Triton kernel. Importing this module needs Triton."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE, WARPS = 512, 1  # one warp reduces without barriers
SETS_PER_PROGRAM = 32


def compute_ratio_sums(sides: Tensor, weights: Tensor, sets: Tensor, cutoff: float) -> Tensor:
    """Return the sums (6, P) for `sides` (2, N), `weights` (2, N) and `sets` (2, P, n), all float32."""
    box_count, (_, set_count, n) = sides.shape[1], sets.shape
    grid = triton.cdiv(box_count, TILE), triton.cdiv(set_count, SETS_PER_PROGRAM)
    # Each tile writes sums of its own: float atomics would add them in a different order on each run.
    partials = sides.new_empty(grid[0], set_count, 6)
    table = torch.cat([sets, sets.reciprocal()]).permute(1, 2, 0).contiguous()
    sum_tile[grid](
        sides, weights, table, partials, box_count, set_count, n, cutoff, TILE, SETS_PER_PROGRAM, num_warps=WARPS
    )
    return partials.sum(0).T


@triton.jit
def _score_set(width, height, inverse_width, inverse_height, anchors, n, cutoff, DIVIDE: tl.constexpr):
    best, total, matched_total = tl.zeros_like(width), tl.zeros_like(width), tl.zeros_like(width)
    matches, margin = tl.zeros_like(width), tl.zeros_like(width) + 1.0
    for index in range(n):
        anchor = anchors + 4 * index
        anchor_width, anchor_height = tl.load(anchor), tl.load(anchor + 1)
        if DIVIDE:
            width_ratio, height_ratio = tl.div_rn(width, anchor_width), tl.div_rn(height, anchor_height)
            score = tl.minimum(
                tl.minimum(width_ratio, height_ratio), tl.div_rn(1.0, tl.maximum(width_ratio, height_ratio))
            )
        else:
            smaller = tl.minimum(width * tl.load(anchor + 2), height * tl.load(anchor + 3))
            score = tl.minimum(smaller, tl.minimum(anchor_width * inverse_width, anchor_height * inverse_height))
            margin = tl.minimum(margin, tl.abs(score - cutoff))
        match = (score > cutoff).to(tl.float32)
        best = tl.maximum(best, score)
        total += score
        matched_total += match * score
        matches += match
    return best, total, matched_total, matches, margin


# One build serves every size.
@triton.jit(do_not_specialize=["box_count", "set_count", "n"])
def sum_tile(sides, weights, table, partials, box_count, set_count, n, cutoff, TILE: tl.constexpr, SETS: tl.constexpr):
    tile = tl.program_id(0)
    box = tile * TILE + tl.arange(0, TILE)
    inside = box < box_count
    width, height = tl.load(sides + box, inside, 0.0), tl.load(sides + box_count + box, inside, 0.0)
    weight, fitness_weight = tl.load(weights + box, inside, 0.0), tl.load(weights + box_count + box, inside, 0.0)
    inverse_width, inverse_height = tl.div_rn(1.0, tl.maximum(width, 1e-20)), tl.div_rn(1.0, tl.maximum(height, 1e-20))

    first = tl.program_id(1) * SETS
    for member in range(first, tl.minimum(first + SETS, set_count)):
        anchors = table + member * n * 4
        best, total, matched_total, matches, margin = _score_set(
            width, height, inverse_width, inverse_height, anchors, n, cutoff, False
        )
        # Multiplying by reciprocals is a few ulps off, which matters only to a pair that close to the threshold.
        if tl.min(margin) <= cutoff * 5e-7:
            best, total, matched_total, matches, margin = _score_set(
                width, height, width, height, anchors, n, cutoff, True
            )
        matched = (best > cutoff).to(tl.float32)
        out = partials + (tile * set_count + member) * 6
        tl.store(out, tl.sum(best * matched * fitness_weight))
        tl.store(out + 1, tl.sum(matched * weight))
        tl.store(out + 2, tl.sum(matches * weight))
        tl.store(out + 3, tl.sum(total * weight))
        tl.store(out + 4, tl.sum(best * weight))
        tl.store(out + 5, tl.sum(matched_total * weight))
