"""Genetic operators on a population (2, P, n) of log anchors. None synchronizes with the host."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .objective import THRESHOLD_MARGIN, UNREACHABLE, Objective

_DUPLICATE_DISTANCE = 0.7  # summed over the sorted log sides of two sets
_DESTINATION_COUNT = 6  # bins that a relocated anchor tries
_RELOCATION_NOISE = 0.33  # scale of the logistic noise on the log of an anchor's contribution
_MUTATION_SCALE = 0.08  # of the mean distance between an anchor and its bins
_MIN_MEAN_DISTANCE = 0.01  # keeps an anchor that coincides with its bins moving
_STEP_LENGTH_NOISE = 0.5  # scale of the logistic noise on the log length of a mutation
_GAIN_FRACTIONS = 0.0, 1.2, 3  # start, end and count: the fractions of the best gain that a child's mutants exceed
_JUMP_COUNT = 48
_TIE_BREAK = 1e-6  # log units for each slot


class Population(NamedTuple):
    anchors: Tensor  # (2, P, n)
    values: Tensor  # (P,)


class RandomStream:
    """Consecutive slices of one tensor of uniform random numbers in (0, 1), which is reused cyclically."""

    def __init__(self, uniform: Tensor) -> None:
        self._uniform, self._offset = uniform, 0

    def draw_uniform(self, *shape: int) -> Tensor:
        """Return a read-only view of numbers in (0, 1)."""
        count = math.prod(shape)
        if count >= len(self._uniform):
            self._uniform = self._uniform.repeat(count // len(self._uniform) + 2)
        start = self._offset % (len(self._uniform) - count)
        self._offset += count
        return self._uniform[start : start + count].view(shape)

    def draw_logistic(self, *shape: int) -> Tensor:
        return self.draw_uniform(*shape).logit()

    def draw_integers(self, end: int, *shape: int) -> Tensor:
        return (self.draw_uniform(*shape) * (end * (1 - 1e-6))).long()

    def draw_indices(self, weights: Tensor, count: int) -> Tensor:
        """Draw `count` different indices (..., count) in proportion to `weights` (..., M), by an exponential race."""
        return (weights / self.draw_uniform(*weights.shape).log()).topk(count, largest=False).indices


def select_survivors(objective: Objective, anchors: Tensor, count: int) -> Population:
    """Return the best `count` sets, best first. A near duplicate of a better set ranks last, to preserve diversity."""
    values, order = objective(anchors).sort(descending=True, stable=True)
    if count > 1:
        order, values = order[: 6 * count], values[: 6 * count]  # bounds the pairwise comparison
        signature = anchors.index_select(1, order).sort().values
        distances = (signature.unsqueeze(1) - signature.unsqueeze(2)).abs_().sum((0, 3))
        ranking = distances.lt_(_DUPLICATE_DISTANCE).tril_(-1).amax(1).argsort(stable=True)
        order, values = order.take(ranking), values.take(ranking)
    return Population(anchors.index_select(1, order[:count]), values[:count])


def relocate_anchor(objective: Objective, parents: Tensor, copy_count: int, random: RandomStream) -> Tensor:
    """In `copy_count` copies of each set, move an anchor that contributes little onto a poorly covered bin."""
    _, size, n = parents.shape
    nearest, _, nearest_other = _compute_coverage(objective, parents)
    values = objective.compute_bin_values(torch.cat([nearest, nearest_other], 1))
    contribution = (values[:, :1] - values[:, 1:]).sum(-1).clamp_min_(1e-9).log_()
    noisy = torch.add(contribution.unsqueeze(1), random.draw_logistic(size, copy_count, n), alpha=_RELOCATION_NOISE)

    deficit = (objective.weight - values[:, :1]).expand(-1, copy_count, -1)
    destinations = objective.points[:, random.draw_indices(deficit, min(_DESTINATION_COUNT, deficit.shape[2]))]
    trials = objective.compute_distances(destinations).clamp_max_(nearest.unsqueeze(1))
    destination = _gather_option(destinations, objective.compute_bin_values(trials).sum(-1).argmax(-1))
    is_moved = noisy == noisy.amin(2, keepdim=True)
    return torch.where(is_moved, destination.unsqueeze(-1), parents.unsqueeze(2)).flatten(1, 2)


def cross_parents(parents: Tensor, child_count: int, random: RandomStream) -> Tensor:
    """One-point crossover: sort two sets along a random direction, and join the start of one to the end of the
    other."""
    _, size, n = parents.shape
    pairs = parents[:, random.draw_integers(size, 2, child_count)]
    order = (pairs * random.draw_logistic(2, 1, child_count, 1)).sum(0).argsort(stable=True)
    first, second = pairs.gather(3, order.expand_as(pairs)).unbind(1)
    position = torch.linspace(0, 1, n, dtype=parents.dtype, device=parents.device)
    return torch.where(position < random.draw_uniform(child_count, 1), first, second)


def mutate_anchors(objective: Objective, population: Population, count: int, random: RandomStream) -> Population:
    """Try `count` steps of each anchor in both directions, and recombine each set's best. No set gets worse."""
    anchors = population.anchors
    _, size, n = anchors.shape
    nearest, is_nearest, nearest_other = _compute_coverage(objective, anchors)
    weights = is_nearest.mul_(objective.weight)
    total = weights.sum(-1, keepdim=True).add_(1e-20)
    mean_distance = weights.mul_(nearest.clamp_max(1)).sum(-1, keepdim=True).div_(total).add_(_MIN_MEAN_DISTANCE)
    noise = random.draw_logistic(3, size, n, count)
    steps = noise[:2] * noise[2].mul_(_STEP_LENGTH_NOISE).exp_().mul_(mean_distance)
    mutants = torch.add(anchors.unsqueeze(-1), torch.cat([steps, -steps], -1), alpha=_MUTATION_SCALE)
    objective.clamp_options(mutants)

    values, best = _evaluate_replacements(objective, mutants, nearest_other).max(-1)
    gain = values.sub_(population.values.unsqueeze(1)).unsqueeze(1)
    # The gains of neighboring anchors are not additive, so the children take all improvements, the large ones, or none.
    fractions = torch.linspace(*_GAIN_FRACTIONS, dtype=gain.dtype, device=gain.device).unsqueeze(1)
    is_taken = gain > fractions * gain.amax(2, keepdim=True).clamp_min_(0)
    children = torch.where(is_taken, _gather_option(mutants, best).unsqueeze(2), anchors.unsqueeze(2))
    values, child = objective(children.flatten(1, 2)).view(size, -1).max(1)
    return Population(_gather_option(children.mT, child.unsqueeze(1).expand(-1, n)), values)


