import numpy as np
import pytest
import torch

from autoanchor_torch import iou_metric, ratio_metric, score_anchors
from autoanchor_torch.ops import scoring
from benchmarks.common import get_pixel_sizes, load_dataset
from tests.helpers import SCORE_NAMES, generate_sizes, score_pair, score_with_oracle


def assert_scores_equal(scores, expected, index=()):
    for name in SCORE_NAMES:
        assert float(getattr(scores, name)[index]) == pytest.approx(float(getattr(expected, name)), abs=3e-6), name


@pytest.mark.slow
def test_score_anchors_reproduces_the_scores_that_yolov5_published(shared):
    anchors = [14.931, 20.439, 39.648, 25.53, 53.371, 62.35, 129.07, 84.774, 95.719, 175.08]
    anchors += [142.69, 286.95, 256.46, 239.83, 369.9, 378.3, 581.87, 418.56]
    scores = score_anchors(get_pixel_sizes(load_dataset(shared / "boxes/coco128.npz")), np.reshape(anchors, (9, 2)))
    printed = [round(float(getattr(scores, name)), digits) for name, digits in zip(SCORE_NAMES, (4, 4, 2, 3, 3, 3))]
    assert printed == [0.6605, 0.9849, 3.84, 0.267, 0.663, 0.476]


def test_ratio_metric_matches_the_oracle(device):
    wh, anchors = generate_sizes(20), generate_sizes(6, 1).view(2, 3, 2)
    expected = [[[score_pair(box, anchor) for anchor in one] for box in wh.tolist()] for one in anchors.tolist()]
    torch.testing.assert_close(ratio_metric(wh.to(device), anchors), torch.tensor(expected, device=device))


def test_ratio_metric_rounds_as_the_two_sided_formula():
    wh, anchors = generate_sizes(3000), generate_sizes(9, 1)
    ratios = wh[:, None] / anchors
    assert torch.equal(ratio_metric(wh, anchors), torch.min(ratios, 1 / ratios).amin(2))


def test_iou_metric_matches_known_values():
    torch.testing.assert_close(iou_metric([[10, 20]], [[10, 20], [20, 10], [5, 5]]), torch.tensor([[1, 1 / 3, 1 / 8]]))


@pytest.mark.parametrize("thr", [2.0, 4.0, 7.3])
@pytest.mark.parametrize("block", [50, 1 << 19])
def test_score_anchors_matches_the_oracle_for_a_population(device, thr, block, monkeypatch):
    monkeypatch.setitem(scoring.BLOCK_PAIRS, device, block)
    wh, population = generate_sizes(301, low=0.3), generate_sizes(24, 1).view(2, 3, 4, 2)
    wh[5, 0] = 0
    scores = score_anchors(wh.to(device), population, thr)
    assert scores.fitness.shape == (2, 3)
    assert scores.fitness.device.type == device
    for index in np.ndindex(2, 3):
        assert_scores_equal(scores, score_with_oracle(wh, population[index], thr), index)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_score_anchors_does_not_match_a_pair_on_the_threshold(dtype, device):
    wh = torch.tensor([[48, 12], [3, 12], [47, 12], [12, 12]], dtype=dtype, device=device)
    assert score_anchors(wh, [[12, 12]]).bpr == 0.5


def test_score_anchors_skips_invalid_sizes():
    wh, anchors = generate_sizes(50), generate_sizes(3, 1)
    bad = torch.tensor([[torch.nan, 5], [5, torch.inf], [-3, 9]])
    mixed = torch.cat([bad, wh])
    assert_scores_equal(score_anchors(mixed, anchors), score_with_oracle(wh, anchors))
    assert mixed[0, 0].isnan()


def test_score_anchors_returns_no_nan_for_placeholders():
    wh, anchors = [[0, 1], [1, 1]], [[0, 1], [400, 400]]
    assert_scores_equal(score_anchors(wh, anchors), score_with_oracle(wh, anchors))


def test_score_anchors_treats_weights_as_repeats():
    wh, anchors, repeats = generate_sizes(40, low=1), generate_sizes(3, 1), torch.arange(40) % 4
    assert_scores_equal(
        score_anchors(wh, anchors, weights=repeats), score_with_oracle(wh.repeat_interleave(repeats, 0), anchors)
    )


def test_score_anchors_averages_over_scales():
    wh, anchors = generate_sizes(30), generate_sizes(3, 1)
    resized = torch.cat([wh * (0.5 + step / 10) for step in range(11)])
    assert_scores_equal(score_anchors(wh, anchors, scales=(0.5, 1.5)), score_with_oracle(resized, anchors))


@pytest.mark.parametrize(
    "name, arguments",
    [
        ("wh", {"wh": torch.ones(4, 3)}),
        ("wh", {"wh": torch.ones(0, 2)}),
        ("anchors", {"anchors": torch.ones(2)}),
        ("anchors", {"anchors": torch.ones(0, 2)}),
        ("thr", {"thr": 0.25}),
        ("thr", {"thr": float("nan")}),
        ("weights", {"weights": [1, 1]}),
        ("weights", {"weights": [1, -1, 1, 1]}),
        ("metric", {"metric": "giou"}),
        ("metric", {"metric": lambda wh, anchors: wh}),
        ("metric", {"metric": lambda wh, anchors: 2 * ratio_metric(wh, anchors)}),
        ("metric", {"metric": lambda wh, anchors: ratio_metric(wh, anchors) * torch.ones(7, 1)}),
        ("metric", {"metric": lambda wh, anchors: ratio_metric(wh, anchors) * torch.nan}),
        ("scales", {"scales": (320, 960)}),
        ("scales", {"scales": (2, 1)}),
        ("device", {"device": "gpu"}),
        ("device", {"device": "cuda:99"}),
    ],
)
def test_score_anchors_names_an_invalid_argument(name, arguments):
    with pytest.raises(ValueError, match=f"^{name} "):
        score_anchors(**{"wh": torch.ones(4, 2), "anchors": torch.ones(3, 2), **arguments})
