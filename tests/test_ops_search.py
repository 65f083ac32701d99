import json
import random

import numpy as np
import pytest
import torch

import autoanchor_torch as at
from autoanchor_torch.ops import fit as fit_module
from autoanchor_torch.ops import search
from autoanchor_torch.ops.evolution import (
    Population,
    RandomStream,
    cross_parents,
    mutate_anchors,
    relocate_anchor,
    select_survivors,
)
from autoanchor_torch.ops.histogram import BinTree, build_histogram
from autoanchor_torch.ops.metrics import MatchRule
from autoanchor_torch.ops.objective import Objective
from benchmarks import greedy
from benchmarks.common import get_pixel_sizes, load_dataset
from tests.helpers import generate_sizes, get_objective_value, run_python, score_with_oracle

CENTERS = torch.tensor([[8.0, 8], [10, 90], [200, 12], [150, 160]])


def make_clusters(count=2000):
    noise = torch.from_numpy(np.random.default_rng(0).normal(0, 0.05, (count, 2))).float()
    return CENTERS.repeat(count // 4, 1) * noise.exp()


@pytest.fixture(params=["cpu", "cuda_schedule_on_cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def search_device(request, monkeypatch):
    if request.param == "cuda_schedule_on_cpu":
        monkeypatch.setattr(fit_module, "uses_static_schedule", lambda _: True)
    return "cuda" if request.param == "cuda" else "cpu"


def make_objective(wh, bin_count=256):
    return Objective(BinTree(build_histogram(wh)).cut(bin_count), MatchRule.from_metric(), 1.0, None)


def make_random_stream():
    return RandomStream(torch.rand(5000, generator=torch.Generator().manual_seed(0)).clamp_min(1e-7))


@pytest.mark.slow
def test_fit_anchors_reaches_the_best_known_on_real_labels(shared, search_device):
    tolerance = 0.0005 if fit_module.uses_static_schedule(torch.device(search_device)) else 0.002
    for name, reference in json.loads((shared / "boxes/reference.json").read_text()).items():
        wh = get_pixel_sizes(load_dataset(shared / f"boxes/{name}.npz")).to(search_device)
        best, stock = reference["best_known"], {key: np.mean(runs) for key, runs in reference["stock"].items()}
        for seed in range(3):
            fit = at.fit_anchors(wh, seed=seed)
            assert get_objective_value(fit) >= best["fitness"] + best["bpr"] - tolerance, name
            assert get_objective_value(fit) > stock["fitness"] + stock["bpr"], name
            assert fit.bpr >= stock["bpr"] - 0.001, name


@pytest.mark.slow
def test_cuda_schedule_is_at_least_as_good_as_the_cpu_schedule(monkeypatch):
    datasets = [generate_sizes(1500, seed, high=100 * (seed + 1)) for seed in range(3)]
    expected = [get_objective_value(at.fit_anchors(wh)) for wh in datasets]
    monkeypatch.setattr(fit_module, "uses_static_schedule", lambda _: True)
    assert (
        min(get_objective_value(at.fit_anchors(wh)) - cpu_value for wh, cpu_value in zip(datasets, expected)) > -0.0005
    )


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.5", reason="older versions lack meta kernels")
def test_search_anchors_runs_the_cuda_schedule_without_reading_a_value():
    config = search.SearchConfig(MatchRule.from_metric(), 9)
    for size_count in 10, 1000:
        schedule = search.get_schedule(config, True, size_count)
        histogram = build_histogram(torch.empty(1000, 2, device="meta"))  # a meta tensor has no values to read
        anchors, _ = search.search_anchors(
            histogram, torch.empty(schedule.random_count, device="meta"), config, schedule
        )
        assert anchors.shape == (9, 2)


@pytest.mark.parametrize("size_count, has_swaps", [(64, True), (65, False)])
def test_get_schedule_swaps_only_for_few_sizes(size_count, has_swaps):
    schedule = search.get_schedule(search.SearchConfig(MatchRule.from_metric(), 9), False, size_count)
    assert bool(schedule.swap_generations) == has_swaps


@pytest.mark.parametrize("static", [False, True])
def test_get_schedule_scales_the_population_with_effort(static):
    configs = [search.SearchConfig(MatchRule.from_metric(), 9, effort=effort) for effort in (8, 16)]
    narrow, wide = (search.get_schedule(config, static, 1000) for config in configs)
    assert (wide.restarts, wide.survivors) == (2 * narrow.restarts, 2 * narrow.survivors)


@pytest.mark.parametrize(
    "n, thr, metric, expected",
    [(9, 4, "ratio", 1), (9, 2, "ratio", 4), (3, 4, "ratio", 3), (9, 4, "iou", 4), (99, 4, "iou", 1)],
)
def test_get_schedule_searches_harder_problems_with_more_effort(n, thr, metric, expected):
    schedule = search.get_schedule(search.SearchConfig(MatchRule.from_metric(metric, thr), n), False, 1000)
    assert schedule.restarts >= 8
    assert schedule.effort == expected


def test_cross_parents_joins_parts_of_two_sets():
    parents = generate_sizes(12).log().view(2, 6, 2).movedim(-1, 0)
    children = cross_parents(parents, 50, make_random_stream())
    from_parent = (children[:, :, :, None, None] == parents[:, None, None]).all(0).any(-1)
    assert from_parent.any(-1).all()
    assert from_parent.any(1).all(-1).sum() >= 10


def test_search_anchors_breeds_with_crossover(monkeypatch):
    optimum = CENTERS.log().T.unsqueeze(1)
    monkeypatch.setattr(search, "relocate_anchor", lambda objective, parents, *_: parents)
    monkeypatch.setattr(search, "cross_parents", lambda parents, count, random: optimum.expand(-1, count, -1))
    fit = at.evolve_anchors(make_clusters(), torch.full((4, 2), 8.0), gen=2)
    torch.testing.assert_close(fit.anchors, CENTERS, rtol=0.02, atol=0)


def test_relocate_anchor_moves_a_duplicate_to_uncovered_boxes():
    parent = CENTERS[[0, 0, 1, 2]].log().T.unsqueeze(1)
    children = relocate_anchor(make_objective(make_clusters()), parent, 8, make_random_stream()).exp()
    assert ((children[:, :, :2].amax(2).T / CENTERS[3]).log().abs() < 0.3).all()


def test_mutate_anchors_never_lowers_a_value():
    objective, sets = make_objective(generate_sizes(500)), generate_sizes(36, 1).log().view(4, 9, 2).movedim(-1, 0)
    result = mutate_anchors(objective, Population(sets, objective(sets)), 4, make_random_stream())
    assert (result.values > objective(sets)).all()
    torch.testing.assert_close(result.values, objective(result.anchors))


@pytest.mark.parametrize("offset, is_duplicate", [(0.08, True), (0.09, False)])
def test_select_survivors_ranks_a_near_duplicate_last(offset, is_duplicate):
    best = CENTERS.log().T
    sets = torch.stack([best + 1, best + offset, best], 1)
    survivors = select_survivors(make_objective(make_clusters()), sets, 2).anchors
    assert torch.equal(survivors, sets[:, [2, 0 if is_duplicate else 1]])


def test_evolve_anchors_accepts_the_result_of_batched_kmeans():
    wh = generate_sizes(300)
    assert at.evolve_anchors(wh, at.batched_kmeans(wh, 3, restarts=4)).anchors.shape == (3, 2)


@pytest.mark.parametrize("box_count", [1, 30, 5000])
def test_bin_tree_has_the_same_bins_with_static_shapes(box_count):
    histogram = build_histogram(generate_sizes(box_count))
    static, compact = BinTree(histogram, static=True).cut(300), BinTree(histogram).cut(300)
    assert static.weight.shape == (300,)
    for actual, expected in zip(static, compact):
        assert torch.equal(actual[..., static.weight > 0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("n, minimum", [(5, 0.599), (9, 0.665)])
def test_fit_anchors_with_iou_reaches_the_reference_on_voc(shared, n, minimum):
    wh = get_pixel_sizes(load_dataset(shared / "boxes/voc0712.npz"), 416)
    assert at.fit_anchors(wh, n, metric="iou").mean_best >= minimum


def test_fit_anchors_with_one_anchor_matches_a_grid_search():
    wh, axis = generate_sizes(200, high=100), torch.logspace(0.5, 2, 150)
    grid = at.score_anchors(wh, torch.cartesian_prod(axis, axis)[:, None])
    assert get_objective_value(at.fit_anchors(wh, 1)) >= (grid.fitness + grid.bpr).max() - 0.002


@pytest.mark.parametrize("metric", ["ratio", "iou", lambda wh, anchors: (-torch.cdist(wh.log(), anchors.log())).exp()])
def test_fit_anchors_finds_planted_clusters(device, metric):
    fit = at.fit_anchors(make_clusters().to(device), 4, metric=metric)
    assert fit.anchors.device.type == device
    torch.testing.assert_close(fit.anchors.cpu(), CENTERS, rtol=0.02, atol=0)


def test_batched_kmeans_finds_planted_clusters_and_follows_weights(device):
    centers = at.batched_kmeans(make_clusters().to(device), 4, restarts=16).cpu()
    assert centers.shape == (16, 4, 2)
    assert ((centers / CENTERS).log().abs().amax((1, 2)) < 0.02).sum() >= 8
    weighted = at.batched_kmeans(make_clusters().to(device), 1, weights=torch.tensor([0, 0, 1, 0]).repeat(500)).cpu()
    torch.testing.assert_close(weighted, CENTERS[2].expand(32, 1, 2), rtol=0.02, atol=0)


@pytest.mark.parametrize("wh", [[[6, 6]] * 50, [[8, 9]], [[0.1, 1.1]], [[1e30, 1e-30]]])
def test_batched_kmeans_returns_n_finite_centers_for_degenerate_boxes(wh):
    centers = at.batched_kmeans(wh, 9, restarts=3)
    assert centers.shape == (3, 9, 2)
    assert centers.isfinite().all()


@pytest.mark.parametrize("start", [torch.full((4, 2), 50.0), generate_sizes(20).view(5, 4, 2), torch.zeros(4, 2)])
def test_evolve_anchors_escapes_a_poor_start(start, device):
    torch.testing.assert_close(
        at.evolve_anchors(make_clusters().to(device), start).anchors.cpu(), CENTERS, rtol=0.02, atol=0
    )


def test_fit_anchors_stops_at_gen_or_on_convergence():
    wh = generate_sizes(1000)
    assert [at.fit_anchors(wh, gen=gen).generations for gen in (0, 1, 3)] == [0, 1, 3]
    assert 2 < at.fit_anchors(wh, gen=10**9).generations < 50


def test_fit_anchors_is_reproducible_with_and_without_deterministic_mode(device):
    wh = generate_sizes(20_000).to(device)
    first = at.fit_anchors(wh, seed=3).anchors
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.equal(at.fit_anchors(wh.flip(0), seed=3).anchors, first)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not torch.equal(at.fit_anchors(wh, seed=4).anchors, first)


def test_fit_anchors_changes_neither_global_state_nor_its_input():
    def get_state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return generators, torch.get_num_threads(), torch.is_grad_enabled(), wh.tolist()

    wh = generate_sizes(500).requires_grad_()
    before = get_state()
    fit = at.fit_anchors(wh)
    assert get_state() == before
    assert not any(tensor.requires_grad or tensor.is_inference() for tensor in (fit.anchors, fit.fitness))


def test_fit_anchors_ignores_the_default_dtype_and_autocast():
    wh = generate_sizes(500)
    expected = at.fit_anchors(wh).anchors
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            assert torch.equal(at.fit_anchors(wh).anchors, expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.slow
def test_import_initializes_neither_cuda_nor_a_trainer():
    code = (
        "import sys, autoanchor_torch; print('torch' in sys.modules); from autoanchor_torch import *; import torch;"
        "print(torch.cuda.is_initialized(), {'triton', 'yolov5', 'utils', 'matplotlib'} & set(sys.modules))"
    )
    assert run_python("-c", code).split() == ["False", "False", "set()"]


def test_fit_anchors_skips_invalid_boxes():
    bad = torch.tensor([[torch.nan, 5], [torch.inf, 5], [-4, 4], [0, 300]])
    torch.testing.assert_close(at.fit_anchors(torch.cat([bad, make_clusters()]), 4).anchors, CENTERS, rtol=0.02, atol=0)
    with pytest.raises(ValueError, match="no box to fit"):
        at.fit_anchors(bad)


def test_fit_anchors_follows_small_object_weights():
    wh = generate_sizes(2000)
    small = wh[wh.amax(1) < 12]
    weighted = at.fit_anchors(wh, weights=at.small_object_weights(wh))
    assert (
        score_with_oracle(small, weighted.anchors).fitness
        > score_with_oracle(small, at.fit_anchors(wh).anchors).fitness + 0.03
    )
    assert at.class_balanced_weights([7, 2, 7, 7, 7]).tolist() == [0.25, 1, 0.25, 0.25, 0.25]


def test_fit_anchors_spreads_anchors_over_scales():
    anchors = at.fit_anchors([[100, 100]], 3, scales=(0.5, 1.5)).anchors
    assert 50 <= anchors[0, 0] < 80 < 120 < anchors[2, 0] <= 150


def test_bin_tree_preserves_the_total_weight_and_the_mean(device):
    wh, weights = generate_sizes(5000, low=1), torch.linspace(0, 1, 5000)
    bins = BinTree(build_histogram(wh.to(device), weights)).cut(300)
    assert bins.sides.shape == (2, 300)
    assert float(bins.weight.sum()) == pytest.approx(1)
    mean = (wh.log() * weights[:, None]).sum(0) / weights.sum()
    torch.testing.assert_close((bins.sides.log() * bins.weight).sum(1).cpu(), mean, atol=0.01, rtol=0)


@pytest.mark.parametrize("name, bad", [("n", 0), ("n", 2.5), ("n", 10**6), ("thr", 1), ("gen", -1), ("effort", 0)])
def test_fit_anchors_names_an_invalid_argument(name, bad):
    with pytest.raises(ValueError, match=f"^{name} "):
        at.fit_anchors(CENTERS, **{name: bad})


@pytest.mark.slow
@pytest.mark.parametrize("n", [3, 6, 9])
def test_fit_anchors_matches_a_greedy_search_on_a_few_dozen_boxes(n, search_device):
    for seed in range(25):
        wh = greedy.generate_boxes(26, seed)
        assert (
            get_objective_value(at.fit_anchors(wh, n, device=search_device)) >= greedy.compute_best_value(wh, n) - 0.003
        ), seed


def test_fit_anchors_keeps_a_match_at_the_threshold_in_half_precision():
    objective = make_objective(torch.tensor([[80.0, 80]]))
    assert objective(torch.full((2, 1, 1), 20 * (1 + 2**-11)).log()) == 0
    assert objective(torch.full((2, 1, 1), 20.1).log()) > 1
    for far in range(170, 300, 7):  # one anchor matches both sizes only from the very edge of the far one's reach
        wh = [[20, 20]] * 3 + [[far, far]] * 2
        anchors = at.fit_anchors(wh, 1, recall_weight=10).anchors
        assert score_with_oracle(wh, anchors * (1 - 2**-11)).bpr == 1
