"""The default refit's invariants, its retries, and the decision to keep it."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import autoanchor_torch as at
from autoanchor_torch.fitting import refit
from autoanchor_torch.fitting.evaluation import Evaluation
from autoanchor_torch.fitting.export import enlarge_to_keep_order, finalize_anchors
from autoanchor_torch.fitting.objective import (
    MIN_ANCHOR_STRIDES,
    WeightedSizes,
    build_constraints,
    compute_layer_minimums,
)
from autoanchor_torch.fitting.unused import reset_unused_anchors
from autoanchor_torch.ops.layers import COCO_ANCHORS
from autoanchor_torch.ops.metrics import MatchRule
from benchmarks.common import load_dataset, make_detector
from tests.helpers import (
    compute_resolved_fraction,
    generate_matched_sizes,
    generate_sizes,
    get_objective_value,
    make_dataset,
    score_with_oracle,
    write_file,
)

COCO = torch.tensor(COCO_ANCHORS).float()
STRIDES = (8, 16, 32), (4, 8, 16, 32), (8, 16, 32, 64)
REAL_DATASETS = ["bccd", "bosch_lights", "coco128", "coco_val2017", "deeppcb", "globalwheat", "neudet"]
REAL_DATASETS += ["tianchi_fabric", "visdrone", "voc0712", "xview", "coco_train2017"]
RARE_LARGE = np.repeat([[12, 12], [40, 40], [500, 500]], [1500, 1500, 150], 0)
TEXT_LINES = np.column_stack([np.geomspace(12, 300, 400), np.tile([6, 8, 10, 12], 100)])


def generate_clusters(seed, box_count=600):
    """A mixture of 1 to 5 log-normal clusters at 640 px, and a few large outliers."""
    rng = np.random.default_rng(seed)
    cluster_count = rng.integers(1, 6)
    centers = rng.uniform(1.5, 5.8, (cluster_count, 1)) + rng.normal(0, 0.5, (cluster_count, 2))
    wh = np.exp(centers[rng.integers(cluster_count, size=box_count)] + rng.normal(0, 0.25, (box_count, 2)))
    return np.vstack([wh, rng.uniform(100, 640, (seed % 3, 2))]).clip(2, 640)


def get_head_anchors(model):
    head = model.model[-1]
    return head.anchors * head.stride.view(-1, 1, 1)


def assert_buildable(layers, strides):
    """The comparisons by which yolov5 v5.0, v6.0 and v6.2 decide to reverse the layers."""
    areas, sign = np.asarray(layers).prod(2), np.sign(strides[-1] - strides[0])
    assert np.sign(areas[-1, -1] - areas[0, 0]) == sign
    assert np.sign(areas[-1, -1] / strides[-1] ** 2 - areas[0, 0] / strides[0] ** 2) == sign
    assert np.sign(areas[-1].mean() - areas[0].mean()) == sign


def assert_invariants(boxes, strides, img_size):
    fit = at.fit_model(boxes, strides=strides)
    anchors = fit.anchors.view(-1, 2)
    assert torch.stack([(4 * anchor > boxes.wh).all(1) for anchor in anchors]).any(0).all()
    assert anchors.max() <= img_size
    assert len(anchors.unique(dim=0)) == len(anchors)
    assert_buildable(fit.anchors, strides)
    sample = boxes.wh[:: len(boxes) // 10_000 + 1]
    augmented = (sample * torch.linspace(0.5, 1.5, 7).view(-1, 1, 1)).clamp_max(img_size).flatten(0, 1)
    kept = augmented[(augmented.amin(1) > 2) & (augmented.amax(1) < 100 * augmented.amin(1))]
    assert at.score_anchors(kept, anchors).bpr >= (0.995 if img_size > 320 else 0.99)
    assert fit.bpr > 0.98 or at.fit_model(boxes, strides=strides, plain=True).bpr <= 0.98
    return fit


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(27))
def test_fit_model_holds_its_invariants_on_generated_labels(seed):
    img_size, strides = (320, 640, 1280)[seed % 3], STRIDES[seed // 3 % 3]
    assert_invariants(at.load_boxes(make_dataset(generate_clusters(seed)), img_size), strides, img_size)


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL_DATASETS)
def test_fit_model_holds_its_invariants_on_real_labels(shared, name):
    dataset = load_dataset(shared / f"boxes/{name}.npz")
    for img_size in 320, 640, 1280:
        boxes = at.load_boxes(dataset, img_size)
        for strides in STRIDES:
            fit = assert_invariants(boxes, strides, img_size)
            assert fit.resolved_after >= 0.99
            assert not fit.starved


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_fit_model_ignores_image_order_box_positions_and_current_anchors(seed):
    rng, wh = np.random.default_rng(seed), generate_clusters(seed)
    wh, cls = np.vstack([wh.repeat(4, 0), [[620, 7]] * 10]), np.repeat([0, 1], [4 * len(wh), 10])
    shuffled = make_dataset(wh, cls)
    shuffled.labels = [rng.permutation(shuffled.labels[index]) for index in rng.permutation(len(shuffled.labels))]
    for rows in shuffled.labels:
        rows[:, 1:3] = rng.uniform(0, 1, (len(rows), 2))
    expected = at.fit_model(make_dataset(wh, cls)).anchors
    assert torch.equal(at.fit_model(shuffled, COCO / 50).anchors, expected)
    model = make_detector(COCO * 50)
    at.check_anchors(shuffled, model)
    assert torch.equal(get_head_anchors(model), expected)
    assert torch.equal(at.fit_by_layer(at.load_boxes(shuffled), STRIDES[0]).anchors, expected)


@pytest.mark.slow
@pytest.mark.parametrize("img_size", [160, 640])
@pytest.mark.parametrize("seed", range(4))
def test_fit_model_keeps_its_own_result(tmp_path, seed, img_size):
    boxes = at.load_boxes(make_dataset(generate_clusters(seed)), img_size)
    path = write_file(tmp_path / "model.yaml", at.format_anchors(COCO))
    at.write_anchors(path, at.fit_model(boxes, path).anchors)
    assert at.fit_model(boxes, path).kept


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_fit_model_does_not_lower_the_training_bpr_of_passing_anchors(seed):
    boxes = at.load_boxes(make_dataset(generate_matched_sizes(400, seed) * 2 ** (seed % 3 / 2)), 320)
    fit = at.fit_model(boxes, COCO)
    before, after = (at.check_fit(boxes, anchors).training_bpr for anchors in (COCO, fit.anchors))
    assert (fit.training_bpr_before, fit.training_bpr_after) == pytest.approx((before, after))
    assert after >= before - 0.002
    assert f"training BPR {after:.4f}" in repr(fit)


@pytest.mark.slow
@pytest.mark.parametrize("strides", [*STRIDES, (16, 32), (32, 8, 16), (32, 16, 8)])
def test_fit_by_layer_resolves_boxes_of_every_shape(strides, device):
    wh = generate_sizes(1500, high=300)
    anchors = at.fit_by_layer(wh.to(device), strides).anchors
    assert (anchors.shape, anchors.device.type) == ((len(strides), 3, 2), device)
    assert compute_resolved_fraction(wh, anchors.cpu(), strides) >= 0.99
    assert compute_resolved_fraction(wh, at.fit_model(wh, strides=strides, plain=True).anchors, strides) < 0.97


def test_fit_by_layer_gives_coarse_layers_their_minimum_size():
    _, middle, coarse = at.fit_by_layer(TEXT_LINES, STRIDES[0], per_layer=2).anchors
    assert middle.min() == MIN_ANCHOR_STRIDES * 16
    assert coarse.min() >= MIN_ANCHOR_STRIDES * 32


def test_fit_by_layer_spreads_unneeded_anchors_over_the_input():
    anchors = at.fit_by_layer(generate_sizes(500, low=3, high=6), STRIDES[0]).anchors
    assert score_with_oracle(np.geomspace(8, 640, 50).repeat(2).reshape(-1, 2), anchors).bpr == 1


def test_fit_by_layer_gives_unused_anchors_the_same_size_for_every_seed():
    wh = generate_sizes(2000, low=3, high=12)
    for seed in range(5):
        assert at.fit_by_layer(wh, STRIDES[0], seed=seed).anchors[2].tolist() == [[127, 127], [202, 202], [320, 320]]


def test_reset_unused_anchors_keeps_the_only_match_of_a_size():
    sizes = WeightedSizes(torch.tensor([[10.0, 10], [600, 40]]), torch.tensor([1, 1e-5]))
    anchors, strides, size = (
        torch.tensor([[10.0, 10], [50, 50], [500, 45]]),
        torch.tensor([8.0, 8, 16]),
        torch.full((2,), 640.0),
    )
    constraints = build_constraints(compute_layer_minimums(strides, torch.ones_like(strides)), 3, size, size)
    result = reset_unused_anchors(anchors, sizes, MatchRule.from_metric(), strides, constraints)
    torch.testing.assert_close(result, torch.tensor([[10, 10], [(8 * 320) ** 0.5] * 2, [500, 45]]))


def test_enlarge_to_keep_order_satisfies_the_mean_area_rule_within_the_input():
    anchors, strides = torch.tensor([[40.0, 40], [50, 50], [60, 60], [100, 50]]), torch.tensor([8.0, 16])
    enlarged = enlarge_to_keep_order(anchors, strides, torch.tensor([130.0, 130]))
    assert torch.equal(enlarged[:3], anchors[:3])
    assert enlarged[2:].prod(1).sum() / 16**2 > enlarged[:2].prod(1).sum() / 8**2
    assert enlarged.max() <= 130
    assert enlarge_to_keep_order(enlarged, strides, torch.tensor([130.0, 130])) is None
    assert enlarge_to_keep_order(anchors, strides, torch.tensor([100.0, 100])) is None


def test_fit_by_layer_takes_the_scales_from_the_hyperparameters():
    fixed = {"scale": 0, "mosaic": 0, "translate": 0}
    wh = [[40, 40]] * 10
    assert score_with_oracle(wh, at.fit_by_layer(wh, STRIDES[0], hyp=fixed).anchors).fitness > 0.99
    narrow, wide = (at.fit_by_layer(wh, STRIDES[0], hyp=fixed | {"scale": scale}).anchors for scale in (0.1, 0.9))
    assert wide.min() < 8 < narrow.min()  # the prior starts at 8 px, and a factor of 0.1 shrinks the labels to 4


def test_fit_by_layer_limits_anchors_to_a_rectangular_input():
    anchors = at.fit_by_layer(generate_sizes(300, high=90), STRIDES[0], img_size=(640, 96)).anchors
    assert (anchors <= torch.tensor([640, 96])).all()


@pytest.mark.parametrize("strides", STRIDES)
@pytest.mark.parametrize("seed", range(10))
def test_finalize_anchors_makes_any_set_buildable(seed, strides):
    anchors = generate_sizes(3 * len(strides), seed, low=20, high=160)
    layers = finalize_anchors(anchors, torch.tensor(strides).float(), torch.tensor([160.0, 160])).view(-1, 3, 2)
    assert_buildable(layers, strides)
    assert layers.max() <= 160


@pytest.mark.parametrize("side", [64, 160])
def test_finalize_anchors_separates_duplicates(side):
    anchors = torch.tensor([[5.0, 5]] + [[side, side]] * 5)
    separated = finalize_anchors(anchors, torch.tensor([8.0, 16]), torch.tensor([160.0, 160]))
    assert len(separated.unique(dim=0)) == 6
    assert 0.6 * side < separated[1:].min() <= separated.max() <= min(1.5 * side, 160)


def test_finalize_anchors_only_rounds_a_buildable_set():
    anchors = torch.tensor([[3.14, 31.94], [32.4, 200.6]])
    rounded = finalize_anchors(anchors, torch.tensor([8.0, 16]), torch.tensor([640.0, 640]))
    assert torch.equal(rounded, torch.tensor([[3.1, 31.9], [32, 201]]))


@pytest.mark.parametrize("count, min_side, max_side", [(10, 50, 100), (14, 70, 260), (10, 300, 400)])
def test_fit_model_covers_a_rare_class_of_large_boxes(count, min_side, max_side):
    rare = np.geomspace(min_side, max_side, count).repeat(2).reshape(-1, 2)
    wh = np.vstack([TEXT_LINES.repeat(25, 0), rare])
    anchors = at.fit_model(make_dataset(wh, wh[:, 1] > 20), COCO).anchors
    assert score_with_oracle(rare, anchors).bpr == 1
    assert compute_resolved_fraction(TEXT_LINES, anchors, STRIDES[0]) == 1


@pytest.mark.parametrize("plain", [False, True])
def test_fit_model_retries_for_a_rare_class(plain):
    wh = np.vstack([generate_matched_sizes(20_000), [[600, 3]] * 12])
    fit = at.fit_model(make_dataset(wh, [0] * 20_000 + [1] * 12), plain=plain)
    assert (score_with_oracle(wh[-12:], fit.anchors).bpr, fit.starved) == (1, {})
    assert score_with_oracle(wh[-12:], at.fit_model(wh, plain=plain).anchors).bpr == 0


@pytest.mark.slow
@pytest.mark.parametrize("outlier_count, min_bpr", [(150, 0.98), (2, 0.9999)])
def test_fit_model_raises_the_recall_weight_until_bpr_passes(outlier_count, min_bpr):
    wh = np.repeat([[12, 12], [40, 40], [500, 500]], [1500, 1500, outlier_count], 0)
    assert score_with_oracle(wh, at.fit_model(wh, n=2, min_bpr=min_bpr).anchors).bpr == 1
    assert score_with_oracle(wh, at.fit_model(wh, n=2, min_bpr=0.9).anchors).bpr < 1


@pytest.mark.parametrize(
    "coarse_sides, expected_side, expected_count",
    [
        ([500, 300, 200, 100], 500, 1),  # the first that passes ends the loop
        ([100, 110, 500, 300], 500, 3),
        ([100, 110, 120, 500], 500, 4),  # only the plain fit passes
        ([100, 140, 110, 120], 140, 4),  # none passes, so the highest BPR decides
        ([140, 150, 160, 170], 140, 4),  # an earlier attempt wins a tie
    ],
)
def test_refit_anchors_selects_the_best_attempt(monkeypatch, coarse_sides, expected_side, expected_count):
    results = [(torch.tensor([[10.0, 10], [side, side]]), 0) for side in coarse_sides]
    monkeypatch.setattr(refit, "_run_attempt", lambda *_: results.pop(0))
    wh = np.repeat([[10, 10], [520, 520], [1000, 1000]], [800, 100, 100], 0)
    assert at.fit_model(wh, n=2, layers=2).anchors[1].tolist() == [[expected_side] * 2]
    assert 4 - len(results) == expected_count


def test_refit_anchors_selects_the_attempt_that_resolves_more_labels(monkeypatch):
    results = [(torch.tensor([[side, side], [60.0, 10]]), 0) for side in (10, 17)]
    monkeypatch.setattr(refit, "_run_attempt", lambda *_: results.pop(0))
    wh = np.repeat([[10, 10], [60, 10], [100, 10]], [982, 5, 13], 0)
    assert at.fit_model(wh, n=2, layers=2).resolved_after == pytest.approx(0.987)


def test_fit_by_layer_gives_the_reference_result():
    """The weights of the objective were chosen by training. A heavier prior would enlarge the coarsest anchors."""
    wh = np.exp(
        np.random.default_rng(0).normal(3.4, 0.5, (3000, 1)) + np.random.default_rng(1).normal(0, 0.1, (3000, 2))
    )
    fits = torch.stack([at.fit_by_layer(wh, STRIDES[0], seed=seed).anchors for seed in range(4)])
    assert fits.prod(3).sqrt().log().mean((0, 2)).exp().tolist() == pytest.approx([15.2, 39, 121], rel=0.08)


def test_fit_model_names_three_of_many_low_recall_classes():
    wh = np.vstack([generate_matched_sizes(1000), [[0.3, 0.3]] * 500])
    fit = at.fit_model(make_dataset(wh, np.r_[[0] * 1000, 1 + np.arange(500) % 50]))
    assert len(fit.starved) == 50
    assert "class 3 (0 of 10 boxes matched) and 47 more" in "".join(fit.shortfalls)


@pytest.mark.parametrize("metric", ["iou", lambda wh, anchors: at.iou_metric(wh, anchors).sqrt()])
def test_fit_model_with_another_metric_is_limited_by_given_strides_only(metric):
    wh = generate_sizes(300, low=5, high=24)
    assert at.fit_model(wh, metric=metric).anchors.max() <= 24
    anchors = at.fit_model(wh, metric=metric, strides=(32, 8, 16)).anchors
    assert (anchors.amax(2).amin(1) >= torch.tensor([64, 0, 32])).all()


def test_fit_model_gives_bpr_priority_over_strides():
    wh = np.repeat([[3, 3], [300, 3], [3, 300]], 50, 0)  # only the finest layer resolves these, and it has one anchor
    fit = at.fit_model(wh, n=3, layers=3)
    assert fit.bpr == 1
    assert len(fit.shortfalls) == 1
    assert f"only {fit.resolved_after:.0%}" in fit.shortfalls[0]


def test_fit_model_does_not_trade_resolved_boxes_for_a_rare_class():
    wh = np.repeat([[3, 3], [300, 3], [40, 40], [3, 300]], [500, 500, 500, 10], 0)
    fit = at.fit_model(make_dataset(wh, [0] * 1500 + [1] * 10), n=4, layers=2)
    assert fit.resolved_after > 0.99
    assert fit.bpr > 0.98


@pytest.mark.slow
def test_fit_model_maximizes_bpr_if_no_fit_passes():
    wh = generate_sizes(2000, low=1.5, high=160)
    options = {"n": 8, "strides": STRIDES[2], "thr": 1.9, "img_size": 160}
    fit = at.fit_model(wh, **options)
    assert 0.98 > fit.bpr >= at.fit_model(wh, plain=True, **options).bpr - 0.05


def test_fit_model_reports_why_bpr_cannot_pass():
    wh = np.vstack([generate_matched_sizes(95), [[0.3, 9]] * 5])
    for message in at.fit_model(wh).shortfalls[0], at.check_fit(wh, COCO).hint:
        assert "No anchors of at least 2 px can pass, since 5 of 100 labels have a side of 0.5 px or less" in message
    assert "More anchors" in at.fit_model([[3, 3], [600, 600]], n=1).shortfalls[0]
    assert not at.fit_model(TEXT_LINES).shortfalls


def make_evaluation(bpr, starved=0, value=1.0, placeholders=False, training_bpr=1.0, resolved=1.0, is_by_layer=True):
    problem = SimpleNamespace(min_bpr=0.98, is_by_layer=is_by_layer, boxes=SimpleNamespace(names={}))
    evaluation = Evaluation(problem, COCO * (not placeholders))
    unmatched = range(round(1000 * (1 - bpr)))
    vars(evaluation).update(_matches=SimpleNamespace(counts=range(1000), resolved=resolved), unmatched=unmatched)
    vars(evaluation).update(value=value, training_bpr=training_bpr)
    vars(evaluation).update(low_recall_classes=dict.fromkeys(range(starved), (0, 10)))
    return evaluation


@pytest.mark.parametrize(
    "candidate, current, unforced, forced",
    [
        ({"bpr": 0.1}, {"bpr": 1, "placeholders": True}, True, True),
        ({"bpr": 0.99, "value": 2}, {"bpr": 1}, False, True),
        ({"bpr": 1, "value": 2, "training_bpr": 0.9981}, {"bpr": 1}, False, True),
        ({"bpr": 1, "value": 2, "training_bpr": 0.9979}, {"bpr": 1}, False, False),
        ({"bpr": 1, "training_bpr": 0.5}, {"bpr": 0.98}, True, True),
        ({"bpr": 1, "value": 2, "training_bpr": 0.5, "is_by_layer": False}, {"bpr": 1}, False, True),
        ({"bpr": 0.9, "value": 2, "training_bpr": 0.5}, {"bpr": 0.9}, False, True),
        ({"bpr": 1, "value": 0.5}, {"bpr": 0.99}, False, False),
        ({"bpr": 1, "value": 0.5}, {"bpr": 1, "resolved": 0.98}, False, True),
        ({"bpr": 1, "value": 0.5}, {"bpr": 1, "resolved": 0.988}, False, False),
        ({"bpr": 1, "value": 2, "resolved": 0.98}, {"bpr": 1}, False, False),
        ({"bpr": 1, "value": 2, "resolved": 0.988}, {"bpr": 1}, False, True),
        ({"bpr": 1, "value": 2, "resolved": 0.5, "is_by_layer": False}, {"bpr": 1}, False, True),
        ({"bpr": 0.91, "value": 0.5}, {"bpr": 0.9}, True, True),
        ({"bpr": 0.9, "value": 2}, {"bpr": 0.9}, False, True),
        ({"bpr": 0.8}, {"bpr": 0.9}, False, False),
        ({"bpr": 0.99, "starved": 1}, {"bpr": 0.99, "starved": 2}, True, True),
        ({"bpr": 0.99, "starved": 1}, {"bpr": 0.995, "starved": 2}, False, False),
        ({"bpr": 0.97, "value": 2}, {"bpr": 0.99, "starved": 1}, False, False),
    ],
)
def test_should_replace_follows_the_documented_rules(candidate, current, unforced, forced):
    decisions = [make_evaluation(**candidate).should_replace(make_evaluation(**current), force) for force in (0, 1)]
    assert list(map(bool, decisions)) == [unforced, forced]


def test_should_replace_prefers_passing_anchors_to_failing_ones():
    passing = [make_evaluation(bpr, value=score) for bpr in (0.981, 1) for score in (0, 2)]
    failing = [make_evaluation(bpr, starved, score) for bpr, starved in ((0.98, 0), (0.999, 1)) for score in (0, 2)]
    for good, bad, force in itertools.product(passing, failing, (False, True)):
        assert good.should_replace(bad, force)
        assert not bad.should_replace(good, force)


@pytest.mark.parametrize("total, unmatched, has_low_recall", [(10, 6, True), (10, 5, False), (9, 9, False)])
def test_check_fit_reports_a_class_of_ten_that_is_mostly_unmatched(total, unmatched, has_low_recall):
    wh = np.vstack([generate_matched_sizes(2000), [[600, 3]] * unmatched, generate_matched_sizes(total - unmatched)])
    boxes = at.load_boxes(make_dataset(wh, [0] * 2000 + [7] * total))
    assert at.check_fit(boxes, COCO).starved == ({7: (total - unmatched, total)} if has_low_recall else {})


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"metric": "iou"}, {"scales": (0.9, 1.1)}, {"weights": 1 / RARE_LARGE[:, 0]}])
def test_fit_model_never_fails_a_model_that_passed(options):
    assert (
        score_with_oracle(RARE_LARGE, at.fit_model(RARE_LARGE, [[[22, 22]], [[400, 400]]], **options).anchors).bpr == 1
    )


@pytest.mark.parametrize("force, current", [(True, [[[22, 22]], [[400, 400]]]), (False, [[[22, 22]], [[40, 40]]])])
def test_check_anchors_rejects_a_refit_that_loses_recall(monkeypatch, force, current):
    closer_fit = torch.tensor([[12.0, 12], [40, 40]])
    monkeypatch.setattr(refit, "run_search", lambda *_, **__: (closer_fit, 0))
    model = make_detector(current, (8, 8))
    at.check_anchors(make_dataset(RARE_LARGE), model, force=force)
    assert get_head_anchors(model).tolist() == current


def test_check_anchors_with_plain_equals_kmean_anchors():
    dataset, model = make_dataset(TEXT_LINES), make_detector()
    at.check_anchors(dataset, model, plain=True)
    assert torch.equal(get_head_anchors(model).view(9, 2), torch.from_numpy(at.kmean_anchors(dataset)))


@pytest.mark.parametrize("options", [{}, {"scales": (0.5, 1.5)}, {"weights": TEXT_LINES[:, 0]}])
def test_kmean_anchors_with_strides_equals_check_anchors(options):
    dataset, model = make_dataset(TEXT_LINES), make_detector()
    dataset.hyp = {"scale": 0.9}
    at.check_anchors(dataset, model, **options)
    assert np.array_equal(at.kmean_anchors(dataset, strides=STRIDES[0], **options), get_head_anchors(model).view(9, 2))


@pytest.mark.parametrize("options", [{"metric": "iou"}, {"scales": (0.5, 1.5)}, {"weights": TEXT_LINES[:, 0]}])
def test_kmean_anchors_passes_options_to_fit_anchors(options):
    assert np.array_equal(
        at.kmean_anchors(TEXT_LINES, **options), at.fit_anchors(TEXT_LINES.astype("f"), **options).anchors
    )


def test_check_fit_hints_at_a_refit_that_resolves_more_boxes():
    by_area, by_layer = (at.fit_model(TEXT_LINES, plain=plain).anchors for plain in (True, False))
    report = at.check_fit(TEXT_LINES, by_area)
    assert report.good
    assert report.resolved == pytest.approx(compute_resolved_fraction(TEXT_LINES, by_area, STRIDES[0]))
    assert report.hint
    assert at.check_fit(TEXT_LINES, by_layer).hint is None
    fit = at.fit_model(TEXT_LINES, by_area)
    assert (fit.kept, fit.resolved_before, fit.resolved_after) == (False, report.resolved, 1)


def test_check_fit_resolves_a_side_of_one_stride_and_skips_sides_of_2_px():
    wh = [[2, 50], [16, 40], [15.9, 40], [3, 3]]
    assert at.check_fit(wh, [[[3, 3]], [[20, 40]]], strides=(8, 16)).resolved == 2 / 3


@pytest.mark.parametrize("name, function", [("ratio", at.ratio_metric), ("iou", at.iou_metric)])
def test_fit_model_treats_a_metric_and_its_name_alike(name, function):
    assert torch.equal(*(at.fit_model(RARE_LARGE, n=2, metric=metric).anchors for metric in (name, function)))


@pytest.mark.slow
def test_fit_model_accepts_every_form_of_boxes_and_model(tmp_path):
    wh, built = generate_sizes(200), make_detector()
    boxes, path = at.load_boxes(make_dataset(wh)), write_file(tmp_path / "model.yaml", at.format_anchors(COCO))
    for model in built, path, str(path), at.read_anchors(path):
        assert at.check_fit(wh, model).overall.fitness == pytest.approx(score_with_oracle(wh, COCO).fitness)
        assert torch.equal(at.fit_model(boxes, model).old_anchors, COCO)
        assert torch.equal(at.evolve_anchors(wh, model).anchors, at.evolve_anchors(wh, COCO.view(9, 2)).anchors)


def test_fit_model_skips_invalid_sizes_with_their_weights():
    wh, weights = generate_sizes(200), torch.linspace(0.1, 1, 200)
    invalid = torch.tensor([[torch.nan, 5]])
    fit = at.fit_model(torch.cat([invalid, wh, invalid]), weights=torch.nn.functional.pad(weights, (1, 1), value=1))
    assert torch.equal(fit.anchors, at.fit_model(wh, weights=weights).anchors)


@pytest.mark.parametrize("weights", [torch.ones(401), torch.ones(399), 1.0])
def test_fit_model_rejects_weights_of_another_length(weights):
    with pytest.raises(ValueError, match=r"^weights "):
        at.fit_model(TEXT_LINES, weights=weights)


@pytest.mark.slow
def test_fit_model_reports_labels_that_only_a_failing_fit_could_decode():
    wh = torch.cat([generate_sizes(2000, low=2, high=128), torch.full((3, 2), 600)])
    fit = at.fit_model(wh, thr=2)
    assert fit.bpr > 0.98
    assert_buildable(fit.anchors, STRIDES[0])
    assert any(message.startswith("3 labels") for message in fit.shortfalls)


def test_fit_model_with_one_layer_is_as_good_as_fit_anchors():
    wh = generate_matched_sizes(500)
    assert get_objective_value(at.fit_model(wh, n=5).after) >= get_objective_value(at.fit_anchors(wh, 5)) - 2e-4


def test_fit_model_with_iou_has_no_floor_of_2_px():
    wh = np.column_stack([np.ones(200), np.geomspace(30, 600, 200)])
    assert at.score_anchors(wh, at.fit_model(wh, metric="iou").anchors.view(9, 2), metric="iou").mean_best > 0.9


def test_check_fit_matches_the_oracle_by_class_and_by_layer():
    wh, cls, layers = generate_sizes(300, low=0.8), np.arange(300) % 3 * 5, generate_sizes(6, 1).view(3, 2, 2)
    report = at.check_fit(at.load_boxes(make_dataset(wh, cls)), layers)
    cases = [(report.overall, wh, layers), *((report.classes[c], wh[cls == c], layers) for c in (0, 5, 10))]
    for scores, boxes, anchors in [*cases, *zip(report.layers, [wh] * 3, layers)]:
        expected = score_with_oracle(boxes, anchors)
        for name in "bpr", "aat", "fitness":
            assert float(getattr(scores, name)) == pytest.approx(getattr(expected, name), abs=1e-5)


@pytest.mark.parametrize("strides", [[], [8, 0], [8, float("nan")], [[8, 16]], "8 16"])
def test_fit_by_layer_rejects_invalid_strides(strides):
    with pytest.raises(ValueError, match=r"^strides "):
        at.fit_by_layer(TEXT_LINES, strides)


@pytest.mark.parametrize("function", [at.fit_anchors, at.batched_kmeans, at.fit_model, at.sweep_anchors])
def test_fitting_functions_reject_normalized_sizes(function):
    with pytest.raises(ValueError, match="normalized"):
        function(torch.cat([generate_sizes(2000) / 400, torch.tensor([[1, 1], [torch.inf, 0.5]])]))
