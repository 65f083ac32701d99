"""An adaptive 2-D histogram of log sizes, which makes the cost of the search independent of the number of boxes.

The bits of a positive float, read as an integer, increase like its logarithm. Binning and averaging those integers
needs no logarithm for each box, and gives the same sums in any order of the boxes and on any device.
"""

from __future__ import annotations

import math
import struct
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._logging import track_progress
from .device import get_block_size
from .metrics import MIN_SIDE, as_box_sides

GRID_SIZE = 256
MIN_BOX_SIDE, MAX_BOX_SIDE = 2.0**-3, 2.0**20
"""Pixels. Sides are clamped to this range."""

(_ORIGIN,) = struct.unpack("i", struct.pack("f", MIN_SIDE))
_TOTAL_WEIGHT = 2.0**34  # times the largest position, this fits 63 bits
_MOMENT_UNIT = 2**17  # so does its product with the square of a position in this unit
_POSITIONS_PER_OCTAVE = 2**23  # float32's mantissa
_CUT_BITS = 16
_SCALED_BINS = 2048
_BLOCK_BOXES = {"cpu": 1 << 17, "cuda": 1 << 19}
# A node is split in order of its width times this power of its weight. Below 1 it isolates outliers, whose side of
# the threshold matters, and above 0 it subdivides dense clusters.
_WEIGHT_POWER = 0.6


class Bins(NamedTuple):
    """M groups of boxes of similar size."""

    sides: Tensor  # (2, M) mean size in pixels
    weight: Tensor  # (M,) fraction of all boxes
    fitness_weight: Tensor  # (M,) fraction of the boxes that count towards fitness
    spread: Tensor  # (M,) standard deviation of a log side


def build_histogram(wh: Tensor, weights: Tensor | None = None) -> Tensor:
    """Accumulate boxes on a grid over their range of log sizes, without host synchronization.

    Args:
        wh: (N, 2) pixels. Boxes without two positive, finite sides are skipped.
        weights: (N,) from 0 to 1.

    Returns:
        (3, GRID_SIZE**2) int64: the sums of weight, and of weighted position on each axis.
    """
    step = get_block_size(wh.device, len(wh), **_BLOCK_BOXES)
    low, high = _to_positions(_compute_side_range(wh, step)).float()
    # Position 0 is on a grid line, so no square mixes boxes that count towards fitness with boxes that do not.
    scale = (GRID_SIZE - 2) / (high - low).clamp_min_(1)
    offset = (low * scale).floor_()
    if weights is not None:
        weights = weights.to(wh.device) * 2**24
        weights *= _TOTAL_WEIGHT / (weights.sum(dtype=torch.int64) + len(wh)).float()  # a float sum depends on order

    sums = torch.zeros(3, GRID_SIZE**2, dtype=torch.int64, device=wh.device)
    # Allocating for each block would cost more than the sums.
    terms, squares = sums.new_empty(len(sums), min(step, len(wh))), sums.new_empty(min(step, len(wh)))
    # On CUDA, deterministic mode makes index_add_ serial in the longest run of equal indices.
    add_terms = add_by_sorting if wh.is_cuda and torch.are_deterministic_algorithms_enabled() else _add_by_index
    for start in track_progress(range(0, len(wh), step), "Binning boxes", " blocks"):
        sides = as_box_sides(wh[start : start + step], torch.float32)
        weight = sides.amin(0).gt_(0)
        if weights is not None:
            weight = weight.mul_(weights[start : start + step]).ceil_()
        positions = _to_positions(sides)
        column, row = positions.float().mul_(scale).floor_().sub_(offset).clamp_(0, GRID_SIZE - 1)
        block = terms[:, : len(weight)]
        block[1:].copy_(positions).mul_(block[0].copy_(weight))
        add_terms(sums, squares[: len(weight)].copy_(row.add_(column, alpha=GRID_SIZE)), block)
    return sums


def scale_histogram(histogram: Tensor, factors: list[float]) -> Tensor:
    """Return the histogram of the same boxes resized by each of the evenly spaced `factors`."""
    if factors == [1]:
        return histogram
    bins = BinTree(histogram, static=histogram.is_cuda).cut(_SCALED_BINS)
    multipliers = torch.linspace(factors[0], factors[-1], len(factors), dtype=torch.float32, device=histogram.device)
    return build_histogram((multipliers.view(-1, 1, 1) * bins.sides.T).flatten(0, 1), bins.weight.repeat(len(factors)))


