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
from .validation import MAX_ANCHORS, check_above, check_count, check_seed

FEW_SIZES = 64
"""Up to this many different sizes, single boxes decide the result, and k-means would blur them."""

# The schedules are stated for this anchor count and threshold.
_BASE_N = 9
_BASE_THR = 4.0
_MAX_EFFORT = 64
_MAX_DEFAULT_EFFORT = 4
_MIN_BINS_PER_ANCHOR = 6
_MAX_EXPLORE_GENERATIONS = 24
_FULL_WIDTH_N = 36  # more anchors get a smaller population, which bounds the memory
_COARSE_BLUR, _FINE_BLUR = 0.3, 0.2
_EXPLORE_GAIN_FACTOR = 4  # the earlier stages stop at this many times `SearchConfig.min_gain`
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
    min_gain: float = 1.5e-4
    """On the CPU, refining stops when two generations raise the objective by less, divided by the effort."""
    resolution: float = 1.0
    """Scales the number of bins on which the anchors are refined."""

    def __post_init__(self) -> None:
        check_count(self.n, "n", 1, MAX_ANCHORS)
        check_seed(self.seed)
        check_count(self.gen, "gen", 0)
        check_above(self.recall_weight, "recall_weight", 0)
        if self.effort is not None:
            check_count(self.effort, "effort", 1, _MAX_EFFORT)


@dataclass(frozen=True)
class SearchSchedule:
    """The population size, histogram resolution and length of each stage."""

    static: bool
    """Run every generation with fixed shapes, so that the host never synchronizes. Otherwise stages stop early."""
    effort: int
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
    swap_generations: int

    @property
    def random_count(self) -> int:
        """The length of the tensor of random numbers."""
        return 2 * self.restarts * self.coarse_bins


CPU_SCHEDULE = SearchSchedule(
    static=False,
    effort=1,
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
    swap_generations=10,
)
# A GPU's time is proportional to the number of kernels, so width replaces depth.
CUDA_SCHEDULE = SearchSchedule(
    static=True,
    effort=8,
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
    swap_generations=4,
)


def get_schedule(config: SearchConfig, static: bool, size_count: int, evolving: bool = False) -> SearchSchedule:
    """Scale a device's schedule to a problem.

    Args:
        config: The settings.
        static: Start from `CUDA_SCHEDULE` instead of `CPU_SCHEDULE`. Either runs on any device.
        size_count: The number of occupied squares of the histogram.
        evolving: The search starts from given anchors, each of which may need a relocation.
    """
    base = CUDA_SCHEDULE if static else CPU_SCHEDULE
    effort = config.effort or _get_default_effort(config, base)
    width = effort / base.effort * max(0.25, min(1, _FULL_WIDTH_N / config.n))
    depth = math.ceil(config.n / _BASE_N)

    explore_generations = min(2 * depth - 1, _MAX_EXPLORE_GENERATIONS)
    if evolving:
        explore_generations = min(config.n, _MAX_EXPLORE_GENERATIONS) if static else config.gen
    schedule = replace(
        base,
        effort=effort,
        restarts=math.ceil(base.restarts * width),
        survivors=math.ceil(base.survivors * width),
        finalists=math.ceil(base.finalists * width),
        refined_sets=math.ceil(base.refined_sets * width),
        coarse_bins=max(base.coarse_bins, _MIN_BINS_PER_ANCHOR * config.n),
        fine_bins=max(round(base.fine_bins * config.resolution), 2 * _MIN_BINS_PER_ANCHOR * config.n),
        explore_generations=min(explore_generations, config.gen // 2),
        mutations=base.mutations * max(1, _BASE_N // config.n),  # a set tries as many mutants with fewer anchors
        refine_generations=base.refine_generations * min(depth, 4),
    )
    if size_count > FEW_SIZES:
        return replace(schedule, swap_generations=0)
    return replace(schedule, fine_bins=FEW_SIZES, refined_sets=4 * schedule.refined_sets)


def _get_default_effort(config: SearchConfig, base: SearchSchedule) -> int:
    """Few anchors are cheap to search more widely. A low threshold makes many local optima."""
    if config.rule.is_ratio:
        difficulty = (math.log(_BASE_THR) / math.log(config.rule.thr)) ** 2
    else:  # many arrangements nearly tie, and k-means only approximates the metric
        difficulty = _MAX_DEFAULT_EFFORT
    effort = int(base.effort * difficulty * _BASE_N / config.n + 0.25)
    return max(1, min(effort, max(base.effort, _MAX_DEFAULT_EFFORT)))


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
        constraints: Limits for each anchor index. By default sides are at least 2 px.
        initial: (P, n, 2) sets in pixels to start from instead of k-means++.

    Returns:
        The anchors (n, 2) in pixels, in the order of `constraints`, and the number of generations.
    """
    tree = BinTree(histogram, schedule.static)
    random = RandomStream(uniform)
    min_explore_gain = _EXPLORE_GAIN_FACTOR * config.min_gain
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
            population = step(population)
            generation_count += 1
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
    population = run_stage(breed_generation, population, schedule.explore_generations, min_explore_gain)

    sets = population.anchors[:, : schedule.finalists]
    if schedule.swap_generations:
        starts = torch.cat([sets, draw_sets(fine, schedule.swapped_sets)], 1)
        population = Population(starts, fine(starts))
        # The new sets start far behind, so the best set alone would converge too soon.
        variants = run_stage(
            lambda population: swap_anchor(fine, population, random),
            population,
            schedule.swap_generations,
            min_explore_gain,
            torch.mean,
        ).anchors
    else:
        variants = update_centers(fine, sets, schedule.kmeans_steps, _FINE_BLUR)
    population = run_stage(
        lambda population: mutate_anchors(fine, population, schedule.mutations, random),
        select_survivors(fine, torch.cat([sets, variants], 1), schedule.refined_sets),
        schedule.refine_generations,
        config.min_gain / schedule.effort,
    )
    best = population.anchors.index_select(1, population.values.argmax(0, keepdim=True))
    return best[:, 0].T.exp(), generation_count