def swap_anchor(objective: Objective, population: Population, random: RandomStream) -> Population:
    """In each set, make the best of many jumps of one anchor. No set gets worse.

    The objective is convex between boxes, so an anchor is best on a box, or as near to one as still matches another.
    """
    anchors = population.anchors
    _, size, n = anchors.shape
    nearest, _, nearest_other = _compute_coverage(objective, anchors)
    deficit = (objective.weight - objective.compute_bin_values(nearest)).expand(-1, _JUMP_COUNT, -1)
    targets = objective.points[:, random.draw_indices(deficit, 1).squeeze(-1)]
    bins = objective.points[:, random.draw_indices(objective.weight.sign().expand_as(deficit), 1).squeeze(-1)]
    origins = torch.cat([bins, anchors], 2).gather(
        2, random.draw_integers(_JUMP_COUNT + n, size, _JUMP_COUNT).expand_as(targets)
    )
    radius = objective.max_distance - THRESHOLD_MARGIN
    jumps = torch.cat([targets[..., : _JUMP_COUNT // 3], origins.clamp_(targets - radius, targets + radius)], 2)
    jumps = objective.clamp_options(jumps.unsqueeze(2).repeat(1, 1, n, 1))

    values, best = _evaluate_replacements(objective, jumps, nearest_other).flatten(1).max(1)
    slot = torch.arange(n, device=anchors.device)
    is_moved = (slot == best.unsqueeze(1) // jumps.shape[3]) & (values > population.values).unsqueeze(1)
    moved = torch.where(is_moved, _gather_option(jumps.flatten(2), best).unsqueeze(-1), anchors)
    return Population(moved, torch.maximum(values, population.values))


def _evaluate_replacements(objective: Objective, options: Tensor, nearest_other: Tensor) -> Tensor:
    """Return the value (P, n, K) of each set with one anchor replaced by one of its `options` (2, P, n, K).

    Against `nearest_other`, the distance to the other anchors, an option costs one row of distances instead of n.
    """
    distances = objective.apply_penalty(objective.compute_distances(options))
    return objective.compute_bin_values(distances.clamp_max_(nearest_other.unsqueeze(2))).sum(-1)


def _compute_coverage(objective: Objective, anchors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each bin's distance from its nearest anchor (P, 1, M), a float mask of that anchor (P, n, M), and the
    distance if each anchor were removed (P, n, M)."""
    n = anchors.shape[2]
    tie_break = torch.linspace(0, _TIE_BREAK * n, n, dtype=anchors.dtype, device=anchors.device).unsqueeze(1)
    distances = objective.apply_penalty(objective.compute_distances(anchors)).add_(tie_break)
    nearest = distances.amin(1, keepdim=True)
    is_nearest = torch.eq(distances, nearest, out=torch.empty_like(distances))
    # Only the ratio's distance can exceed 1, which is the distance of a score of 0.
    second = distances.add_(is_nearest, alpha=UNREACHABLE).amin(1, keepdim=True)
    second.clamp_max_(UNREACHABLE if objective.rule.is_ratio else 1)
    return nearest, is_nearest, torch.lerp(nearest, second, is_nearest)


def _gather_option(options: Tensor, index: Tensor) -> Tensor:
    """Select from `options` (2, ..., K) by `index` (...), giving (2, ...)."""
    return options.gather(-1, index.unsqueeze(-1).expand(*options.shape[:-1], 1)).squeeze(-1)