class BinTree:
    """A k-d tree over a histogram, which can be cut into any number of bins.

    Args:
        histogram: The result of `build_histogram`.
        static: Keep the empty grid squares, so that no shape depends on the data. A cut then has exactly the requested
            number of bins, and the surplus ones have no weight.
    """

    def __init__(self, histogram: Tensor, static: bool = False) -> None:
        squares = _get_z_order(histogram.device)
        if static:
            limits, log_width = _get_static_nodes(histogram.device)
        else:
            keys = histogram[0].index_select(0, squares).nonzero()[:, 0]
            squares, (limits, log_width) = squares.index_select(0, keys), _compute_nodes(keys.int())
        leaves = histogram.gather(1, squares.expand(len(histogram), -1))
        weight, position = leaves[:1], leaves[1:]
        fitness_weight = weight * (position.amax(0) >= 0)
        mean = (position.float() / weight.clamp_min(1)).div_(_MOMENT_UNIT).round_().long()
        moments = torch.cat([mean, mean.square().sum(0, keepdim=True)]).mul_(weight)
        # In Z-order a node is a run of leaves, so its sums are a difference of prefix sums. One scan of all rows,
        # which may wrap around, gives the same differences, and CUDA parallelizes only a 1-D scan.
        rows = pad(torch.cat([weight, fitness_weight, position, moments]), (1, 0))
        self._prefix_sums = rows.flatten().cumsum(0).view_as(rows)
        self._totals = (self._prefix_sums[:2, -1:] - self._prefix_sums[:2, :1]).clamp_min_(1)

        left, right = self._prefix_sums[0].take(limits).diff(dim=0).float()
        priority = (left + right).clamp_min_(1).log2_().mul_(_WEIGHT_POWER).add_(log_width)
        # The low bits are the index of the cut, which breaks ties. A node with an empty child cuts at index 0.
        self._ranked_cuts = (priority.view(torch.int32).long() << _CUT_BITS).add_(limits[1]).mul_(left * right > 0)
        self._ends = torch.arange(2, device=histogram.device) * len(squares)

    def cut(self, bin_count: int) -> Bins:
        """Merge the boxes into at most `bin_count` bins."""
        ranked = self._ranked_cuts.topk(min(bin_count - 1, len(self._ranked_cuts)), sorted=False).values
        cuts = torch.cat([self._ends, ranked & (2**_CUT_BITS - 1)]).sort().values
        sums = self._prefix_sums.gather(1, cuts.expand(len(self._prefix_sums), -1)).diff()
        count = sums[0].clamp_min(1)
        sides = (sums[2:4] // count).add_(_ORIGIN).int().view(torch.float32)
        weight, fitness_weight = sums[:2].float() / self._totals
        mean_x, mean_y, mean_square = sums[4:].float() / count
        variance = mean_square.addcmul_(mean_x, mean_x, value=-1).addcmul_(mean_y, mean_y, value=-1).clamp_min_(0)
        spread = variance.sqrt_().mul_(math.log(2) * _MOMENT_UNIT / _POSITIONS_PER_OCTAVE / math.sqrt(2))
        return Bins(sides, weight, fitness_weight, spread)


def _compute_nodes(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Describe the node that separates each of L ascending Z-order `keys` from the next.

    Returns each node's first, middle and end index (3, L - 1), and log2 of its width (L - 1,).
    """
    level = (keys[1:] ^ keys[:-1]).float().add_(0.5).log2_().int() + 1  # the highest bit in which two keys differ
    node = keys[1:] >> level
    # The number of keys below each possible one: a table lookup is faster than a binary search.
    ranks = keys.new_zeros(GRID_SIZE**2 + 1, dtype=torch.int64).index_fill_(0, keys.long() + 1, 1).cumsum(0)
    return ranks.index_select(0, torch.cat([node << level, keys[1:], node + 1 << level])).view(3, -1), level.float() / 2


# These constants are computed on the host: each CUDA kernel costs milliseconds on first use.
@cache
def _get_static_nodes(device: torch.device) -> tuple[Tensor, ...]:
    keys = torch.arange(GRID_SIZE**2, dtype=torch.int32, device="cpu")
    return tuple(tensor.to(device) for tensor in _compute_nodes(keys))


@cache
def _get_z_order(device: torch.device) -> Tensor:
    """Return the indices (GRID_SIZE**2,) of the grid squares in Z-order, which interleaves the bits of both axes."""
    squares = torch.zeros(1, dtype=torch.int64, device="cpu")
    for bit in range(GRID_SIZE.bit_length() - 1):
        squares = torch.cat([squares + (offset << bit) for offset in (0, 1, GRID_SIZE, GRID_SIZE + 1)])
    return squares.to(device)


def _add_by_index(sums: Tensor, squares: Tensor, terms: Tensor) -> None:
    sums.index_add_(1, squares, terms)


def add_by_sorting(sums: Tensor, squares: Tensor, terms: Tensor) -> None:
    """Add each column of `terms` (rows, N) to column `squares` (N,) of `sums`, as differences of prefix sums."""
    squares, order = squares.sort()
    starts = torch.searchsorted(squares, torch.arange(sums.shape[1] + 1, device=sums.device))
    rows = pad(terms.index_select(1, order), (1, 0))
    sums += rows.flatten().cumsum(0).view_as(rows).index_select(1, starts).diff()


def _compute_side_range(wh: Tensor, step: int) -> Tensor:
    """Return the minimum and maximum side (2,). A NaN or infinite side counts as 0 or less."""
    blocks = wh.split(step)
    # Filled in place: small tensors kept between the blocks' copies would stop the allocator from reusing those.
    extremes = wh.new_empty(2, len(blocks), dtype=torch.float32)
    for block, minimum, maximum in zip(blocks, *extremes):
        finite = block.float().nan_to_num(posinf=0.0)
        torch.amin(finite, (0, 1), out=minimum)
        torch.amax(finite, (0, 1), out=maximum)
    return torch.stack(extremes.aminmax())


def _to_positions(sides: Tensor) -> Tensor:
    """Convert float32 pixels, in place, to integers of about 2**23 * log2(side / MIN_SIDE)."""
    return sides.clamp_(MIN_BOX_SIDE, MAX_BOX_SIDE).view(torch.int32).sub_(_ORIGIN)
