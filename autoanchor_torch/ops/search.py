"""The search: a pure function of a histogram and a tensor of random numbers, and its schedule on each device."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._logging import track_progress
from .evolution import (
    Population,
    RandomStream,
    cross_parents,
    mutate_anchors,
    relocate_anchor,
    select_survivors,
    swap_anchor,
)
from .histogram import BinTree
from .kmeans import seed_population, update_centers
from .metrics import MatchRule
from .objective import Objective, SlotConstraints
from .validation import MAX_ANCHORS, check_above, check_count

FEW_SIZES = 64
"""Up to this many different sizes, single boxes decide the result, and k-means would blur them."""

_BASE_N, _BASE_THR = 9, 4.0  # the schedules are stated for these
_MAX_EFFORT, _MAX_DEFAULT_EFFORT = 64, 4
_MAX_BINS = 4096
_MAX_EXPLORE_GENERATIONS = 24
_FULL_WIDTH_N = 36  # more anchors get a smaller population, which bounds the memory
_COARSE_BLUR, _FINE_BLUR = 0.3, 0.2
_SAMPLED_TOLERANCE = 12  # times the minimum gains
_CONVERGENCE_INTERVAL = 2  # generations


@dataclass(frozen=True)
class SearchConfig:
    """The settings of `fit_anchors`, validated on construction."""

    rule: MatchRule
    n: int
    seed: int = 0
    gen: int = 1000
    recall_weight: float = 1.0
    effort: int | None = None
    is_sampled: bool = False
    """The histogram is a random sample, whose noise outweighs the last 0.001 of the objective."""

    def __post_init__(self) -> None:
        check_count(self.n, "n", 1, MAX_ANCHORS)
        check_count(self.seed, "seed", -(2**63), 2**64 - 1)
        check_count(self.gen, "gen", 0)
        check_above(self.recall_weight, "recall_weight", 0)
        if self.effort is not None:
            check_count(self.effort, "effort", 1, _MAX_EFFORT)


@dataclass(frozen=True)
class SearchSchedule:
    """The population size, histogram resolution and length of each stage."""

    static: bool
    """Run every generation with fixed shapes, so that the host never synchronizes. Otherwise stages stop early."""
    coarse_bins: int
    restarts: int
    kmeans_steps: int
    survivors: int
    explore_generations: int
    fine_bins: int
    finalists: int
    swapped_sets: int
    refined_sets: int
    mutations: int
    refine_generations: int
    swap_generations: int = 0
    min_explore_gain: float = 6e-4
    min_refine_gain: float = 1.5e-4

    @property
    def random_count(self) -> int:
        """The length of the tensor of random numbers."""
        return 2 * self.restarts * self.coarse_bins


CPU_SCHEDULE = SearchSchedule(
    static=False,
    coarse_bins=320,
    restarts=24,
    kmeans_steps=6,
    survivors=3,
    explore_generations=1,
    fine_bins=1500,
    finalists=3,
    swapped_sets=12,
    refined_sets=1,
    mutations=4,
    refine_generations=1000,
)
# A GPU's time is proportional to the number of kernels, so width replaces depth.
CUDA_SCHEDULE = SearchSchedule(
    static=True,
    coarse_bins=512,
    restarts=192,
    kmeans_steps=4,
    survivors=48,
    explore_generations=1,
    fine_bins=4096,
    finalists=12,
    swapped_sets=64,
    refined_sets=4,
    mutations=12,
    refine_generations=3,
)
_CUDA_EFFORT = 8


def get_schedule(config: SearchConfig, static: bool, size_count: int, evolving: bool = False) -> SearchSchedule:
    """Scale a device's schedule to a problem.

    Args:
        config: The settings.
        static: Start from `CUDA_SCHEDULE` instead of `CPU_SCHEDULE`. Either runs on any device.
        size_count: The number of occupied squares of the histogram.
        evolving: The search starts from given anchors, each of which may need a relocation.
    """
    base, base_effort = (CUDA_SCHEDULE, _CUDA_EFFORT) if static else (CPU_SCHEDULE, 1)
    relative_n = config.n / _BASE_N
    if config.effort:
        effort = config.effort
    elif static:
        effort = max(1, min(base_effort, round(base_effort / relative_n**1.5)))
    elif config.is_sampled:
        effort = 1
    elif config.rule.is_ratio:  # few anchors or a low threshold leave many boxes at it, and so many local optima
        effort = round((math.log(_BASE_THR) / math.log(config.rule.thr)) ** 2 / relative_n)
    else:  # many arrangements nearly tie, and k-means only approximates the metric
        effort = int(_MAX_DEFAULT_EFFORT / relative_n)
    if not config.effort and not static:
        effort = max(1, min(effort, _MAX_DEFAULT_EFFORT))
    width = effort / base_effort * max(0.25, min(1, _FULL_WIDTH_N / config.n))
    resolution = math.sqrt(max(1, relative_n)) * (effort / base_effort) ** (1 / 3)
    # Many anchors gain in smaller steps, a few are cheap to converge, and recall_weight scales the objective.
    tolerance = min(relative_n, relative_n**-0.5) / math.sqrt(effort) * min(max(1, config.recall_weight), 4)

    def scale_width(count: int) -> int:
        return math.ceil(count * width)

    def scale_bins(count: float) -> int:
        return min(round(count * resolution), _MAX_BINS)

    # The work that few anchors save goes into resolution.
    fine_bins = scale_bins(base.fine_bins * (1 if static else min(3, max(1, 1 / relative_n))))
    mutations = base.mutations * max(1, round(2 / 3 / relative_n))
    if config.is_sampled and not static:
        fine_bins, mutations, tolerance = scale_bins(base.fine_bins * 2 / 3), base.mutations, _SAMPLED_TOLERANCE
    depth = math.ceil(relative_n)
    extra_depth = 0 if static or config.rule.is_ratio else 3
    has_few_sizes = size_count <= FEW_SIZES
    if evolving:
        explore_generations = min(config.n, _MAX_EXPLORE_GENERATIONS) if static else config.gen
    else:
        explore_generations = min(base.explore_generations * (2 * depth - 1) + extra_depth, _MAX_EXPLORE_GENERATIONS)
    return replace(
        base,
        restarts=scale_width(base.restarts),
        survivors=scale_width(base.survivors),
        coarse_bins=scale_bins(base.coarse_bins),
        explore_generations=min(explore_generations, config.gen // 2),
        finalists=scale_width(base.finalists),
        refined_sets=scale_width(base.refined_sets * (4 if has_few_sizes else 1)),
        fine_bins=FEW_SIZES if has_few_sizes else fine_bins,
        mutations=mutations,
        refine_generations=base.refine_generations * min(depth, 4),
        swap_generations=(4 if static else 10) * has_few_sizes,
        min_explore_gain=base.min_explore_gain * tolerance,
        min_refine_gain=base.min_refine_gain * tolerance,
    )


def search_anchors(
    histogram: Tensor,
    uniform: Tensor,
    config: SearchConfig,
    schedule: SearchSchedule,
    constraints: SlotConstraints | None = None,
    initial: Tensor | None = None,
) -> tuple[Tensor, int]:
    """Maximize the objective: a wide population on few bins, then a narrow one on many.

    Args:
        histogram: The result of `build_histogram`.
        uniform: (schedule.random_count,) random numbers in (0, 1). `config.seed` is not used.
        config: The objective, and the maximum number of generations.
        schedule: With `static`, every operation and shape is independent of the tensors' values.
        constraints: Limits for each slot. By default sides are at least 2 px.
        initial: (P, n, 2) sets in pixels to start from instead of k-means++.

    Returns:
        The anchors (n, 2) in pixels, in the order of the slots, and the number of generations.
    """
    tree, random = BinTree(histogram, schedule.static), RandomStream(uniform)
    coarse, fine = (
        Objective(tree.cut(bin_count), config.rule, config.recall_weight, constraints)
        for bin_count in (schedule.coarse_bins, schedule.fine_bins)
    )
    generation_count = 0

    def draw_sets(objective: Objective, count: int) -> Tensor:
        return seed_population(objective, config.n, random.draw_uniform(count, len(objective.weight)))

    def run_stage(
        step: Callable[[Population], Population],
        population: Population,
        max_generations: int,
        min_gain: float,
        reduce: Callable[[Tensor], Tensor] = torch.max,
    ) -> Population:
        nonlocal generation_count
        previous = population
        generations = range(1, min(max_generations, config.gen - generation_count) + 1)
        for generation in track_progress(generations, "Evolving anchors", " generations", total=math.inf):
            population, generation_count = step(population), generation_count + 1
            if not schedule.static and generation % _CONVERGENCE_INTERVAL == 0:
                if not reduce(population.values) - reduce(previous.values) > min_gain:
                    break
                previous = population
        return population

    def breed_generation(population: Population) -> Population:
        parents = population.anchors
        copy_count = math.ceil(2 * schedule.survivors / parents.shape[1])
        relocated = relocate_anchor(coarse, parents, copy_count, random)
        children = coarse.project(
            torch.cat([parents, relocated, cross_parents(parents, schedule.survivors, random)], 1)
        )
        children = update_centers(coarse, children, schedule.kmeans_steps, _COARSE_BLUR)
        return select_survivors(coarse, torch.cat([parents, children], 1), schedule.survivors)

    if initial is None:
        sets = update_centers(coarse, draw_sets(coarse, schedule.restarts), schedule.kmeans_steps, _COARSE_BLUR)
    else:
        sets = fine.project(initial.movedim(-1, 0).log())
    population = select_survivors(coarse, sets, schedule.survivors)
    population = run_stage(breed_generation, population, schedule.explore_generations, schedule.min_explore_gain)

    sets = population.anchors[:, : schedule.finalists]
    if schedule.swap_generations:
        starts = torch.cat([sets, draw_sets(fine, schedule.swapped_sets)], 1)
        population = Population(starts, fine(starts))
        # The new sets start far behind, so the best set alone would converge too soon.
        variants = run_stage(
            lambda population: swap_anchor(fine, population, random),
            population,
            schedule.swap_generations,
            schedule.min_explore_gain,
            torch.mean,
        ).anchors
    else:
        variants = update_centers(fine, sets, schedule.kmeans_steps, _FINE_BLUR)
    population = run_stage(
        lambda population: mutate_anchors(fine, population, schedule.mutations, random),
        select_survivors(fine, torch.cat([sets, variants], 1), schedule.refined_sets),
        schedule.refine_generations,
        schedule.min_refine_gain,
    )
    best = population.anchors.index_select(1, population.values.argmax(0, keepdim=True))
    return best[:, 0].T.exp(), generation_count
